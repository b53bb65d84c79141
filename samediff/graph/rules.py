"""Tables of what the compiler knows about ops. Each op's file adds its own entries.

They stand beside `DynamicCustomOp`, since a new member there could clash with one of a user's op.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import singledispatch
from typing import Any, NamedTuple, TypeAlias

from samediff.graph.op import DynamicCustomOp
from samediff.graph.registry import is_built_in
from samediff.graph.variable import SDVariable

Labels: TypeAlias = Sequence[Hashable]


class Indices(NamedTuple):
    """The input at `position`, or one `column` of its last axis."""

    position: int
    column: int | None = None


class AxisRule(NamedTuple):
    """Which axes of a node's inputs and outputs are the same, as the letters of an einsum say.

    Attributes:
        inputs: A label for each axis of each input.
        outputs: The same for each output.
        mixed: The labels along which a result depends on elements in other places than its own.
        broadcasts: Whether inputs with fewer axes meet the last axes of the others.
        reordered: The attributes to change if axis `a` moves to `places[a]`, or None if the op
            cannot run so. An op that has this labels its first output's axes by their numbers.
        sizes: For each input that holds sizes, by its position, the label that each entry sizes.
        indexed: For each label that is read or written at indices, where those are.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    mixed: Collection[Hashable] = ()
    broadcasts: bool = False
    reordered: Callable[[Sequence[int]], Mapping[str, Any] | None] | None = None
    sizes: Mapping[int, Labels] = {}
    indexed: Mapping[Hashable, Indices] = {}

    def transposed(self, inputs: Sequence[Labels], outputs: Sequence[Labels]) -> "AxisRule":
        """The rule of a gradient. What this op sums over, its gradient spreads along."""
        lost = {
            a for labels in self.inputs for a in labels if any(a not in y for y in self.outputs)
        }
        return AxisRule(
            inputs, outputs, {*self.mixed, *lost}, sizes=self.sizes, indexed=self.indexed
        )


def axis_for_axis(op: DynamicCustomOp, mixed: Collection[int] = (), **more: Any) -> AxisRule:
    """The rule of an op whose outputs have the axes of its first input, and of none of the rest."""
    axes = range(op.args[0].ndim)
    return AxisRule([axes, *unrelated(op.args[1:])], [axes] * len(op.outputs), mixed, **more)


def passing_on(op: DynamicCustomOp) -> AxisRule:
    """The rule of an op that gives its first input. Others of that shape have its axes."""
    axes, shape = range(op.args[0].ndim), op.args[0].shape
    pairs = zip(op.args, unrelated(op.args), strict=True)
    return AxisRule([axes if x.shape == shape else own for x, own in pairs], [axes])


def unrelated(variables: Sequence[SDVariable], name: str = "other") -> list[Labels]:
    """Labels for inputs or outputs, none of whose axes is another's."""
    return [own_labels(f"{name} {i}", x.ndim) for i, x in enumerate(variables)]


def broadcast_labels(op: DynamicCustomOp, rank: int) -> list[Labels]:
    """The axis numbers of inputs that broadcast to this rank."""
    return [range(rank - arg.ndim, rank) for arg in op.args]


def own_labels(name: str, rank: int) -> Labels:
    """Labels for an input whose axes are no other's."""
    return [(name, axis) for axis in range(rank)]


@singledispatch
def axis_rule(op: DynamicCustomOp) -> AxisRule | None:
    """The node's axis rule, if its op has one."""
    return None


@singledispatch
def is_product(op: DynamicCustomOp) -> bool:
    """Whether it is matrix work: a kernel of its own, which costs more than its inputs' traffic.

    A user's op can say so only by asking for low precision.
    """
    return not is_built_in(type(op)) and op.precision == "low"


def mark_as_product(op_class: type[DynamicCustomOp]) -> None:
    """Enters an op and its subclasses in `is_product`."""
    is_product.register(op_class, lambda op: True)
