"""Convolution."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, Shape, as_float, promote
from samediff.graph.rules import (
    AxisRule,
    axis_rule,
    mark_as_product,
    own_labels,
)
from samediff.graph.types import as_int
from samediff.ops.cnn.windows import Padding, PerAxis, Windowed, spatial_rank, window_attributes
from samediff.ops.nn.dense import add_bias

__all__ = ["conv", "depthwise_conv", "separable_conv"]


def correlate(
    op: Windowed,
    x: jax.Array,
    kernel: jax.Array,
    groups: int,
    maps_last: bool = False,
    **geometry: Any,
) -> jax.Array:
    """XLA's convolution, in the layout and with the dilation of `op`."""
    axes = "DHW"[5 - x.ndim :]
    data, weights = ("".join(op.arrange(letters[0], letters[1], axes)) for letters in ("NC", "OI"))
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        rhs_dilation=op.dilation,
        dimension_numbers=(data, weights[1:] + "O" if maps_last else weights, data),
        feature_group_count=groups,
        **geometry,
    )


class Conv(Windowed):
    """Correlates the input with a kernel [K, C/groups, *window], which is laid out as it is."""

    op_name, onnx_name = "conv", "Conv"
    promotion = "float"
    precision = "low"
    groups: int = 1
    maps_last: bool = False  # set by the compiler, with the kernel's first axis moved to the end

    def _maps_first(self, kernel: Shape) -> Shape:
        return kernel[-1:] + kernel[:-1] if self.maps_last else kernel

    def lower(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return self.correlated(x, kernel)

    def correlated(self, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
        """The result, with more `options` for XLA."""
        window = self.spatial(self._maps_first(kernel.shape))
        placements, stride = self.placements(x.shape, window), self.stride
        padding = [each.widths for each in placements]
        if x.dtype == "float64":
            # cuDNN has no float64 gradient for some strides that skip most of the input, so
            # where a slice can do the skipping, it does.
            x, padding = jnp.pad(x, self.arrange((0, 0), (0, 0), padding)), [(0, 0)] * len(window)
            steps = list(zip(window, stride, self.dilation, placements, strict=True))
            parts = [
                slice(0, (p.windows - 1) * s + (w - 1) * d + 1, s if w == 1 else 1)
                for w, s, d, p in steps
            ]
            x = x[self.arrange(slice(None), slice(None), parts)]
            stride = tuple(1 if 1 in (w, p.windows) else s for w, s, _, p in steps)
        options |= {"window_strides": stride, "padding": padding}
        return correlate(self, x, kernel, self.groups, self.maps_last, **options)

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        x, kernel = input_shapes[0], self._maps_first(input_shapes[1])
        if len(kernel) != len(x):
            raise SameDiffError("the kernel must be [K, C/groups, *window], with the input's rank")
        maps, channels, per_group = kernel[0], self.channels(x), self.channels(kernel)
        if isinstance(maps, int) and maps % self.groups:
            raise SameDiffError(f"{self.groups} groups do not divide the {maps} output maps")
        if (
            isinstance(channels, int)
            and isinstance(per_group, int)
            and channels != per_group * self.groups
        ):
            raise SameDiffError(
                f"the kernel takes {per_group * self.groups} channels ({self.groups} groups of "
                f"{per_group}), but the input has {channels}. Inputs are channels first"
            )
        return [self.arrange(x[0], maps, self.output_dims(x, self.spatial(kernel)))]


@axis_rule.register
def _conv_axes(op: Conv) -> AxisRule:
    x, kernel = op.args
    mixed = op.mixing(x.shape, op.spatial(op._maps_first(kernel.shape)))
    places, weights = op.spatial(range(x.ndim)), list(own_labels("kernel", kernel.ndim))
    weights[-op.maps_last] = "maps"
    inputs, output = [op.arrange(0, "channels", places), weights], op.arrange(0, "maps", places)
    return AxisRule(inputs, [output], [*mixed, *["maps"] * (op.groups > 1)])


mark_as_product(Conv)


def conv(
    x: Operand,
    kernel: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding: Padding = 0,
    padding_mode: str = "explicit_round_down",
) -> SDVariable:
    """Correlation of [N, C, *spatial] with a kernel [K, C/groups, *window], in 1 to 3 dims.

    `padding` is one number, or a number or (pre, post) pair per spatial dim. `padding_mode` is
    "explicit_round_down", "explicit_round_up", "same_upper", "same_lower", "caffe_round_down" or
    "caffe_round_up"; a `same_*` mode overrides `padding`.
    """
    x, kernel = promote(x, kernel, to_float=True)
    geometry = window_attributes(spatial_rank(x.shape), stride, dilation, padding, padding_mode)
    return add_bias(Conv.of(x, kernel, groups=as_int(groups, "groups", 1), **geometry), bias, 1)


def depthwise_conv(
    x: Operand,
    kernel: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    padding_mode: str = "explicit_round_down",
) -> SDVariable:
    """`conv` of each channel on its own, to M maps each, with a kernel [C·M, 1, *window]."""
    x = as_float(x)
    spatial_rank(x.shape)
    channels = as_int(x.shape[1], f"The number of channels of {x}")
    return conv(x, kernel, bias, stride, dilation, channels, padding, padding_mode)


def separable_conv(
    x: Operand,
    depthwise: Operand,
    pointwise: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    padding_mode: str = "explicit_round_down",
) -> SDVariable:
    """`depthwise_conv`, then `conv` with the kernel `pointwise` [K, C·M, 1, ...]."""
    maps = depthwise_conv(x, depthwise, None, stride, dilation, padding, padding_mode)
    return conv(maps, pointwise, bias)
