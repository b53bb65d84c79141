"""onnxruntime's Attention and MultiHeadAttention. The standard's is built from its function."""

from collections.abc import Sequence

import jax.numpy as jnp

from samediff.errors import SameDiffError
from samediff.graph import SDVariable, literal
from samediff.graph.types import at_least_float32, surely_equal
from samediff.importing.values import fixed_dim
from samediff.onnx.converters.fused import MICROSOFT
from samediff.onnx.converters.heads import (
    join_heads,
    masked,
    refuse,
    scale_of,
    scores_of,
    split_heads,
    swap_heads,
)
from samediff.onnx.registry import Node, converter
from samediff.ops import array, math, nn
from samediff.ops.checks import checked
from samediff.ops.nn.attention import keeping

V = SDVariable


def _kept_keys(mask: V, k: V) -> V:
    """A mask of onnxruntime's as booleans that broadcast to the scores."""
    if mask.ndim in (2, 3):
        return array.expand_dims(mask > 0, range(1, 5 - mask.ndim))
    if mask.ndim != 1:
        raise SameDiffError(f"a mask must have 1 to 3 axes, but its mask is {mask}")
    places = array.arange(array.size(k, 1))
    if surely_equal(mask.shape, k.shape[:1]):
        return places < mask[:, None, None, None]
    # Each row's end, then its start if there are two entries a row. The rest serves GPU kernels.
    batch, count = array.size(k, 0), array.size(mask, 0)
    is_bad = (count != batch) & (count != 2 * batch) & (count != 3 * batch + 2)
    mask = checked(mask, is_bad, "a mask of {} entries does not fit the batch", count)
    rows, has_starts = array.arange(batch)[:, None, None, None], count == 2 * batch
    starts = array.take(mask, rows + batch * has_starts) * has_starts
    return (places < array.take(mask, rows)) & (places >= starts)


def _mask(padding: V | None, bias: V | None, k: V, fill: float) -> V | None:
    """Padding is lowered and not hidden, so a row that is all padding still attends."""
    if bias is not None and bias.ndim != 4:
        raise SameDiffError(f"its attention_bias must have 4 axes, but is {bias}")
    if padding is None:
        return bias
    lowered = array.where(_kept_keys(padding, k), 0, literal(fill, at_least_float32(k.dtype)))
    return lowered if bias is None else lowered + bias


def _causal(q: V, k: V, mask: V | None, past: V | None) -> V:
    """`mask`, with the keys after each query hidden. The last sees all, however many."""
    length, keys = array.size(q, 1), array.size(k, 1)
    queries = array.arange(length)[None, None, :, None]
    own = queries if past is None else queries + array.size(past, 2)
    return keeping(array.arange(keys) <= array.where(queries == length - 1, keys, own), mask)


def _attend(q: V, k: V, v: V, mask: V | None, past: V | None, causal: int, scale: float) -> V:
    is_square = surely_equal(q.shape[1:2], k.shape[1:2]) and past is None
    mask = _causal(q, k, mask, past) if causal and not is_square else mask
    y = nn.dot_product_attention(q, k, v, mask, bool(causal) and is_square, scale_of(q, scale))
    return join_heads(y)


def _after(past: V | None, new: V) -> V:
    """The cache with `new` at its end."""
    return swap_heads(new) if past is None else array.concatenate([past, swap_heads(new)], 2)


@converter("Attention", domain=MICROSOFT)
def attention(
    node: Node, x: V, weights: V, bias: V | None = None, padding: V | None = None,
    past: V | None = None, score_bias: V | None = None, past_length: V | None = None, *,
    num_heads: int, do_rotary: int = 0, mask_filter_value: float = -1e4,
    past_present_share_buffer: int = 0, qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0, scale: float = 0.0, unidirectional: int = 0,
) -> Sequence[V]:  # fmt: skip
    refuse(
        do_rotary=do_rotary,
        rotary_embedding_dim=rotary_embedding_dim,
        past_present_share_buffer=past_present_share_buffer,
        past_sequence_length=past_length,
    )
    sizes = qkv_hidden_sizes or [fixed_dim(weights, 1) // 3] * 3
    if len(sizes) != 3 or sum(sizes) != fixed_dim(weights, 1):
        raise SameDiffError(f"its weights {weights} do not split into the widths {sizes}")
    parts = array.split(nn.linear(x, weights, bias), [sizes[0], sizes[0] + sizes[1]], -1)
    q, *new = (split_heads(part, num_heads) for part in parts)
    pasts = [None, None] if past is None else [past[0], past[1]]
    present = list(map(_after, pasts, new))
    k, v = new if past is None else map(swap_heads, present)
    mask = _mask(padding, score_bias, k, mask_filter_value)
    y = _attend(q, k, v, mask, pasts[0], unidirectional, scale)
    return [y, array.stack(present)] if any(node.outputs[1:]) else [y]


def _unpacked(query: V, key: V | None, value: V | None, heads: int) -> list[V]:
    """The query, key and value by head, from any of the forms that they come in."""
    if key is None and value is None and query.shape[2:4] == (heads, 3) and query.ndim == 5:
        return array.unstack(query, 3)
    if key is not None and value is None and key.shape[2:4] == (heads, 2) and key.ndim == 5:
        return [split_heads(query, heads), *array.unstack(key, 3)]
    if key is None or value is None:
        raise SameDiffError(
            f"it needs a key and a value, or one input that packs them for {heads} heads, as "
            "[batch, length, heads, 2 or 3, size]"
        )
    pair = (swap_heads(x) if x.ndim == 4 else split_heads(x, heads) for x in (key, value))
    return [split_heads(query, heads), *pair]


@converter("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    node: Node, query: V, key: V | None = None, value: V | None = None, bias: V | None = None,
    padding: V | None = None, score_bias: V | None = None, past_key: V | None = None,
    past_value: V | None = None, past_length: V | None = None, beams: V | None = None, *,
    num_heads: int, mask_filter_value: float = -1e4, scale: float = 0.0, unidirectional: int = 0,
) -> Sequence[V]:  # fmt: skip
    refuse(past_sequence_length=past_length, cache_indirection=beams)
    if (past_key is None) != (past_value is None):
        raise SameDiffError("it needs both past_key and past_value, or neither")
    q, k, v = _unpacked(query, key, value, num_heads)
    if bias is not None:
        width = num_heads * fixed_dim(q, 3)
        biases = [each.reshape(num_heads, -1) for each in array.split(bias, [width, 2 * width])]
        q = q + biases[0]
        if key is None or key.ndim != 4:  # in a cache's form they have their biases already
            k, v = k + biases[1], v + biases[2]
    present = [_after(past_key, k), _after(past_value, v)]
    k, v = (k, v) if past_key is None else map(swap_heads, present)
    mask = _mask(padding, score_bias, k, mask_filter_value)
    y = _attend(q, k, v, mask, past_key, unidirectional, scale)
    if not any(node.outputs[3:]):
        return [y, *present]
    mask = _causal(q, k, mask, past_key) if unidirectional else mask
    scores = masked(scores_of(q, k, scale), mask)
    return [
        y,
        *present,
        math.maximum(scores, float(jnp.finfo(q.dtype).min)),
    ]  # as onnxruntime hides
