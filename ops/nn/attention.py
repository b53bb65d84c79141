"""Scaled dot-product attention."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import DType, Operand, SDVariable, Shape, as_variable, cast, promote
from samediff.graph.operands import as_integers
from samediff.graph.rules import (
    AxisRule,
    axis_rule,
    mark_as_product,
)
from samediff.graph.types import (
    BOOL,
    FLOATS,
    INT64,
    as_int,
    at_least_float32,
    is_misaligned,
    may_broadcast_to,
    unify,
)
from samediff.ops.array import arange, expand_dims, size, where
from samediff.ops.linear import KeepsDType

__all__ = ["dot_product_attention"]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _softmax(dtype: DType, scores: jax.Array) -> jax.Array:
    """Zeros for a row that is all -inf. Its gradient keeps only the result, which is of `dtype`."""
    peak = scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min)
    # XLA may fuse the scale into the subtraction, which for huge scores then misses 0 by far.
    powers = jnp.exp(jnp.where(scores == peak, 0, scores - peak))
    return (powers / jnp.maximum(powers.sum(-1, keepdims=True), 1)).astype(dtype)


@_softmax.defjvp
def _softmax_jvp(dtype: DType, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
    weights, (change,) = _softmax(dtype, *primals), tangents
    wide = weights.astype(change.dtype)
    return weights, (wide * (change - (wide * change).sum(-1, keepdims=True))).astype(dtype)


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: float,
    causal: bool,
    mask: jax.Array | None = None,
    scored: jax.Array | None = None,
    factors: jax.Array | None = None,
    zeroes_nan: bool = False,
    rounds_products: bool = False,
) -> jax.Array:
    """(factors · softmax(where(scored, scale q kᵀ, 0) + mask)) v, in plain JAX."""
    (batch, length, heads, _), groups = q.shape, k.shape[2]
    wide = at_least_float32(q.dtype)
    # With the heads in front, XLA need not transpose the scores, the largest of these arrays.
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    keys, group_rows = k.shape[2], (batch, groups, heads // groups * length)
    stored = q.dtype if rounds_products else wide
    q = q.reshape(*group_rows, q.shape[3])
    if length < min(keys, q.shape[3]):  # XLA's CPU backend would copy a cache to transpose it
        scores = jnp.matmul(k, q.mT, preferred_element_type=stored).mT
    else:
        scores = jnp.matmul(q, k.mT, preferred_element_type=stored)
    scores = scores.reshape(batch, heads, length, keys).astype(wide) * scale
    if scored is not None:
        scores = jnp.where(scored, scores, 0)
    if mask is not None:
        scores = (
            jnp.where(mask, scores, -jnp.inf) if mask.dtype == BOOL else scores + mask.astype(wide)
        )
    if causal:
        scores = jnp.where(jnp.tri(length, keys, dtype=bool), scores, -jnp.inf)
    weights = _softmax(v.dtype, scores)
    if zeroes_nan:
        weights = jnp.where(jnp.isnan(weights), 0, weights)
    if factors is not None:
        weights = weights * factors.astype(v.dtype)
    attended = weights.reshape(*group_rows, keys) @ v
    return attended.reshape(batch, heads, length, v.shape[3]).swapaxes(1, 2)


class Attention(KeepsDType):
    """softmax(scale q kᵀ + mask) v, per head. The optional mask is added, or says what is kept."""

    op_name = "attention"
    precision = "low"
    scale: float
    causal: bool = False
    cudnn: bool = False  # has no effect, but files hold it

    def lower(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        return attend(q, k, v, self.scale, self.causal, mask)

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        q, k, v, *mask = input_shapes
        if not len(q) == len(k) == len(v) == 4:
            raise SameDiffError("query, key and value must be [batch, length, heads, size]")
        (batch,), (keys, groups) = unify(q[:1], k[:1], v[:1]), unify(k[1:3], v[1:3])
        unify(q[3:], k[3:])
        if isinstance(q[2], int) and isinstance(groups, int) and (not groups or q[2] % groups):
            raise SameDiffError(f"{groups} key heads do not divide the {q[2]} query heads")
        if mask and not may_broadcast_to(mask[0], (batch, q[2], q[1], keys)):
            raise SameDiffError(f"the mask must broadcast to {(batch, q[2], q[1], keys)}")
        return [(batch, q[1], q[2], v[3])]


@axis_rule.register
def _attention_axes(op: Attention) -> AxisRule:
    q, k = op.args[0].shape, op.args[1].shape
    s, g = "t" if op.causal and q[1] == k[1] else "s", "h" if k[2] in (1, q[2]) else "g"
    masks = [f"bht{s}"[4 - mask.ndim :] for mask in op.args[3:]]
    inputs = ["bthd", f"b{s}{g}d", f"b{s}{g}e", *masks]
    return AxisRule(inputs, ["bthe"], {s, "h", *"t" * op.causal} - {g})


mark_as_product(Attention)


def as_mask(mask: Operand, query: SDVariable, key: SDVariable) -> SDVariable:
    """A user's mask as floats or booleans with the four axes of the scores."""
    given, q, k = as_variable(mask), query.shape, key.shape
    given = given if given.dtype.kind in "fV" else cast(given, BOOL)
    if len(q) == len(k) == 4 and is_misaligned(given.shape, scores := (q[0], q[2], q[1], k[1])):
        raise SameDiffError(
            f"The mask {given} would meet the last dims of the scores, {scores}. Give it those "
            "axes: for padding, mask[:, None, None, :]."
        )
    return expand_dims(given, range(4 - given.ndim))


