"""Draws from distributions."""

from collections.abc import Collection, Sequence

import jax

from samediff.errors import SameDiffError
from samediff.graph import DType, DTypeLike, DynamicCustomOp, Operand, SDVariable, Shape, cast
from samediff.graph.types import FLOATS, HostArray
from samediff.ops.array.creation import float_or
from samediff.ops.array.sizes import Sizes, as_sizes, declared_shape
from samediff.ops.random.keys import as_key, new_key

__all__ = ["bernoulli", "normal", "uniform"]


class Draw(DynamicCustomOp):
    """Standard random numbers from a key and a shape. Parameters are applied by other nodes."""

    dtype: DType

    @classmethod
    def draw(cls, shape: Sizes, dtype: DTypeLike | None) -> SDVariable:
        """Adds a node with a key of its own."""
        return cls.of(new_key(), as_sizes(shape), dtype=float_or(dtype))

    def static_inputs(self) -> Collection[int]:
        return (1,)

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        if self.dtype not in FLOATS:
            raise SameDiffError(f"it draws floats, not {self.dtype}")
        return [self.dtype]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [declared_shape(self.args[1])]


class RandomUniform(Draw):
    """Uniform on [0, 1)."""

    op_name, onnx_name, tensorflow_name = "random_uniform", "RandomUniform", "RandomUniform"

    def lower(self, key: jax.Array, shape: HostArray) -> jax.Array:
        return jax.random.uniform(as_key(key), shape.tolist(), self.dtype)


class RandomNormal(Draw):
    """Normal, with mean 0 and variance 1."""

    op_name, onnx_name, tensorflow_name = "random_normal", "RandomNormal", "RandomStandardNormal"

    def lower(self, key: jax.Array, shape: HostArray) -> jax.Array:
        return jax.random.normal(as_key(key), shape.tolist(), self.dtype)


def uniform(
    shape: Sizes, low: Operand = 0.0, high: Operand = 1.0, dtype: DTypeLike | None = None
) -> SDVariable:
    """Uniform between `low` and `high`, and differentiable in both."""
    unit = RandomUniform.draw(shape, dtype)
    return unit * high + (1 - unit) * low


def normal(
    shape: Sizes, mean: Operand = 0.0, std: Operand = 1.0, dtype: DTypeLike | None = None
) -> SDVariable:
    """Normal with the given mean and standard deviation, and differentiable in both."""
    return RandomNormal.draw(shape, dtype) * std + mean


def bernoulli(shape: Sizes, p: Operand = 0.5, dtype: DTypeLike | None = None) -> SDVariable:
    """1 with probability `p`, and otherwise 0."""
    return cast(RandomUniform.draw(shape, "float32") < p, float_or(dtype))
