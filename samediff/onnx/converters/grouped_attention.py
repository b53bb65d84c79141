"""onnxruntime's GroupQueryAttention, in whose cache each row has a length of its own."""

from collections.abc import Sequence

from samediff.errors import SameDiffError
from samediff.graph import SDVariable, cast
from samediff.graph.types import INT64
from samediff.importing.values import scalar
from samediff.onnx.converters.fused import MICROSOFT
from samediff.onnx.converters.heads import (
    for_each_query_head,
    join_heads,
    masked,
    refuse,
    scale_of,
    scores_of,
    split_heads,
    swap_heads,
)
from samediff.onnx.converters.rotary import rotated
from samediff.onnx.registry import Node, converter
from samediff.ops import array, math, nn
from samediff.ops.array.sizes import as_size, dims_of
from samediff.ops.checks import checked
from samediff.ops.nn.attention import keeping

V = SDVariable


def _unpacked(query: V, key: V | None, value: V | None, heads: int, groups: int) -> list[V]:
    if key is None and value is None:
        return array.split(split_heads(query, heads + 2 * groups), [heads, heads + groups], 2)
    if key is None or value is None:
        raise SameDiffError("it needs both a key and a value, or neither if the query packs them")
    return [split_heads(query, heads), split_heads(key, groups), split_heads(value, groups)]


def _written(past: V | None, new: V, starts: V, room: V) -> V:
    """A cache of `room` places: each row's past up to its start, then `new`, then zeros."""
    new = swap_heads(new)
    if past is None:
        return array.pad(new, [(0, 0), (0, 0), (0, room - array.size(new, 2)), (0, 0)])
    wide = array.pad(past, [(0, 0), (0, 0), (0, room - array.size(past, 2)), (0, 0)])
    starts = starts[:, None, None, None]
    kept = array.where(array.arange(room)[:, None] < starts, wide, 0)
    return array.put_along_axis(kept, starts + array.arange(array.size(new, 2))[:, None], new, 2)


def _with_sink(scores: V, sinks: V | None) -> V:
    """The softmax, beside one more score for each head, whose share goes nowhere."""
    if sinks is None:
        return nn.softmax(scores)
    column = array.broadcast_to(sinks[:, None, None], [*dims_of(scores)[:3], 1])
    return nn.softmax(array.concatenate([scores, column], -1))[..., :-1]


@converter("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    node: Node, query: V, key: V | None, value: V | None, past_key: V | None,
    past_value: V | None, last_places: V, longest: V, cosines: V | None = None,
    sines: V | None = None, positions: V | None = None, score_bias: V | None = None,
    sinks: V | None = None, k_scale: V | None = None, v_scale: V | None = None,
    q_norm: V | None = None, k_norm: V | None = None, query_lengths: V | None = None, *,
    num_heads: int, kv_num_heads: int, causal: int = 1, do_rotary: int = 0,
    k_quant_type: str = "NONE", kv_cache_bit_width: int = 0, local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6, q_norm_epsilon: float = 0.0, k_norm_epsilon: float = 0.0,
    qk_output: int = 0, rotary_interleaved: int = 0, scale: float = 0.0,
    sliding_window_cache: int = 0, smooth_softmax: int = 0, softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> Sequence[V]:  # fmt: skip
    refuse(
        k_quant_type=k_quant_type.replace("NONE", ""),
        v_quant_type=v_quant_type.replace("NONE", ""),
        kv_cache_bit_width=kv_cache_bit_width,
        k_scale=k_scale,
        v_scale=v_scale,
        query_seqlens=query_lengths,
        sliding_window_cache=sliding_window_cache,
    )
    if (past_key is None) != (past_value is None):
        raise SameDiffError("it needs both past_key and past_value, or neither")
    if qk_output not in (0, 1, 2) or (any(node.outputs[3:]) and not qk_output):
        raise SameDiffError(f"its scores need a qk_output of 1 or 2, but that is {qk_output}")
    if local_window_size != -1 and (local_window_size < 1 or not causal):
        raise SameDiffError("local_window_size must be -1, or positive with causal=1")
    q, k, v = _unpacked(query, key, value, num_heads, kv_num_heads)
    q = q if q_norm is None else nn.rms_norm(q, q_norm, -1, q_norm_epsilon or qk_norm_epsilon)
    k = k if k_norm is None else nn.rms_norm(k, k_norm, -1, k_norm_epsilon or qk_norm_epsilon)

    # A first prompt is padded at its end. Any other step ends at its row's length.
    length, longest = array.size(q, 1), as_size(scalar(longest))
    lengths = cast(last_places, INT64).reshape(-1) + 1
    starts = array.where(longest == length, 0, lengths - length)
    room = longest if past_key is None else math.maximum(longest, array.size(past_key, 2))
    held = 0 if past_key is None else array.size(past_key, 2)
    is_bad = (starts < 0) | (starts > held) | (lengths < 1) | (lengths > room)
    starts = checked(
        starts, is_bad, "seqlens_k holds {}, which does not fit the cache", lengths - 1
    )
    places = starts[:, None] + array.arange(length)

    if do_rotary:
        if cosines is None or sines is None:
            raise SameDiffError("with do_rotary it needs cos_cache and sin_cache")
        steps = places
        if positions is not None:  # a first prompt counts on from the very first
            steps = array.where(longest == length, positions[0, 0] + places, positions)
        q, k = (rotated(x, steps, cosines, sines, rotary_interleaved) for x in (q, k))
    present = [_written(past_key, k, starts, room), _written(past_value, v, starts, room)]
    k, v = map(swap_heads, present)

    keys, places = array.arange(room), places[:, None, :, None]
    seen = keys < lengths[:, None, None, None]
    seen = seen & (keys <= places) if causal else seen
    seen = seen & (keys > places - local_window_size) if local_window_size > 0 else seen
    if score_bias is not None:
        score_bias = array.pad(score_bias, [(0, 0)] * 3 + [(0, room - array.size(score_bias, 3))])
    mask = keeping(seen, score_bias)
    if sinks is None and smooth_softmax == 1:
        sinks = array.zeros([num_heads], q.dtype)
    if not softcap and sinks is None and not any(node.outputs[3:]):
        return [
            join_heads(nn.dot_product_attention(q, k, v, mask, scale=scale_of(q, scale))),
            *present,
        ]

    scores = scores_of(q, k, scale)
    scores = masked(softcap * math.tanh(scores / softcap) if softcap else scores, mask)
    weights = _with_sink(scores, sinks)
    y = join_heads(swap_heads(weights @ for_each_query_head(v, q)))
    return [
        y,
        *present,
        (array.where(seen, scores, 0) if qk_output == 1 else weights)[..., :longest],
    ]
