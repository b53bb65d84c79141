"""Normalisation layers."""

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, as_float, cast
from samediff.graph.types import as_axis, at_least_float32
from samediff.layers.weights import feature_count, layer_scope, state, weight
from samediff.ops import nn
from samediff.ops.array import expand_dims, size
from samediff.ops.array.selection import Switch
from samediff.ops.math import maximum
from samediff.ops.nn.channels import NormalizeChannels
from samediff.ops.training_mode import TrackAverage, training_flag

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]

V = SDVariable


def batch_norm(
    x: Operand,
    *,
    axis: int = 1,
    decay: float = 0.9,
    epsilon: float = 1e-5,
    training: bool | None = None,
    name: str | None = None,
) -> V:
    """Normalises each index of `axis`, with `scale`, `offset`, and running `mean` and `variance`.

    Training uses the batch's statistics, and moves the running ones by `1 - decay` towards them
    (the variance unbiased). Inference, and a frozen layer, use the running ones. `training`
    fixes the mode.
    """
    x = as_float(x)
    if not 0 <= decay <= 1:
        raise SameDiffError(f"decay must be between 0 and 1, but is {decay}.")
    shape, wide = (feature_count(x, axis),), at_least_float32(x.dtype)
    with layer_scope(name, "batch_norm"):
        scale, offset = weight("scale", shape, "ones", wide), weight("offset", shape, "zeros", wide)
        mean, variance = state("mean", shape, "zeros", wide), state("variance", shape, "ones", wide)
        return tracked_batch_norm(x, mean, variance, scale, offset, axis, decay, epsilon, training)


def tracked_batch_norm(
    x: V,
    mean: V,
    variance: V,
    scale: V,
    offset: V,
    axis: int,
    decay: float,
    epsilon: float,
    training: bool | None,
) -> V:
    """Batch norm in both modes, where `mean` and `variance` are state."""
    axis = as_axis(axis, x.ndim)
    others = [a for a in range(x.ndim) if a != axis]
    wide = at_least_float32(x.dtype)
    gain, shift = (expand_dims(cast(vector, wide), others) for vector in (scale, offset))
    node = NormalizeChannels.node(x, gain, shift, axes=others, epsilon=float(epsilon))
    y, batch_mean, batch_variance = node.outputs
    count = cast(size(x, others), batch_mean.dtype)
    unbiased = batch_variance * (count / maximum(count - 1, 1))
    for running, sample in ((mean, batch_mean), (variance, unbiased)):
        y = TrackAverage.of(y, sample, state=running.name, decay=float(decay))
    inferred = nn.batch_norm(x, mean, variance, scale, offset, axis, epsilon)
    return Switch.of(training_flag(training, unless_frozen=mean.name), y, inferred)


def _scale_and_offset(x: V, axis: int) -> tuple[V, V]:
    shape = (feature_count(x, axis),)
    return weight("scale", shape, "ones", x.dtype), weight("offset", shape, "zeros", x.dtype)


def layer_norm(x: Operand, *, epsilon: float = 1e-5, name: str | None = None) -> V:
    """Normalises over the last axis, with `scale` and `offset`."""
    x = as_float(x)
    with layer_scope(name, "layer_norm"):
        return nn.layer_norm(x, *_scale_and_offset(x, -1), epsilon=epsilon)


def rms_norm(x: Operand, *, epsilon: float = 1e-5, name: str | None = None) -> V:
    """Divides by the root mean square over the last axis, with `scale`."""
    x = as_float(x)
    with layer_scope(name, "rms_norm"):
        scale = weight("scale", (feature_count(x, -1),), "ones", x.dtype)
        return nn.rms_norm(x, scale, epsilon=epsilon)


def group_norm(x: Operand, groups: int, *, epsilon: float = 1e-5, name: str | None = None) -> V:
    """Normalises [N, C, ...] in `groups` groups of channels, with `scale` and `offset` [C]."""
    x = as_float(x)
    with layer_scope(name, "group_norm"):
        return nn.group_norm(x, groups, *_scale_and_offset(x, 1), epsilon)


def instance_norm(x: Operand, *, epsilon: float = 1e-5, name: str | None = None) -> V:
    """Normalises each channel of each example of [N, C, *spatial], with `scale` and `offset`."""
    x = as_float(x)
    with layer_scope(name, "instance_norm"):
        return nn.instance_norm(x, *_scale_and_offset(x, 1), epsilon)
