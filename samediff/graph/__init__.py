"""Variables, ops and subgraphs; how to differentiate them and evaluate them as JAX.

The names here are what an op family needs in order to define its ops.
"""

from samediff.graph.known import known_dims, known_value
from samediff.graph.literal import Literal, literal
from samediff.graph.op import DynamicCustomOp, Gradients
from samediff.graph.operands import Operand, as_float, as_variable, cast, promote, widened
from samediff.graph.subgraph import Subgraph
from samediff.graph.types import Dim, DType, DTypeLike, Shape
from samediff.graph.variable import SDVariable, VariableType

__all__ = [
    "DType",
    "DTypeLike",
    "Dim",
    "DynamicCustomOp",
    "Gradients",
    "Literal",
    "Operand",
    "SDVariable",
    "Shape",
    "Subgraph",
    "VariableType",
    "as_float",
    "as_variable",
    "cast",
    "known_dims",
    "known_value",
    "literal",
    "promote",
    "widened",
]
