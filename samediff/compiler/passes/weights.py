"""Lays an engine's weights out so that each output's are neighbours, as one vector wants them.

Products with many rows do not mind, and get the same, so that all sizes share one copy.
"""

from samediff.graph import DynamicCustomOp
from samediff.graph.rewrite import Variables, transform, with_args
from samediff.graph.traversal import fed_values, leaves, sorted_ops
from samediff.graph.types import FLOATS
from samediff.ops.array import transpose
from samediff.ops.linalg.products import MatMul, Subscripts


class MatMulByOutput(MatMul, _registered=False):
    """The product with a matrix that it is given transposed."""

    op_name = "matmul"

    @property
    def subscripts(self) -> Subscripts:
        a, b, out = super().subscripts
        return Subscripts(a, b[::-1], out)


def weights_by_output(outputs: Variables) -> Variables:
    """Transposes each matrix of weights by which something fed is multiplied."""
    fed = fed_values(sorted_ops(outputs), leaves(outputs))

    def turn(old: DynamicCustomOp, args: Variables) -> Variables:
        if type(old) is MatMul and old.args[0] in fed and old.args[1] not in fed:
            x, weights = args
            if weights.ndim == 2 and weights.dtype in FLOATS:
                return MatMulByOutput.node(x, transpose(weights)).outputs
        return with_args(old, args).outputs

    return transform(outputs, turn)
