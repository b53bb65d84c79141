"""The bits of one dtype, read as another."""

from collections.abc import Sequence

import jax

from samediff.errors import SameDiffError
from samediff.graph import DType, Gradients, SDVariable
from samediff.graph.types import NIBBLES
from samediff.ops.elementwise import Elementwise


class BitCast(Elementwise):
    """Each element's bits as a `dtype` of the same width. A boolean is a byte of 0 or 1."""

    op_name = "sd_bitcast"
    precision = "declared"
    dtype: DType

    def lower(self, x: jax.Array) -> jax.Array:
        return x.view(self.dtype)

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        if input_types[0].itemsize != self.dtype.itemsize or self.dtype in NIBBLES:
            raise SameDiffError(f"{input_types[0]} and {self.dtype} differ in width")
        return [self.dtype]

    def do_diff(self, gradients: Sequence[SDVariable]) -> Gradients:
        return [None]


def reinterpreted(x: SDVariable, dtype: DType) -> SDVariable:
    """The same bits, as a dtype of the same width."""
    return x if x.dtype == dtype else BitCast.of(x, dtype=dtype)
