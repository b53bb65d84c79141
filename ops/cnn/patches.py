"""The windows of an image as an array of their own, and ops built on that."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, Shape, as_float, as_variable, promote
from samediff.graph.types import concrete, may_equal
from samediff.ops.array import ones_like, shape, where, zeros
from samediff.ops.array.sizes import Size, dims_of
from samediff.ops.cnn.windows import (
    Padding,
    PerAxis,
    Windowed,
    per_axis,
    spatial_rank,
    window_attributes,
)
from samediff.ops.linear import Adjoint, Linear

__all__ = ["col2im", "dilate", "im2col"]


class Im2Col(Windowed, Linear):
    """Each window's elements, with zeros for padding; channels first."""

    op_name = "im2col"
    window: tuple[int, ...]

    def lower(self, x: jax.Array) -> jax.Array:
        taps = jnp.stack(list(self.taps(x, self.window, 0)), 2)
        return taps.reshape(*x.shape[:2], *self.window, *taps.shape[3:])

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        (x,) = input_shapes
        return [(*x[:2], *self.window, *self.output_dims(x, self.window))]


def im2col(
    x: Operand,
    window: PerAxis,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    padding_mode: str = "explicit_round_down",
) -> SDVariable:
    """The windows that `conv` would see: [N, C, *spatial] to [N, C, *window, *output]."""
    x = as_variable(x)
    rank = spatial_rank(x.shape)
    geometry = window_attributes(rank, stride, dilation, padding, padding_mode)
    return Im2Col.of(x, window=per_axis(window, rank, "window"), **geometry)


def col2im(
    columns: Operand,
    size: Sequence[Size],
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    padding_mode: str = "explicit_round_down",
) -> SDVariable:
    """The transpose of `im2col`: [N, C, *window, *output] to [N, C, *size]. Overlaps add up."""
    columns = as_float(columns)
    if not isinstance(size, Sequence) or columns.ndim != 2 + 2 * len(size):
        raise SameDiffError(f"Expected [N, C, *window, *output] for size {size}, not {columns}.")
    image = zeros([*dims_of(columns)[:2], *size], columns.dtype)
    window = concrete(columns.shape[2 : 2 + len(size)], "The window")
    model = im2col(image, window, stride, dilation, padding, padding_mode)
    if model.op is None or not may_equal(model.shape, columns.shape):
        raise SameDiffError(f"An image of size {size} has columns {model.shape}, not {columns}.")
    return Adjoint.of(columns, shape(image), forward_op=model.op.spec)


def dilate(
    x: Operand,
    kernel: Operand,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    padding_mode: str = "explicit_round_down",
) -> SDVariable:
    """Grey-scale dilation of [N, C, *spatial]: the most of each window plus kernel [C, *window]."""
    x, kernel = promote(x, kernel, to_float=True)
    rank = spatial_rank(x.shape)
    if kernel.ndim != rank + 1 or not may_equal(kernel.shape[:1], x.shape[1:2]):
        raise SameDiffError(f"The kernel for {x} must be [C, *window], but is {kernel}.")
    geometry = concrete(kernel.shape[1:], "The window"), stride, dilation, padding, padding_mode
    sums = im2col(x, *geometry) + kernel[(..., *[None] * rank)]
    return where(im2col(ones_like(x, bool), *geometry), sums, float("-inf")).max(range(2, 2 + rank))
