"""Linear quantisation, and the products of quantised tensors."""

from typing import Any

import numpy as np

from samediff.graph import DType, SDVariable, cast, known_value, literal
from samediff.graph.types import FLOAT8S, FLOAT32, FLOAT64, INT32, as_axis
from samediff.onnx.converters.convolution import conv
from samediff.onnx.registry import Node, converter
from samediff.onnx.tensors import dtype_of
from samediff.onnx.values import scalar
from samediff.ops import array, math, nn
from samediff.ops.gradient.recompute import Fence
from samediff.ops.nn.dense import per_channel
from samediff.ops.nn.quantization import Quantize

V = SDVariable

_BYTE, _EXACT_IN_FLOAT32 = np.dtype("uint8"), 2**24
_BYTES = {_BYTE, np.dtype("int8")}


def _spread(parameter: V, x: V, axis: int, block_size: int = 0) -> V:
    """A scale or zero point of the whole of `x`, of each index of an axis, or of each block."""
    if block_size:
        return array.take(parameter, array.arange(array.size(x, axis)) // block_size, axis)
    if parameter.shape in ((), (1,)):
        return scalar(parameter)
    return (
        per_channel(parameter, as_axis(axis, x.ndim), x.ndim) if parameter.ndim == 1 else parameter
    )


def _centered(x: V, zero: V | None, axis: int) -> V:
    wide = cast(x, FLOAT32 if x.dtype in FLOAT8S else INT32)
    return wide if zero is None else wide - cast(_spread(zero, x, axis), wide.dtype)


def _requantized(values: V, zero: V) -> V:
    return Quantize.of(values, literal(1, values.dtype), zero)


def _divided(a: V, b: int) -> V:
    """Rounded as it should be, which a GPU's float32 division is not."""
    return cast(cast(a, FLOAT64) * (1 / b), a.dtype)


@converter("DynamicQuantizeLinear")
def quantize_dynamically(node: Node, x: V) -> list[V]:
    low, high = math.minimum(x.min(), 0), math.maximum(x.max(), 0)
    # The fence keeps XLA from dividing by the scale as it was before rounding.
    scale = Fence.of(array.where(high == low, 1, _divided(high - low, 255)))
    zero = Quantize.of(-low, scale, literal(0, _BYTE))
    return [Quantize.of(x, scale, zero), scale, zero]


def _zero_point(zero: V | None, x: V, dtype: DType, axis: int, block_size: int) -> V:
    return literal(0, dtype) if zero is None else _spread(zero, x, axis, block_size)


@converter("QuantizeLinear")
def quantize(
    node: Node, x: V, scale: V, zero: V | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0, precision: int = 0, saturate: int = 1,
) -> V:  # fmt: skip
    working = dtype_of(precision) if precision else scale.dtype
    zero = _zero_point(zero, x, dtype_of(output_dtype) if output_dtype else _BYTE, axis, block_size)
    scale = cast(_spread(scale, x, axis, block_size), working)
    saturates = bool(saturate) or zero.dtype not in FLOAT8S
    return Quantize.of(cast(x, working), scale, zero, saturates=saturates)


@converter("DequantizeLinear")
def dequantize(
    node: Node, x: V, scale: V, zero: V | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0,
) -> V:  # fmt: skip
    result = dtype_of(output_dtype) if output_dtype else scale.dtype
    scale = _spread(scale, x, axis, block_size)
    wider = scale if result.itemsize <= scale.dtype.itemsize else cast(scale, result)
    return cast(nn.dequantize(x, wider, _zero_point(zero, x, x.dtype, axis, block_size)), result)


@converter("MatMulInteger")
def integer_matmul(node: Node, a: V, b: V, a_zero: V | None = None, b_zero: V | None = None) -> V:
    """In float32, which is many times faster, over runs so short that each sum is exact."""
    left, right, length = _centered(a, a_zero, -2), _centered(b, b_zero, -1), a.shape[-1]
    if not isinstance(length, int) or not length or b.ndim < 2 or {a.dtype, b.dtype} - _BYTES:
        return left @ right
    zeros = known_value(b_zero) if b_zero is not None and b_zero._static else None
    is_centered = b.dtype != _BYTE and (b_zero is None or (zeros is not None and not zeros.any()))
    run = _EXACT_IN_FLOAT32 // 256 // (128 if is_centered else 256)
    left, right = cast(left, FLOAT32), cast(right, FLOAT32)
    parts = [slice(start, start + run) for start in range(0, length, run)]
    sums = [cast(left[..., part] @ right[..., part, :], INT32) for part in parts]
    return sum(sums[1:], sums[0])


@converter("QLinearMatMul")
def quantized_matmul(
    node: Node, a: V, a_scale: V, a_zero: V, b: V, b_scale: V, b_zero: V, y_scale: V, y_zero: V
) -> V:
    product = cast(integer_matmul(node, a, b, a_zero, b_zero), FLOAT64)
    factor = _spread(a_scale, a, -2) * _spread(b_scale, b, -1) / _spread(y_scale, product, -2)
    return _requantized(product * factor, _spread(y_zero, product, -2))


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
    return _requantized(cast(sums, FLOAT64) * factor, scalar(y_zero))
