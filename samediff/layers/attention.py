"""Multi-head attention."""

from collections.abc import Sequence
from typing import Any

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, as_float, as_variable, cast
from samediff.graph.operands import as_integers
from samediff.graph.types import INT64, as_int, may_broadcast_to, may_equal
from samediff.layers.basic import dense
from samediff.layers.initializers import Initializer
from samediff.layers.weights import feature_count, layer_scope
from samediff.ops import array, nn
from samediff.ops.array import flatten, reshape
from samediff.ops.array.sizes import dims_of
from samediff.ops.checks import checked
from samediff.ops.nn.attention import as_mask, keeping

__all__ = ["multi_head_attention"]


def multi_head_attention(
    x: Operand,
    heads: int,
    *,
    context: Operand | None = None,
    key_heads: int | None = None,
    head_size: int | None = None,
    mask: Operand | None = None,
    causal: bool = False,
    rotary: bool = False,
    bias: bool = True,
    init: Initializer = "xavier",
    name: str | None = None,
    cache: Sequence[Operand] | None = None,
    positions: Operand | None = None,
) -> Any:
    """Attention of x [B, T, C] over itself, or over `context` [B, S, any], as [B, T, C].

    It owns the dense layers `query`, `key`, `value` and `output`. `head_size` defaults to
    C / heads. Fewer `key_heads` than heads is grouped-query attention, and `rotary` turns queries
    and keys by their positions. `mask` broadcasts to [B, heads, T, S]; it and `causal` are as for
    `sd.nn.dot_product_attention`.

    `positions` broadcast to [B, T]; a scalar is the first token's. A `cache` is earlier keys and
    values, both [B, S, key_heads, head_size], and the result is then `(output, (keys, values))`.
    The new ones are appended to it or, given `positions`, written at those places; no query sees
    a place behind the last of them.
    """
    x, heads = as_float(x), as_int(heads, "heads", 1)
    if context is not None and (cache is not None or positions is not None):
        raise SameDiffError(
            "A cache and positions are for attention of x over itself. Drop context."
        )
    context = x if context is None else as_float(context)
    if x.ndim != 3 or context.ndim != 3:
        raise SameDiffError(f"Attention takes [batch, length, features], not {x} and {context}.")
    features = feature_count(x, -1)
    if head_size is None and features % heads:
        raise SameDiffError(f"{heads} heads do not divide the features of {x}. Give a head_size.")
    size = features // heads if head_size is None else as_int(head_size, "head_size", 1)
    groups = heads if key_heads is None else as_int(key_heads, "key_heads", 1)

    def project(source: SDVariable, count: int, role: str) -> SDVariable:
        flat = dense(source, count * size, bias=bias, init=init, name=role)
        return reshape(flat, [*dims_of(source)[:2], count, size])

    with layer_scope(name, "attention"):
        query, key = project(x, heads, "query"), project(context, groups, "key")
        past = None if cache is None else _checked_cache(cache, key)
        first: SDVariable | None
        if positions is not None:
            first = cast(as_integers(positions, "Positions"), INT64)
        else:
            first = None if past is None else array.size(past[0], 1)
        places = first if first is None or first.ndim else first + array.arange(array.size(x, 1))
        if places is not None and not may_broadcast_to(places.shape, x.shape[:2]):
            raise SameDiffError(f"The positions {places} must broadcast to {x.shape[:2]}.")
        if rotary:
            query, key = nn.rotary_embedding(query, places), nn.rotary_embedding(key, places)
        value = project(context, groups, "value")
        if past is not None:
            assert first is not None and places is not None
            if positions is None:
                key, value = (
                    array.concatenate([a, b], 1) for a, b in zip(past, (key, value), strict=True)
                )
            else:
                key, value = (
                    _written(a, b, first) for a, b in zip(past, (key, value), strict=True)
                )
            last = places if causal else places.max(-1, keepdims=True)
            seen = array.arange(array.size(key, 1)) <= last[..., None, :, None]
            mask = keeping(
                seen if seen.ndim == 4 else seen[None],
                None if mask is None else as_mask(mask, query, key),
            )
        mixed = nn.dot_product_attention(query, key, value, mask, causal and past is None)
        y = dense(flatten(mixed, 2), features, bias=bias, init=init, name="output")
        return y if past is None else (y, (key, value))


def _checked_cache(cache: Sequence[Operand], new: SDVariable) -> list[SDVariable]:
    shape = (new.shape[0], None, *new.shape[2:])
    parts = [as_variable(x, new.dtype) for x in cache] if isinstance(cache, list | tuple) else []
    if len(parts) != 2 or not all(
        may_equal(x.shape, shape) and x.dtype == new.dtype for x in parts
    ):
        raise SameDiffError(
            f"A cache is a pair of keys and values, each {new.dtype} [batch, length, "
            f"{shape[2]}, {shape[3]}], but got {cache}."
        )
    return parts


def _written(cache: SDVariable, new: SDVariable, positions: SDVariable) -> SDVariable:
    """`cache` with the tokens of `new` at these positions, or in a row from a scalar one."""
    last = positions if positions.ndim else positions + array.size(new, 1) - 1
    is_outside = (positions < 0) | (last >= array.size(cache, 1))
    message = "position {} is outside the cache's axis 1. Reset the cache, or make it longer"
    positions = checked(positions, is_outside, message, array.where(positions < 0, positions, last))
    if not positions.ndim:
        return array.dynamic_update_slice(cache, new, [0, positions, 0, 0])
    rows = array.arange(array.size(new, 0))[:, None]
    pairs = [array.broadcast_to(each, dims_of(new)[:2]) for each in (rows, positions)]
    return array.scatter_nd(cache, array.stack(pairs, -1), new)
