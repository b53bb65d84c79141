"""What converters can learn about their inputs while the graph is built."""

from collections.abc import Sequence

from samediff.errors import SameDiffError
from samediff.graph import SDVariable, VariableType, known_dims, known_value
from samediff.graph.traversal import shape_deciders, sorted_variables
from samediff.graph.types import HostArray

V = SDVariable
Count = int | SDVariable  # a number where it is known, and a scalar variable elsewhere
# An input in some versions of an op, and an attribute in others.
Integers = SDVariable | Sequence[int]


class UnknownValue(SameDiffError):
    """The form of the graph depends on a value that only a run can tell."""

    def __init__(self, variable: V, what: str) -> None:
        sources = {*sorted_variables([variable], lambda v: v._static), *shape_deciders([variable])}
        # The model's inputs whose values it follows from.
        self.inputs = [
            x.name for x in variable.sd.variables(VariableType.PLACEHOLDER) if x in sources
        ]
        self.weights = [x.name for x in sources if x.kind is VariableType.VARIABLE]
        if self.inputs:
            cause = f"the values of the inputs {self.inputs}. Export the model with constants there"
        elif variable._static:
            cause = "a dynamic dim. Export the model with that dim fixed"
        else:
            cause = "values that are computed as the model runs. Export it with constants there"
        super().__init__(f"{what} must be known when the model is imported, but depends on {cause}")


def fixed(x: V, what: str) -> HostArray:
    """The value of `x`, without which the node cannot be built."""
    value = known_value(x)
    if value is None:
        raise UnknownValue(x, what)
    return value


def fixed_integers(x: Integers, what: str) -> list[int]:
    """The entries of an attribute, or of an input that must be known."""
    return [int(entry) for entry in (fixed(x, what).ravel() if isinstance(x, V) else x)]


def fixed_dim(x: V, axis: int) -> int:
    """The size of an axis, without which the node cannot be built."""
    dim = x.shape[axis]
    if not isinstance(dim, int):
        raise UnknownValue(x.sd.array.shape(x), f"the size of axis {axis} of {x}")
    return dim


def counts(x: Integers) -> list[Count]:
    """The entries of an attribute, or of an integer scalar or vector that may be known in part."""
    if not isinstance(x, V):
        return list(x)
    if x.ndim:
        fixed_dim(x, 0)
    dims = enumerate(known_dims(x))
    return [dim if isinstance(dim, int) else x[i] if x.ndim else x for i, dim in dims]


def scalar(x: V) -> V:
    """A tensor of one element as a scalar; exporters write either."""
    return x.reshape(()) if x.ndim else x


def is_number(count: object, number: float) -> bool:
    """Whether `count` is known to be this number; `==` on a variable would build a node."""
    return isinstance(count, int | float) and count == number


def at_least_zero(count: Count) -> Count:
    """`count`, or 0 if it is negative."""
    return max(count, 0) if isinstance(count, int) else count.sd.math.maximum(count, 0)