def keeping(seen: SDVariable, mask: SDVariable | None = None) -> SDVariable:
    """An attention mask that also hides the keys that are not `seen`."""
    if mask is None:
        return seen
    return where(seen, mask, -math.inf) if mask.dtype in FLOATS else mask & seen


def _per_row(numbers: Operand, name: str) -> SDVariable:
    given = cast(as_integers(numbers, name), INT64)
    if given.ndim > 1:
        raise SameDiffError(
            f"{name} is one integer, or one for each row of the batch, not {given}."
        )
    return given.reshape(-1, 1, 1, 1)


def dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    causal: bool = False,
    scale: float | None = None,
    query_offset: Operand | None = None,
    key_lengths: Operand | None = None,
) -> SDVariable:
    """Attention of query [B, T, H, D] over key [B, S, G, D] and value [B, S, G, E]: [B, T, H, E].

    G divides H; fewer key heads than query heads is grouped-query attention. `mask` broadcasts to
    [B, H, T, S]: floats are added to the scores, and booleans say which keys count. With `causal`,
    query t sees keys 0 to t. A query that sees no key gives zeros. `scale` defaults to 1/sqrt(D).

    For decoding, causal query t sees keys 0 to t + `query_offset`, and only the first `key_lengths`
    keys count. Each is one integer, or one for each row of the batch.
    """
    inputs = list(promote(query, key, value, to_float=True))
    if query_offset is not None and not causal:
        raise SameDiffError("query_offset moves the edge of the causal mask. Pass causal=True too.")
    if mask is not None:
        inputs.append(as_mask(mask, *inputs[:2]))
    if query_offset is not None:
        last = _per_row(query_offset, "query_offset") + arange(size(inputs[0], 1))[:, None]
        inputs[3:], causal = [keeping(arange(size(inputs[1], 1)) <= last, *inputs[3:])], False
    if key_lengths is not None:
        lengths = _per_row(key_lengths, "key_lengths")
        inputs[3:] = [keeping(arange(size(inputs[1], 1)) < lengths, *inputs[3:])]
    if scale is None:
        scale = 1 / math.sqrt(as_int(inputs[0].shape[-1], "With no scale given, the head size", 1))
    return Attention.of(*inputs, scale=float(scale), causal=bool(causal))
