"""Batch norm, as one op or as the formula that `tf.nn.batch_normalization` spells out."""

import itertools
from collections.abc import Iterator

from samediff.graph import SDVariable, VariableType, cast, known_value
from samediff.graph.types import FLOATS, may_broadcast_to
from samediff.layers.normalization import tracked_batch_norm
from samediff.ops import array, math, nn
from samediff.ops.nn.dense import per_channel
from samediff.ops.nn.normalization import Normalize
from samediff.tensorflow.layouts import has_channels_last
from samediff.tensorflow.operands import operands_of, source_of
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable

_DECAY = 0.99  # Keras's default. A graph for inference does not hold its own.


@converter("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def fused_batch_norm(
    node: Node, x: V, scale: V, offset: V, mean: V, variance: V, *, epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0, data_format: str = "NHWC", is_training: bool = True,
) -> dict[str, V]:  # fmt: skip
    axis = x.ndim - 1 if has_channels_last(data_format) else 1
    if not is_training:
        y = _batch_norm(x, mean, variance, scale, offset, axis, epsilon)
        return {"y": y, "batch_mean": mean, "batch_variance": variance}
    others = [a for a in range(x.ndim) if a != axis]
    y, *moments = Normalize.node(cast(x, scale.dtype), axes=others, epsilon=epsilon).outputs
    y = y * per_channel(scale, axis, x.ndim) + per_channel(offset, axis, x.ndim)
    count = cast(array.size(x, others), scale.dtype)
    found = [moments[0].reshape(-1), moments[1].reshape(-1) * (count / math.maximum(count - 1, 1))]
    if (share := exponential_avg_factor) != 1:
        found = [
            old + share * (new - old) for old, new in zip((mean, variance), found, strict=True)
        ]
    return {"y": cast(y, x.dtype), "batch_mean": found[0], "batch_variance": found[1]}


def _batch_norm(x: V, mean: V, variance: V, scale: V, offset: V, axis: int, epsilon: float) -> V:
    """Stored statistics become state, which stays still while the layer's weights are frozen."""
    statistics = [_leaf_of(each) for each in (mean, variance)]
    if statistics[0] is statistics[1] or any(
        x.kind is not VariableType.VARIABLE or x.ndim != 1 for x in statistics
    ):
        return nn.batch_norm(x, mean, variance, scale, offset, axis, epsilon)
    weights = [x for x in map(_leaf_of, (scale, offset)) if x.kind is VariableType.VARIABLE]
    for each in statistics:
        each._is_state, each._frozen = True, bool(weights) and all(x._frozen for x in weights)
    return tracked_batch_norm(
        x, statistics[0], statistics[1], scale, offset, axis, _DECAY, epsilon, None
    )


def _leaf_of(x: V) -> V:
    x = source_of(x)
    return _leaf_of(x.op.args[0]) if x.op and x.op.op_name == "reshape" else x


@converter("Add", "AddV2")
def add(node: Node, a: V, b: V) -> V:
    """x·f + (offset - mean·f), with f = rsqrt(variance + epsilon)·scale, is a norm."""
    if a.dtype in FLOATS:
        for x, mean, factor, offset in _affine(a, b):
            for variance, epsilon, scale in _factors(factor):
                if (y := _norm(x, mean, variance, scale, offset, epsilon)) is not None:
                    return y
    return a + b


def _either_way(x: V, op_name: str) -> Iterator[tuple[V, ...]]:
    return itertools.permutations(operands_of(x, op_name), 2)


def _affine(a: V, b: V) -> Iterator[tuple[V, V, V, V | None]]:
    """Each reading of a + b as x·f + (offset - mean·f)."""
    for scaled, shift in ((a, b), (b, a)):
        readings: list[tuple[V, V | None, bool]] = [(shift, None, True)]
        readings += [(term, offset, True) for term, offset in _either_way(shift, "add")]
        if difference := operands_of(shift, "subtract"):
            readings.append((difference[1], difference[0], False))
        for (x, factor), (term, offset, is_negated) in itertools.product(
            _either_way(scaled, "multiply"), readings
        ):
            for mean, _ in (pair for pair in _either_way(term, "multiply") if pair[1] is factor):
                for each in operands_of(mean, "negative") if is_negated else [mean]:
                    yield x, each, factor, offset


def _factors(factor: V) -> Iterator[tuple[V, float, V | None]]:
    readings: list[tuple[V, V | None]] = [(factor, None), *_either_way(factor, "multiply")]  # type: ignore[list-item]
    for root, scale in readings:
        for total in operands_of(root, "rsqrt"):
            for variance, epsilon in _either_way(total, "add"):
                if not epsilon.shape and (value := known_value(epsilon)) is not None:
                    yield variance, float(value), scale


def _norm(
    x: V, mean: V, variance: V, scale: V | None, offset: V | None, epsilon: float
) -> V | None:
    if (axes := _axes_of_moments(x, mean, variance)) is not None:
        return nn.layer_norm(x, scale, offset, axes, epsilon) if _fit(x, scale, offset) else None
    given = [each for each in (mean, variance, scale, offset) if each is not None]
    varied = [a for a, n in enumerate(mean.shape, x.ndim - mean.ndim) if n != 1]
    if len(varied) != 1 or mean.ndim > x.ndim or any(each.shape != mean.shape for each in given):
        return None
    if not isinstance(length := x.shape[varied[0]], int) or length not in mean.shape:
        return None
    vectors = [
        array.full([length], default, x.dtype)
        if each is None
        else each
        if each.ndim == 1
        else each.reshape(-1)
        for each, default in ((mean, 0), (variance, 1), (scale, 1), (offset, 0))
    ]
    return _batch_norm(x, vectors[0], vectors[1], vectors[2], vectors[3], varied[0], epsilon)


def _fit(x: V, *others: V | None) -> bool:
    return all(each is None or may_broadcast_to(each.shape, x.shape) for each in others)


def _axes_of_moments(x: V, mean: V, variance: V) -> tuple[int, ...] | None:
    """The axes over which `tf.nn.moments` took these two of `x`, if it did."""
    first, second = (_mean_in(each) for each in (mean, variance))
    if not first or not second or first[0] is not x or first[1] != second[1]:
        return None
    for difference in operands_of(second[0], "square"):
        left, right = operands_of(difference, "subtract") or (None, x)
        if left is x and next(iter(operands_of(right, "stop_gradient")), right) is mean:
            return first[1]
    return None


def _mean_in(y: V) -> tuple[V, tuple[int, ...]] | None:
    """What `y` is the mean of, with its axes kept, and those."""
    op = source_of(y).op
    if op is not None and op.op_name in ("index", "reshape") and op.args[0].op is not None:
        op = op.args[0].op
    if op is None or op.op_name != "mean":
        return None
    x, axes = op.args[0], op.attributes["axes"]
    is_kept = y.shape == tuple(1 if a in axes else n for a, n in enumerate(x.shape))
    return (source_of(x), axes) if is_kept else None
