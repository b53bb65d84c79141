"""Literal: data written into the graph, such as the 2 of `2 * x`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.graph.op import DynamicCustomOp
from samediff.graph.types import DType, HostArray, Shape
from samediff.graph.variable import SDVariable


class Literal(DynamicCustomOp):
    """A fixed array. Unlike a constant it has no name, and loop bodies hold their own."""

    op_name = "literal"
    onnx_name = "Constant"
    listed = False
    value: HostArray

    def lower(self) -> HostArray:
        return self.value

    fold = lower

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [self.value.dtype]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [self.value.shape]


def literal(value: Any, dtype: DType | None = None) -> SDVariable:
    """`value` in the graph being built, with exactly this dtype or its own."""
    return Literal.of(value=np.asarray(value, dtype))


def uniform_value(variable: SDVariable) -> Any:
    """The number that fills `variable`, if it is a scalar literal or one broadcast; else None."""
    op = variable.op
    while op is not None and op.op_name in ("broadcast_to", "identity"):
        op = op.args[0].op
    return op.value.item() if isinstance(op, Literal) and op.value.size == 1 else None
