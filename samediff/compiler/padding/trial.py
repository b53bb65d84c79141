"""Runs a user's op, which has no rule, on padding, once samples have shown that to be safe."""

from collections.abc import Sequence

from samediff.compiler.padding.sizes import CannotPad
from samediff.compiler.padding.values import Axis, Padded
from samediff.compiler.trial import tried_labels
from samediff.graph import DynamicCustomOp
from samediff.graph.types import concrete


def tried(op: DynamicCustomOp, inputs: Sequence[Padded]) -> list[Padded]:
    """The node's outputs. Axes of one size are taken to be the same."""
    if not all(inputs[i].is_plain for i in op.static_inputs()):
        raise CannotPad("it takes a size that varies")
    padded: dict[object, Axis] = {}
    args, labels = [], []
    for x in inputs:
        x = x.compact()
        x = x.like([padded.setdefault(a.size, a) if a.is_padded else a for a in x.axes])
        args.append(x.with_copies().array)
        labels.append([a.size if a.is_padded else None for a in x.axes])
    node = op.rebuilt(args)
    if (found := tried_labels(node, labels)) is None:
        raise CannotPad("on samples, its result depends on the padding or on the padded size")

    def axis(place: tuple[object, int] | None, dim: int) -> Axis:
        return Axis.of(dim) if place is None else Axis.of(padded[place[0]].size * place[1], dim)

    return [
        Padded(y, list(map(axis, own, concrete(y.shape))))
        for y, own in zip(node.outputs, found, strict=True)
    ]
