"""Dense, convolution and embedding layers.

`init` is an initialiser's name, a function, or the weights themselves. `bias` is True for zeros,
False for none, or its values. `activation` names one of `sd.nn.activation`.
"""

import math
from typing import Any

from samediff.errors import SameDiffError
from samediff.graph import DTypeLike, Operand, SDVariable, as_float
from samediff.graph.types import as_int
from samediff.layers.initializers import Initializer, with_fans
from samediff.layers.weights import feature_count, layer_scope, weight
from samediff.ops import cnn, nn
from samediff.ops.array.creation import float_or
from samediff.ops.cnn.windows import Padding, PerAxis, per_axis, spatial_rank
from samediff.ops.nn.dense import per_channel

__all__ = ["conv", "deconv", "dense", "embedding", "fully_connected", "prelu", "separable_conv"]


def bias_for(x: SDVariable, units: int, bias: Any) -> SDVariable | None:
    """A layer's bias, if it has one."""
    if bias is None or bias is False:
        return None
    return weight("bias", (units,), "zeros" if bias is True else bias, x.dtype)


def activated(x: SDVariable, activation: str | None) -> SDVariable:
    """`x` through the named activation, if there is one."""
    return x if activation is None else nn.activation(x, activation)


def dense(
    x: Operand,
    units: int,
    *,
    activation: str | None = None,
    bias: Any = True,
    init: Initializer = "xavier",
    name: str | None = None,
) -> SDVariable:
    """[..., C] to [..., units], with `kernel` [C, units] and `bias`."""
    x, units = as_float(x), as_int(units, "units", 1)
    with layer_scope(name, "dense"):
        kernel = weight("kernel", (feature_count(x, -1), units), init, x.dtype)
        return activated(nn.linear(x, kernel, bias_for(x, units, bias)), activation)


def fully_connected(
    x: Operand,
    units: int,
    *,
    activation: str | None = None,
    bias: Any = True,
    init: Initializer = "xavier",
    name: str | None = None,
) -> SDVariable:
    """[..., C, H, W] to [..., units, 1, 1], with `kernel` [units, C·H·W] and `bias`."""
    x, units = as_float(x), as_int(units, "units", 1)
    features = feature_count(x, -3) * feature_count(x, -2) * feature_count(x, -1)
    with layer_scope(name, "fully_connected"):
        kernel = weight("kernel", (units, features), with_fans(init, features, units), x.dtype)
        return activated(nn.fully_connected(x, kernel, bias_for(x, units, bias)), activation)


def conv(
    x: Operand,
    maps: int,
    window: PerAxis,
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding: Padding = 0,
    padding_mode: str = "explicit_round_down",
    activation: str | None = None,
    bias: Any = True,
    init: Initializer = "he",
    name: str | None = None,
) -> SDVariable:
    """`sd.cnn.conv` to `maps` channels, with `kernel` [maps, C/groups, *window] and `bias`.

    Given weights may be flat, in TensorRT's GKCRS order.
    """
    x, maps = as_float(x), as_int(maps, "maps", 1)
    window, channels = per_axis(window, spatial_rank(x.shape), "window"), feature_count(x, 1)
    if channels % as_int(groups, "groups", 1):
        raise SameDiffError(f"{groups} groups do not divide the {channels} channels of {x}.")
    with layer_scope(name, "conv"):
        kernel = weight("kernel", (maps, channels // groups, *window), init, x.dtype)
        y = cnn.conv(
            x, kernel, bias_for(x, maps, bias), stride, dilation, groups, padding, padding_mode
        )
        return activated(y, activation)


def deconv(
    x: Operand,
    maps: int,
    window: PerAxis,
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding: Padding = 0,
    padding_mode: str = "explicit_round_down",
    output_padding: PerAxis = 0,
    activation: str | None = None,
    bias: Any = True,
    init: Initializer = "he",
    name: str | None = None,
) -> SDVariable:
    """`sd.cnn.deconv` to `maps` channels, with `kernel` [C, maps/groups, *window] and `bias`."""
    x, maps = as_float(x), as_int(maps, "maps", 1)
    window, channels = per_axis(window, spatial_rank(x.shape), "window"), feature_count(x, 1)
    if maps % as_int(groups, "groups", 1):
        raise SameDiffError(f"{groups} groups do not divide the {maps} output maps.")
    taps = math.prod(window)
    # Each output sees only one in `stride` of the taps along each axis.
    fan_in = channels // groups * taps // math.prod(per_axis(stride, len(window), "stride"))
    with layer_scope(name, "deconv"):
        init = with_fans(init, fan_in, maps // groups * taps)
        kernel = weight("kernel", (channels, maps // groups, *window), init, x.dtype)
        geometry = stride, dilation, groups, padding, padding_mode, output_padding
        return activated(cnn.deconv(x, kernel, bias_for(x, maps, bias), *geometry), activation)


def separable_conv(
    x: Operand,
    maps: int,
    window: PerAxis,
    *,
    multiplier: int = 1,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    padding_mode: str = "explicit_round_down",
    activation: str | None = None,
    bias: Any = True,
    init: Initializer = "he",
    name: str | None = None,
) -> SDVariable:
    """`sd.cnn.separable_conv` to `maps` channels, with `depthwise`, `pointwise` and `bias`.

    The depthwise step makes `multiplier` maps of each channel.
    """
    x, maps = as_float(x), as_int(maps, "maps", 1)
    window = per_axis(window, spatial_rank(x.shape), "window")
    inner = feature_count(x, 1) * as_int(multiplier, "multiplier", 1)
    with layer_scope(name, "separable_conv"):
        depthwise = weight("depthwise", (inner, 1, *window), init, x.dtype)
        pointwise = weight("pointwise", (maps, inner, *[1] * len(window)), init, x.dtype)
        geometry = stride, dilation, padding, padding_mode
        y = cnn.separable_conv(x, depthwise, pointwise, bias_for(x, maps, bias), *geometry)
        return activated(y, activation)


def prelu(
    x: Operand, *, axis: int = 1, init: Initializer = 0.25, name: str | None = None
) -> SDVariable:
    """`sd.nn.prelu`, with a trained slope `alpha` for each index of `axis`."""
    x = as_float(x)
    with layer_scope(name, "prelu"):
        alpha = weight("alpha", (feature_count(x, axis),), init, x.dtype)
        return nn.prelu(x, per_channel(alpha, axis, x.ndim))


def embedding(
    ids: Operand,
    count: int,
    size: int,
    *,
    init: Initializer = "normal",
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> SDVariable:
    """Integer ids [...] to vectors [..., size], from `table` [count, size]."""
    with layer_scope(name, "embedding"):
        return nn.embedding_lookup(weight("table", (count, size), init, float_or(dtype)), ids)
