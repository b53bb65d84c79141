"""The mark that lets an imported recurrent layer be exported as one node again."""

from collections.abc import Sequence
from typing import Any

import jax

from samediff.graph import Gradients, SDVariable, Shape
from samediff.graph.rules import AxisRule, axis_rule, passing_on
from samediff.ops.linear import KeepsDType


class RecurrentOrigin(KeepsDType):
    """Gives its first input, which was built as an output of an ONNX node on the other inputs.

    Programs drop it at once, so the compiler sees only the scans.
    """

    op_name = "sd_recurrent_origin"
    op_type: str
    output: int
    places: tuple[int, ...]  # of the other inputs among the node's, some of which are optional
    settings: tuple[tuple[str, Any], ...]  # the node's attributes

    def lower(self, y: jax.Array, *inputs: jax.Array) -> jax.Array:
        return y

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [input_shapes[0]]

    def simplify(self) -> Sequence[SDVariable]:
        return self.args[:1]

    def do_diff(self, gradients: Sequence[SDVariable]) -> Gradients:
        return [gradients[0], *(None for _ in self.args[1:])]


@axis_rule.register
def _origin_axes(op: RecurrentOrigin) -> AxisRule:
    return passing_on(op)
