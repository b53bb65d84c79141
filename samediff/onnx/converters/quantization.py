"""Linear quantisation, and the products of quantised tensors."""

from typing import Any

import numpy as np

from samediff.graph import DType, SDVariable, cast
from samediff.graph.types import FLOAT32, FLOAT64, INT32, as_axis
from samediff.onnx.converters.convolution import conv
from samediff.onnx.registry import Node, converter
from samediff.onnx.tensors import dtype_of
from samediff.onnx.values import scalar
from samediff.ops import array, math
from samediff.ops.gradient.recompute import Fence
from samediff.ops.nn.dense import per_channel

V = SDVariable


def _spread(parameter: V, x: V, axis: int, block_size: int = 0) -> V:
    """A scale or zero point of the whole of `x`, of each index of an axis, or of each block."""
    if block_size:
        return array.take(parameter, array.arange(array.size(x, axis)) // block_size, axis)
    if parameter.shape in ((), (1,)):
        return scalar(parameter)
    return (
        per_channel(parameter, as_axis(axis, x.ndim), x.ndim) if parameter.ndim == 1 else parameter
    )


def _centered(x: V, zero: V | None, axis: int, block_size: int = 0) -> V:
    wide = cast(x, INT32)
    return wide if zero is None else wide - cast(_spread(zero, x, axis, block_size), INT32)


def _saturated(steps: V, zero: V | None, dtype: DType) -> V:
    rounded = math.round(cast(steps, FLOAT32) if steps.dtype.itemsize < 4 else steps)
    shifted, limits = rounded if zero is None else rounded + zero, np.iinfo(dtype)
    return cast(math.clip(shifted, limits.min, limits.max), dtype)


def _divided(a: V, b: V | int) -> V:
    """A GPU's float32 division may be off in the last place, which would decide ties.

    A float64 division would be compiled back into one; a product with the reciprocal is not.
    """
    return cast(cast(a, FLOAT64) * (1 / (b if isinstance(b, int) else cast(b, FLOAT64))), a.dtype)


@converter("DynamicQuantizeLinear")
def quantize_dynamically(node: Node, x: V) -> list[V]:
    low, high = math.minimum(x.min(), 0), math.maximum(x.max(), 0)
    # The fence keeps XLA from dividing by the scale as it was before rounding.
    scale = Fence.of(array.where(high == low, 1, _divided(high - low, 255)))
    byte = np.dtype("uint8")
    zero = _saturated(_divided(-low, scale), None, byte)
    return [_saturated(_divided(x, scale), zero, byte), scale, zero]


# `saturate` concerns only 8-bit floats, which are refused before this.
@converter("QuantizeLinear")
def quantize(
    node: Node, x: V, scale: V, zero: V | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0, precision: int = 0, saturate: int = 1,
) -> V:  # fmt: skip
    working = dtype_of(precision) if precision else scale.dtype
    steps = _divided(cast(x, working), cast(_spread(scale, x, axis, block_size), working))
    if zero is None:
        return _saturated(
            steps, None, dtype_of(output_dtype) if output_dtype else np.dtype("uint8")
        )
    return _saturated(steps, _spread(zero, x, axis, block_size), zero.dtype)


@converter("DequantizeLinear")
def dequantize(
    node: Node,
    x: V,
    scale: V,
    zero: V | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> V:
    values = cast(_centered(x, zero, axis, block_size), FLOAT32) * _spread(
        scale, x, axis, block_size
    )
    return cast(values, dtype_of(output_dtype) if output_dtype else scale.dtype)


@converter("MatMulInteger")
def integer_matmul(node: Node, a: V, b: V, a_zero: V | None = None, b_zero: V | None = None) -> V:
    return _centered(a, a_zero, -2) @ _centered(b, b_zero, -1)


@converter("QLinearMatMul")
def quantized_matmul(
    node: Node, a: V, a_scale: V, a_zero: V, b: V, b_scale: V, b_zero: V, y_scale: V, y_zero: V
) -> V:
    product = cast(integer_matmul(node, a, b, a_zero, b_zero), FLOAT64)
    factor = _spread(a_scale, a, -2) * _spread(b_scale, b, -1) / _spread(y_scale, product, -2)
    return _saturated(product * factor, _spread(y_zero, product, -2), y_zero.dtype)


@converter("ConvInteger")
def integer_conv(
    node: Node,
    x: V,
    kernel: V,
    x_zero: V | None = None,
    kernel_zero: V | None = None,
    **geometry: Any,
) -> V:
    # float64 holds each sum exactly.
    x = cast(_centered(x, x_zero, 1), FLOAT64)
    kernel = cast(_centered(kernel, kernel_zero, 0), FLOAT64)
    return cast(math.round(conv(node, x, kernel, **geometry)), INT32)


@converter("QLinearConv")
def quantized_conv(
    node: Node, x: V, x_scale: V, x_zero: V, kernel: V, kernel_scale: V, kernel_zero: V,
    y_scale: V, y_zero: V, bias: V | None = None, **geometry: Any,
) -> V:  # fmt: skip
    sums = integer_conv(node, x, kernel, x_zero, kernel_zero, **geometry)
    sums = sums if bias is None else sums + per_channel(bias, 1, x.ndim)
    factor = scalar(x_scale) * _spread(kernel_scale, sums, 1) / scalar(y_scale)
    return _saturated(cast(sums, FLOAT64) * factor, scalar(y_zero), y_zero.dtype)
