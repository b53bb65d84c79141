"""Draws from distributions."""

import math
from collections.abc import Collection, Sequence

import jax

from samediff.errors import SameDiffError
from samediff.graph import DType, DTypeLike, DynamicCustomOp, Operand, SDVariable, Shape, cast
from samediff.graph.types import FLOATS, HostArray, at_least_float32
from samediff.ops.array.creation import float_or
from samediff.ops.array.sizes import Sizes, as_sizes, declared_shape
from samediff.ops.math import exp, log1p
from samediff.ops.random.keys import as_key, new_key

__all__ = ["bernoulli", "exponential", "log_normal", "normal", "truncated_normal", "uniform"]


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
        wide = at_least_float32(self.dtype)  # 16 random bits would cut the tails off
        return jax.random.normal(as_key(key), shape.tolist(), wide).astype(self.dtype)


class RandomTruncatedNormal(Draw):
    """Standard normal, given that it lies between -2 and 2."""

    op_name, tensorflow_name = "random_truncated_normal", "TruncatedNormal"

    def lower(self, key: jax.Array, shape: HostArray) -> jax.Array:
        wide = at_least_float32(self.dtype)
        return jax.random.truncated_normal(as_key(key), -2, 2, shape.tolist(), wide).astype(
            self.dtype
        )


def check_parameter(name: str, value: Operand, low: float, high: float = math.inf) -> None:
    """Raises if a parameter that is given as a number is out of its range."""
    if isinstance(value, int | float) and not low <= value <= high:
        bounds = f"from {low} to {high}" if high < math.inf else "positive" if low else "at least 0"
        raise SameDiffError(f"{name} must be {bounds}, but is {value}.")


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
    check_parameter("std", std, 0)
    return RandomNormal.draw(shape, dtype) * std + mean


def truncated_normal(
    shape: Sizes, mean: Operand = 0.0, std: Operand = 1.0, dtype: DTypeLike | None = None
) -> SDVariable:
    """As `normal`, but never more than 2 `std` from the mean."""
    check_parameter("std", std, 0)
    return RandomTruncatedNormal.draw(shape, dtype) * std + mean


def log_normal(
    shape: Sizes, mean: Operand = 0.0, std: Operand = 1.0, dtype: DTypeLike | None = None
) -> SDVariable:
    """The exponential of `normal(shape, mean, std)`."""
    return exp(normal(shape, mean, std, dtype))


def exponential(shape: Sizes, rate: Operand = 1.0, dtype: DTypeLike | None = None) -> SDVariable:
    """Exponential with mean 1 / `rate`, and differentiable in it."""
    check_parameter("rate", rate, math.ulp(0))
    unit = RandomUniform.draw(shape, at_least_float32(float_or(dtype)))
    return cast(-log1p(-unit), float_or(dtype)) / rate


def bernoulli(shape: Sizes, p: Operand = 0.5, dtype: DTypeLike | None = None) -> SDVariable:
    """1 with probability `p`, and otherwise 0."""
    check_parameter("p", p, 0, 1)
    return cast(RandomUniform.draw(shape, "float32") < p, float_or(dtype))
