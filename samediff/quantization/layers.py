"""The products of a graph that have weights, inside loops and branches too."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from samediff.graph import DynamicCustomOp, SDVariable, VariableType
from samediff.graph.body import BodyOp
from samediff.graph.rewrite import Translation, Variables, map_bodies, rewrite, transform, with_args
from samediff.graph.traversal import dependents, leaves, sorted_ops
from samediff.graph.types import FLOATS, is_concrete
from samediff.ops.cnn.convolution import Conv
from samediff.ops.linalg.products import Product

_FEW_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class WeightedProduct:
    """A node that multiplies something fed by weights.

    Attributes:
        place: Which input the weights are.
        weights: Their value outside any loop.
        summed: The axis that is summed over, in the fed input and in the weights.
        output_axis: The weights' axis for the result's channels.
        obstacle: Why it stays in floating point, if it must.
    """

    op: DynamicCustomOp
    place: int
    weights: SDVariable
    summed: tuple[int, int] = (1, 1)
    output_axis: int = 0
    obstacle: str = ""

    @property
    def names(self) -> list[str]:
        """Those of the node and of its weights."""
        return [self.op.name, *(x.name for x in leaves([self.weights]))]


def weighted_products(
    outputs: Variables, outer: Mapping[SDVariable, SDVariable] | None = None
) -> Iterator[WeightedProduct]:
    """In the order they run. `outer` has the weights that a body's parameters stand for."""
    ops, outer = sorted_ops(outputs), outer or {}
    inputs = [x for x in leaves(outputs) if x.kind is VariableType.PLACEHOLDER or x._is_state]
    fed = dependents(ops, (x for x in inputs if x not in outer))
    # Keras runs a recurrent cell once only to learn its result's shape.
    for op in sorted_ops(outputs, stop=lambda x: x.op is not None and x.op.reads_only_shapes):
        if isinstance(op, BodyOp):
            for body in op.bodies.values():
                captured = list(zip(body.inputs, op.operands, strict=True))[op.varying :]
                held = {x: rewrite([y], replace=outer)[0] for x, y in captured if y not in fed}
                yield from weighted_products(body.outputs, held)
        elif isinstance(op, Product | Conv) and (op.args[0] in fed) != (op.args[1] in fed):
            place = int(op.args[0] in fed)
            if op.args[place].dtype in FLOATS:
                yield _described(op, place, rewrite([op.args[place]], replace=outer)[0])


def _described(op: Product | Conv, place: int, weights: SDVariable) -> WeightedProduct:
    def left(obstacle: str) -> WeightedProduct:
        return WeightedProduct(op, place, weights, obstacle=obstacle)

    if not is_concrete(weights.shape) or 0 in weights.shape:
        return left("its weights have no fixed size")
    if isinstance(op, Conv):
        if op.groups > 1 or op.channels_last or not place:
            return left("it is a grouped convolution" if op.groups > 1 else "its layout is unusual")
        has_few = weights.shape[1] in range(_FEW_CHANNELS + 1)
        return (
            left("it has too few channels to gain") if has_few else WeightedProduct(op, 1, weights)
        )
    own, other, out = op.subscripts[place], op.subscripts[1 - place], op.subscripts.out
    summed = [letter for letter in own if letter not in out]
    if len(own) != 2 or len(summed) != 1:
        return left("its weights are not one matrix")
    axis = own.index(summed[0])
    return WeightedProduct(op, place, weights, (other.index(summed[0]), axis), 1 - axis)


def changing(changes: Mapping[DynamicCustomOp, Callable[[Variables], Variables]]) -> Translation:
    """The translation that gives some nodes other inputs, made from their own."""

    def visit(old: DynamicCustomOp, args: Variables) -> Variables:
        # The bodies come first, since new operands would make new nodes of theirs.
        op = map_bodies(old, lambda outputs: transform(outputs, visit))
        return with_args(op, changes[old](args) if old in changes else args).outputs

    return visit
