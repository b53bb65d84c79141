"""Shifts, rotations and counts of an integer's bits."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from samediff.errors import SameDiffError
from samediff.graph import DType, DynamicCustomOp
from samediff.graph.types import INTEGERS
from samediff.ops.elementwise import binary, known_as, unary

__all__ = ["bitwise_count", "left_shift", "right_shift", "rotate_left", "rotate_right"]


def _only_integers(op: DynamicCustomOp, input_types: Sequence[DType]) -> list[DType]:
    if input_types[0] not in INTEGERS:
        raise SameDiffError("it takes integers. Cast with astype")
    return [input_types[0]]


def _rotate_left(x: jax.Array, count: jax.Array) -> jax.Array:
    last = 8 * x.dtype.itemsize - 1
    x, count = jnp.broadcast_arrays(x, count)
    return (x << (count & last)) | jax.lax.shift_right_logical(x, -count & last)


ON_INTEGERS = {"calculate_output_data_types": _only_integers, "promotion": "same"}

left_shift = binary(
    "left_shift", "a << b.", jnp.left_shift, None, **ON_INTEGERS, **known_as(None, "LeftShift")
)
right_shift = binary(
    "right_shift",
    "a >> b, which keeps the sign of a signed a.",
    jnp.right_shift,
    None,
    **ON_INTEGERS,
    **known_as(None, "RightShift"),
)
rotate_left = binary(
    "rotate_left", "a << b, with the lost bits coming back in.", _rotate_left, None, **ON_INTEGERS
)
rotate_right = binary(
    "rotate_right",
    "a >> b, with the lost bits coming back in.",
    lambda a, b: _rotate_left(a, -b),
    None,
    **ON_INTEGERS,
)
bitwise_count = unary(
    "bitwise_count",
    "How many bits are set; for a negative x, in two's complement.",
    jax.lax.population_count,
    None,
    **ON_INTEGERS,
    **known_as(None, "PopulationCount"),
)
