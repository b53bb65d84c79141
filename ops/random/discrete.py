"""Draws of whole numbers, which have no gradient."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from samediff.errors import SameDiffError
from samediff.graph import DType, DTypeLike, Gradients, Operand, SDVariable, as_float, cast
from samediff.graph.operands import as_integers, as_variable
from samediff.graph.types import INT64, INTEGERS, HostArray, as_dtype, at_least_float32
from samediff.ops import array
from samediff.ops.array.sizes import Sizes
from samediff.ops.checks import checked
from samediff.ops.math import argmax, log
from samediff.ops.random.distributions import Draw, RandomUniform, check_parameter, sizes_for
from samediff.ops.random.keys import as_key, new_key

__all__ = ["binomial", "categorical", "integers", "permutation"]

V = SDVariable


class CountDraw(Draw):
    """Whole numbers, from a key, a shape and two parameters of that shape."""

    @classmethod
    def count(cls, sizes: V, a: V, b: V, dtype: DTypeLike) -> V:
        """Adds a node with a key of its own."""
        parameters = (array.broadcast_to(each, sizes) for each in (a, b))
        return cls.of(new_key(), sizes, *parameters, dtype=as_dtype(dtype))

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [self.dtype]

    def do_diff(self, gradients: Sequence[V]) -> Gradients:
        return [None] * len(self.args)


class RandomInteger(CountDraw):
    """Uniform from the first parameter up to the second."""

    op_name, tensorflow_name = "random_integer", "RandomUniformInt"

    def lower(self, key: jax.Array, shape: HostArray, low: jax.Array, high: jax.Array) -> jax.Array:
        return jax.random.randint(as_key(key), low.shape, low, high, INT64).astype(self.dtype)


class RandomBinomial(CountDraw):
    """The successes in n trials of probability p."""

    op_name = "random_binomial"

    def lower(self, key: jax.Array, shape: HostArray, n: jax.Array, p: jax.Array) -> jax.Array:
        counts = jax.random.binomial(as_key(key), n.astype(jnp.float64), p.astype(jnp.float64))
        return counts.astype(self.dtype)


def integers(
    low: Operand, high: Operand | None = None, size: Sizes = None, dtype: DTypeLike = "int64"
) -> V:
    """Uniform from `low` up to `high`, which is left out; with no `high`, from 0 up to `low`."""
    sizes = sizes_for(size, low, 0 if high is None else high)
    low, high = (0, low) if high is None else (low, high)
    if as_dtype(dtype) not in INTEGERS:
        raise SameDiffError(f"integers needs an integer dtype, not {dtype}.")
    low, high = (cast(as_integers(bound, "The bounds"), INT64) for bound in (low, high))
    low, high = array.broadcast_arrays(low, high)
    high = checked(high, high <= low, "the upper bound {} is not above the lower")
    return RandomInteger.count(sizes, low, high, dtype)


def binomial(n: Operand, p: Operand, size: Sizes = None, dtype: DTypeLike = "int64") -> V:
    """The number of successes in `n` trials, each of probability `p`."""
    check_parameter("p", p, 0, 1)
    sizes = sizes_for(size, n, p)
    n = as_integers(n, "Numbers of trials")
    n = checked(n, n < 0, "the number of trials is {}, which is negative")
    return RandomBinomial.count(sizes, n, as_float(p), dtype)


def categorical(logits: Operand, axis: int = -1) -> V:
    """One class number for each row of `logits`, with the probabilities of their softmax."""
    logits = as_float(logits)
    unit = RandomUniform.draw(array.shape(logits), at_least_float32(logits.dtype))
    return argmax(logits - log(-log(unit)), axis)


def permutation(x: Operand, axis: int = 0) -> V:
    """`x` shuffled along `axis`; for a whole number, the numbers below it."""
    x = as_variable(x)
    x = x if x.ndim else array.arange(as_integers(x, "A count"))
    keys = RandomUniform.draw([array.size(x, axis)], "float64")  # wide enough not to tie
    return array.take(x, array.argsort(keys), axis)
