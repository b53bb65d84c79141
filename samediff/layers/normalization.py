"""Normalisation layers."""

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, as_float, cast
from samediff.graph.types import as_axis, at_least_float32
from samediff.layers.weights import feature_count, layer_scope, state, weight
from samediff.ops import nn
from samediff.ops.array import size
from samediff.ops.array.selection import Switch
from samediff.ops.math import maximum
from samediff.ops.nn.dense import per_channel
from samediff.ops.nn.normalization import Normalize
from samediff.ops.training_mode import TrackAverage, training_flag

__all__ = ["batch_norm", "layer_norm"]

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
    y, batch_mean, batch_variance = Normalize.node(x, axes=others, epsilon=float(epsilon)).outputs
    count = cast(size(x, others), batch_mean.dtype)
    unbiased = batch_variance * (count / maximum(count - 1, 1))
    for running, sample in ((mean, batch_mean), (variance, unbiased)):
        y = TrackAverage.of(y, sample, state=running.name, decay=float(decay))
    gain, shift = (per_channel(cast(vector, x.dtype), axis, x.ndim) for vector in (scale, offset))
    inferred = nn.batch_norm(x, mean, variance, scale, offset, axis, epsilon)
    return Switch.of(training_flag(training, unless_frozen=mean.name), y * gain + shift, inferred)


def layer_norm(x: Operand, *, epsilon: float = 1e-5, name: str | None = None) -> V:
    """Normalises over the last axis, with `scale` and `offset`."""
    x = as_float(x)
    shape = (feature_count(x, -1),)
    with layer_scope(name, "layer_norm"):
        scale, offset = (
            weight("scale", shape, "ones", x.dtype),
            weight("offset", shape, "zeros", x.dtype),
        )
        return nn.layer_norm(x, scale, offset, epsilon=epsilon)
