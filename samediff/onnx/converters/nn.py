"""Softmax, normalisation and dropout."""

import warnings
from collections.abc import Callable, Sequence

from samediff.errors import SameDiffError
from samediff.graph import SDVariable, cast, known_value
from samediff.graph.types import BOOL, as_axis
from samediff.importing.values import fixed, scalar
from samediff.layers.normalization import tracked_batch_norm
from samediff.onnx.registry import Node, converter
from samediff.onnx.tensors import dtype_of
from samediff.ops import array, cnn, math, nn
from samediff.ops.array.indexing import positions
from samediff.ops.nn.normalization import Normalize, rescale

V = SDVariable


def _hardmax(x: V, axis: int) -> V:
    return cast(positions(x, axis) == math.argmax(x, axis, keepdims=True), x.dtype)


_OVER_AXIS: dict[str, Callable[[V, int], V]] = {
    "Hardmax": _hardmax,
    "LogSoftmax": nn.log_softmax,
    "Softmax": nn.softmax,
}


@converter(*_OVER_AXIS)
def softmax(node: Node, x: V, *, axis: int | None = None) -> V:
    is_early = node.opset < 13  # these work on all the axes from `axis` on, as one
    axis = as_axis((1 if is_early else -1) if axis is None else axis, x.ndim)
    if is_early and axis < x.ndim - 1:
        return _OVER_AXIS[node.op_type](array.flatten(x, axis), axis).reshape(array.shape(x))
    return _OVER_AXIS[node.op_type](x, axis)


def _warn_of_training_mode(node: Node) -> None:
    warnings.warn(
        f"The model fixes its {node.op_type} nodes in training mode, so they train in engines too. "
        "Export it in eval mode; sd.replace can add dropout that follows the graph's mode.",
        stacklevel=1,
    )


@converter("BatchNormalization")
def batch_norm(
    node: Node, x: V, scale: V, offset: V, mean: V, variance: V,
    *, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1, training_mode: int = 0,
) -> Sequence[V]:  # fmt: skip
    if not spatial:
        raise SameDiffError("spatial=0 is not supported. Export the model at opset 9 or later")
    if x.ndim == 1:
        raise SameDiffError(f"it needs [batch, channels, ...], but its input is {x}")
    is_training = bool(training_mode) or any(node.outputs[1:])
    updated = []
    if is_training:
        _, *moments = Normalize.node(x, axes=[0, *range(2, x.ndim)], epsilon=epsilon).outputs
        batch = [moment.reshape(-1) for moment in moments]
        for old, new in zip((mean, variance), batch, strict=True):
            updated.append(cast(momentum * old + (1 - momentum) * new, old.dtype))
    if mean._is_state and variance._is_state:
        mode = is_training or None
        if is_training:
            _warn_of_training_mode(node)
        return [
            tracked_batch_norm(x, mean, variance, scale, offset, 1, momentum, epsilon, mode),
            *updated,
        ]
    statistics = batch if is_training else [mean, variance]
    return [nn.batch_norm(x, statistics[0], statistics[1], scale, offset, 1, epsilon), *updated]


def normalized(node: Node, x: V, axis: int, epsilon: float, center: bool = True) -> list[V]:
    """`x` normalised from `axis` on; then its mean and factor, if the node has more outputs."""
    axes = range(as_axis(axis, x.ndim), x.ndim)
    y, mean, variance = Normalize.node(x, axes=axes, epsilon=epsilon, center=center).outputs
    return [y, mean, math.rsqrt(variance + epsilon)] if any(node.outputs[1:]) else [y]


# Statistics are computed in float32 at least, whatever `stash_type` allows.
@converter("LayerNormalization")
def layer_norm(
    node: Node,
    x: V,
    scale: V,
    offset: V | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Sequence[V]:
    y, *statistics = normalized(node, x, axis, epsilon)
    return [rescale(y, scale, offset), *(cast(each, dtype_of(stash_type)) for each in statistics)]


@converter("RMSNormalization")
def rms_norm(
    node: Node, x: V, scale: V, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> V:
    return cast(nn.rms_norm(x, scale, range(as_axis(axis, x.ndim), x.ndim), epsilon), scale.dtype)


@converter("GroupNormalization")
def group_norm(
    node: Node,
    x: V,
    scale: V,
    offset: V,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> V:
    if node.opset < 21:  # one scale and offset per group
        scale, offset = (
            array.repeat(each, array.size(x, 1) // num_groups) for each in (scale, offset)
        )
    return nn.group_norm(x, num_groups, scale, offset, epsilon)


@converter("InstanceNormalization")
def instance_norm(node: Node, x: V, scale: V, offset: V, *, epsilon: float = 1e-5) -> V:
    return nn.instance_norm(x, scale, offset, epsilon)


@converter("LpNormalization")
def unit_norm(node: Node, x: V, *, axis: int = -1, p: int = 2) -> V:
    if p not in (1, 2):
        raise SameDiffError(f"p must be 1 or 2, but is {p}")
    if p == 2:
        return math.normalize(x, axis)
    return math.divide_no_nan(x, abs(x).sum(axis, keepdims=True))


@converter("LRN")
def local_response_norm(
    node: Node, x: V, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> V:
    return cnn.local_response_norm(x, size, alpha, beta, bias)


@converter("Dropout")
def dropout(
    node: Node,
    x: V,
    ratio: V | float | None = None,
    training_mode: V | None = None,
    *,
    seed: int = 0,
) -> Sequence[V]:
    given = fixed(ratio, "its ratio").item() if isinstance(ratio, V) else ratio
    rate = 0.5 if given is None else given

    def dropped(values: V) -> V:
        """Drops where the model says so, and in training too."""
        if training_mode is None:
            return nn.dropout(values, rate)
        if (known := known_value(training_mode)) is not None:
            if known.item() and rate:
                _warn_of_training_mode(node)
            return nn.dropout(values, rate, True if known.item() else None)
        return array.where(scalar(training_mode), nn.dropout(values, rate, True), values)

    if not any(node.outputs[1:]):
        return [dropped(x)]
    factors = dropped(array.ones_like(x))
    return x * factors, cast(factors != 0, BOOL if node.opset >= 10 else x.dtype)
