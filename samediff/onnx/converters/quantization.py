"""Linear quantisation, and the products of quantised tensors."""

from typing import Any

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import DType, SDVariable, VariableType, cast, known_value, literal
from samediff.graph.types import FLOAT8S, FLOAT32, FLOAT64, INT32, as_axis, as_dtype, replace_dim
from samediff.importing.values import fixed, scalar
from samediff.onnx.converters.convolution import conv
from samediff.onnx.registry import Node, converter
from samediff.onnx.tensors import dtype_of
from samediff.ops import array, math, nn
from samediff.ops.array.shapes import Reshape
from samediff.ops.array.sizes import dims_of
from samediff.ops.gradient.recompute import Fence
from samediff.ops.nn.dense import per_channel
from samediff.ops.nn.quantization import FakeQuantize, Quantize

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


def _in_blocks(x: V, scale: V, zero: V | None, dtype: DType, axis: int, block_size: int) -> list[V]:
    """The three, laid out to broadcast. Whole blocks get an axis, so that scales stay few."""
    axis, given = as_axis(axis, x.ndim) if block_size else axis, [scale, zero]
    if block_size and isinstance(size := x.shape[axis], int) and not size % block_size:
        if size > block_size:
            dims = replace_dim(tuple(dims_of(x)), axis, size // block_size, block_size)  # type: ignore[arg-type]
            is_pair = isinstance(x.op, Reshape) and x.op.args[0].shape == dims
            x = x.op.args[0] if x.op and is_pair else array.reshape(x, dims)
            given = [None if p is None else array.expand_dims(p, axis + 1) for p in given]
    else:
        given = [None if p is None else _spread(p, x, axis, block_size) for p in given]
    return [x, *(literal(0, dtype) if each is None else each for each in given)]


def _shaped_as(y: V, x: V) -> V:
    return y if y.ndim == x.ndim else array.reshape(y, dims_of(x))


@converter("QuantizeLinear")
def quantize(
    node: Node, x: V, scale: V, zero: V | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0, precision: int = 0, saturate: int = 1,
) -> V:  # fmt: skip
    working = dtype_of(precision) if precision else scale.dtype
    stored = dtype_of(output_dtype) if output_dtype else _BYTE
    args = _in_blocks(cast(x, working), cast(scale, working), zero, stored, axis, block_size)
    return _shaped_as(
        Quantize.of(*args, saturates=bool(saturate) or args[2].dtype not in FLOAT8S), x
    )


@converter("DequantizeLinear")
def dequantize(
    node: Node, x: V, scale: V, zero: V | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0,
) -> V:  # fmt: skip
    result = dtype_of(output_dtype) if output_dtype else scale.dtype
    wider = scale if result.itemsize <= scale.dtype.itemsize else cast(scale, result)
    y = nn.dequantize(*_in_blocks(x, wider, zero, x.dtype, axis, block_size))
    is_weight = x.kind is VariableType.CONSTANT and x.ndim > 1 and x.dtype.itemsize == 1
    return cast(_shaped_as(_trainable(y, f"{x.name}/float") if is_weight else y, x), result)


def _trainable(y: V, name: str) -> V:
    """Stored weights as floats that are rounded again, if that gives the very same values."""
    if y.op is None or not y._static:
        return y
    stored, scale, zero = map(known_value, y.op.args)
    value = y.op.lower(stored, scale, zero)
    rounding = FakeQuantize.node(y, *y.op.args[1:])
    if not np.array_equal(rounding.fold(value, scale, zero), value):  # type: ignore[arg-type]
        return y
    if name not in y.sd:
        y.sd._names.add_unscoped(y.sd._holding(value, VariableType.VARIABLE, None), name)
    is_same = np.array_equal(y.sd[name]._stored(), value)  # another node may scale them otherwise
    return FakeQuantize.of(y.sd[name], *y.op.args[1:]) if is_same else y


@converter("MatMulNBits", domain="com.microsoft")
def product_with_blocks(
    node: Node, a: V, b: V, scales: V, zeros: V | None = None, groups: V | None = None,
    bias: V | None = None, *, K: int, N: int, block_size: int, bits: int = 4,
    accuracy_level: int = 0,
) -> V:  # fmt: skip
    """The weights stay constants. `accuracy_level` only allows a runtime to be less exact."""
    if groups is not None or bits not in (2, 4, 8):
        raise SameDiffError("it must have 2, 4 or 8 bits, and no g_idx. Quantise without act_order")
    blocks, dtype = -(-K // block_size), _BYTE if bits == 8 else as_dtype("uint4")

    def unpacked(x: V, count: int) -> V:
        packed = fixed(x, "the weights and zero points").reshape(N, -1, 1).view(_BYTE)
        steps = packed >> np.arange(0, 8, bits, dtype=_BYTE) & (1 << bits) - 1
        values = steps.reshape(N, -1)[:, :count].reshape(N, blocks, -1)
        return node.sd.constant(values.astype(dtype))

    stored, scale = unpacked(b, blocks * block_size), array.reshape(scales, (N, blocks, 1))
    if zeros is not None and zeros.dtype != _BYTE:
        weights = (cast(stored, scale.dtype) - array.reshape(zeros, scale.shape)) * scale
    else:
        zero = literal(1 << bits - 1, dtype) if zeros is None else unpacked(zeros, blocks)
        weights = nn.dequantize(stored, scale, zero)
    y = a @ array.reshape(weights, (N, -1))[:, :K].T
    return y if bias is None else y + bias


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
