"""The nodes that compute on stored values. Their scales are float32, and come in blocks."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samediff.graph import DType, DynamicCustomOp, Shape
from samediff.graph.types import FLOAT8S, FLOAT32, INT32, NIBBLES, HostArray, concrete, value_range
from samediff.ops.cnn.convolution import Conv
from samediff.ops.elementwise import Elementwise
from samediff.ops.linalg.products import Contract


class Rounded(Elementwise, _registered=False):
    """`quantize` by a product, which differs from its exact division only at a tie."""

    op_name = "rounded"
    reciprocal: float
    dtype: DType

    def lower(self, x: jax.Array) -> jax.Array:
        is_float = self.dtype in FLOAT8S
        # cuBLAS writes 8-bit floats itself if this is in the product's dtype.
        fits = is_float and 2**-14 <= self.reciprocal <= 2**15
        steps = (x if fits else x.astype(FLOAT32)) * self.reciprocal
        if self.dtype == "int8":  # XLA's conversion saturates
            return jnp.round(steps).astype(self.dtype)
        low, high = (jnp.asarray(bound, steps.dtype) for bound in value_range(self.dtype))
        return jax.lax.clamp(low, steps if is_float else jnp.round(steps), high).astype(self.dtype)

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [self.dtype]


class Paired(DynamicCustomOp, _registered=False):
    """4-bit neighbours in one byte, the first in its low bits. An odd last one has its own."""

    op_name = "paired"

    def lower(self, x: Any) -> Any:
        array = x.__array_namespace__()
        bits = array.pad(x.astype(np.uint8) & 15, [(0, 0)] * (x.ndim - 1) + [(0, x.shape[-1] % 2)])
        return bits[..., ::2] | bits[..., 1::2] << 4

    def fold(self, x: HostArray) -> HostArray:
        return np.asarray(self.lower(x))

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [np.dtype("uint8")]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        *leading, last = concrete(input_shapes[0])
        return [(*leading, math.ceil(last / 2))]


class Expanded(DynamicCustomOp, _registered=False):
    """The weights that `stored` values stand for, made anew in each run. 4 bits come `Paired`."""

    op_name = "expanded"
    pinned = True  # folding it would hold them large
    stored: DType
    dtype: DType
    shape: tuple[int, ...]

    def lower(self, values: jax.Array, scale: jax.Array, *zero: jax.Array) -> jax.Array:
        if self.stored in NIBBLES:
            bits = jnp.stack([values & 15, values >> 4], -1).reshape(*self.shape[:-1], -1)
            half = -int(value_range(self.stored)[0])
            values = (bits[..., : self.shape[-1]] ^ half).astype(INT32) - half
        steps = values.astype(FLOAT32) - sum(_repeated(each, self.shape) for each in zero)
        return (steps * _repeated(scale, self.shape)).astype(self.dtype)

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [self.dtype]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [self.shape]


def _repeated(blocks: jax.Array, shape: Sequence[int]) -> jax.Array:
    split = [
        n for count, size in zip(blocks.shape, shape, strict=True) for n in (count, size // count)
    ]
    return jax.lax.broadcast_in_dim(blocks, split, range(0, len(split), 2)).reshape(shape)


class WideProduct(Contract, _registered=False):
    """A product of 8-bit operands that sums in `dtype`.

    With `scales`, each is first made a `dtype` and scaled. XLA hands all of that to cuBLAS, along
    with a bias and an activation after it.
    """

    op_name = "wide_product"
    promotion = None  # type: ignore[assignment]
    dtype: DType
    scales: tuple[float, ...] = ()

    def lower(self, a: jax.Array, b: jax.Array) -> jax.Array:
        operands = a, jax.lax.optimization_barrier(b)  # or XLA would widen constant weights
        if self.scales:
            a, b = (x.astype(self.dtype) * s for x, s in zip(operands, self.scales, strict=True))
            return jnp.einsum(self.equation, a, b)
        first, second, out = self.subscripts
        summed, shared = ([c for c in first if c in second and (c in out) == k] for k in (0, 1))
        axes: Any = [
            [list(map(x.index, each)) for x in (first, second)] for each in (summed, shared)
        ]
        made = [*shared, *(c for c in first + second if c not in summed + shared)]
        product = jax.lax.dot_general(*operands, axes, preferred_element_type=self.dtype)
        return product.transpose(list(map(made.index, out)))

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [self.dtype]


def outgrows_its_image(op: Conv, shape: tuple[int, ...], kernel: tuple[int, ...]) -> bool:
    """XLA takes a window that is larger than an image for a gradient, which needs floats."""
    window = op.spatial(op._maps_first(kernel))
    counts = [each.windows for each in op.placements(shape, window)]
    return any(map(operator.gt, window * 2, (*counts, *op.spatial(shape))))


class WideConv(Conv, _registered=False):
    """A convolution of bytes that sums in int32. cuDNN gives the sums as float32."""

    op_name = "wide_conv"
    promotion = None  # type: ignore[assignment]

    def lower(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        if outgrows_its_image(self, x.shape, kernel.shape):
            return self.correlated(x.astype(FLOAT32), kernel.astype(FLOAT32))
        return self.correlated(x, kernel, preferred_element_type=INT32).astype(FLOAT32)

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [FLOAT32]
