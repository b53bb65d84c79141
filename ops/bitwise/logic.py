"""And, or, xor and not, bit by bit."""

import jax.numpy as jnp

from samediff.errors import SameDiffError
from samediff.graph import DType, DynamicCustomOp
from samediff.graph.types import FLOATS
from samediff.ops.elementwise import binary, known_as, unary

__all__ = ["bitwise_and", "bitwise_or", "bitwise_xor", "invert"]


def _no_floats(op: DynamicCustomOp, input_types: list[DType]) -> list[DType]:
    if input_types[0] in FLOATS:
        raise SameDiffError(
            "it takes integers or booleans. Put comparisons in brackets: (a > 0) & b"
        )
    return input_types[:1]


ON_BITS = {"calculate_output_data_types": _no_floats, "promotion": "same"}

bitwise_and = binary(
    "bitwise_and", "a & b.", jnp.bitwise_and, None, **ON_BITS, **known_as("BitwiseAnd")
)
bitwise_or = binary(
    "bitwise_or", "a | b.", jnp.bitwise_or, None, **ON_BITS, **known_as("BitwiseOr")
)
bitwise_xor = binary(
    "bitwise_xor", "a ^ b.", jnp.bitwise_xor, None, **ON_BITS, **known_as("BitwiseXor")
)
invert = unary("invert", "~x.", jnp.invert, None, **ON_BITS, **known_as("BitwiseNot", "Invert"))
