"""Lets a kernel of XLA's own write each small result of an engine, and never a library.

While a caller holds the last run's results, the next run's lie elsewhere, and the CUDA graph must
be told. That takes the host about 25 µs for a call of cuBLAS, and 5 for a kernel.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from samediff.graph import Shape
from samediff.graph.context import deriving
from samediff.graph.rewrite import Variables
from samediff.graph.rules import is_product
from samediff.graph.types import FLOATS, byte_count
from samediff.ops.linear import KeepsDType

_LARGEST_BYTES = 8 << 20  # copied in about 5 µs


class _Copy(KeepsDType, _registered=False):
    """The identity, as a product with a 1 that XLA cannot see."""

    op_name = "copy"

    def lower(self, x: jax.Array) -> jax.Array:
        one: jax.Array = jax.lax.optimization_barrier(jnp.ones((), x.dtype))
        return x * one

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [input_shapes[0]]


def copy_results(outputs: Variables) -> Variables:
    """`outputs`, with a copy of each small one that comes straight from a product."""
    results = list(outputs)
    for i, y in enumerate(outputs):
        if y.op and is_product(y.op) and y.dtype in FLOATS and byte_count(y) <= _LARGEST_BYTES:
            with deriving(y.sd, y.op.name, y.op.location):
                results[i] = _Copy.of(y)
    return results
