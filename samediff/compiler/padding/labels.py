"""Runs a node on padded inputs by its axis rule, which is all that most ops need."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from samediff.compiler.padding.numbers import Numbers, known_sizes
from samediff.compiler.padding.sizes import (
    CannotPad,
    Size,
    Varying,
    equal,
    most,
    negation,
    require,
    select,
    variable_of,
)
from samediff.compiler.padding.values import SINGLE, Axis, Padded, rooms
from samediff.graph import DynamicCustomOp
from samediff.graph.rules import AxisRule, Labels
from samediff.graph.types import concrete
from samediff.ops import array

# These only move entries, so padding that was 0 stays so.
_KEEP_ZEROS = ("broadcast_to", "cast", "identity", "index", "transpose")


def aligned(
    inputs: Sequence[Padded],
    labels: Sequence[Labels],
    rigid: Sequence[Hashable] = (),
    sized: Mapping[Hashable, Size] = {},
) -> tuple[list[Padded], dict[Hashable, Axis]]:
    """The inputs with the axes of one label laid out alike; and those of them that are padded.

    A size of 1 stretches, unless the label is `rigid`. Some labels are `sized` by the node.
    """
    inputs, padded = list(inputs), dict[Hashable, Axis]()
    places: dict[Hashable, list[tuple[int, int]]] = {label: [] for label in sized}
    for i, own in enumerate(labels):
        for a, label in enumerate(own):
            if label in rigid or inputs[i].axes[a] != SINGLE:
                places.setdefault(label, []).append((i, a))
    for label, members in places.items():
        axes = [inputs[i].axes[a] for i, a in members]
        if any(axis.is_padded for axis in axes) or isinstance(sized.get(label), Varying):
            common = _common(axes, sized.get(label), stretches=label not in rigid)
            for i, a in members:
                inputs[i] = _stretched(inputs[i], a, common, label not in rigid)
            padded |= {label: common} if common.is_padded else {}
    return inputs, padded


def _common(axes: Sequence[Axis], size: Size | None, stretches: bool) -> Axis:
    if len(set(axes)) == 1 and (size is None or size == axes[0].size):
        return axes[0]
    if size is None:
        size, *others = sorted((axis.size for axis in axes), key=lambda n: isinstance(n, Varying))
        for other in others if stretches else ():
            size = select(equal(size, 1), other, size)
    if not isinstance(size, Varying):
        return Axis.of(size)
    holding = (axis.room for axis in axes if not (stretches and _may_stretch(axis, size)))
    return Axis.of(size, min(holding, default=None))


def _may_stretch(axis: Axis, size: Size) -> bool:
    return bool(most(equal(axis.size, 1) & negation(equal(size, 1))))


def _stretched(x: Padded, a: int, common: Axis, stretches: bool) -> Padded:
    axis = x.axes[a]
    if axis == common or not stretches or not _may_stretch(axis, common.size):
        return x.arranged(a, common)
    is_single = equal(axis.size, 1)
    require(is_single | equal(axis.size, common.size), "gets dims that do not broadcast")
    return x.picked(a, array.where(variable_of(is_single), 0, array.arange(common.room)), common)


def by_labels(
    op: DynamicCustomOp,
    inputs: Sequence[Padded],
    rule: AxisRule,
    neutral: Any = None,
    keeps_mixed: bool = False,
) -> list[Padded]:
    """The node's outputs. Along an axis that it mixes, it must ignore a `neutral` value."""
    inputs, sized = list(inputs), dict[Hashable, Size]()
    for i in op.static_inputs():
        if i in rule.sizes:
            sized |= dict(zip(rule.sizes[i], known_sizes(inputs[i]), strict=True))
        elif not inputs[i].is_plain:
            raise CannotPad("it takes a size that varies")
    lost = [a for own in rule.inputs for a in own if any(a not in y for y in rule.outputs)]
    labels = [
        () if isinstance(x, Numbers) and i in rule.sizes else own
        for i, (x, own) in enumerate(zip(inputs, rule.inputs, strict=True))
    ]
    inputs, padded = aligned(inputs, labels, lost, sized)
    for i in rule.sizes.keys() & op.static_inputs():
        inputs[i] = Padded(rooms([padded.get(a) or Axis.of(sized[a]) for a in rule.sizes[i]]))
    if mixed := padded.keys() & {*rule.mixed, *rule.indexed, *lost}:
        if neutral is None:
            raise CannotPad("it mixes the entries of a padded axis, and has no rule for that")
        inputs = [
            x.filled(neutral, [a for a, label in enumerate(own) if label in mixed])
            for x, own in zip(inputs, labels, strict=True)
        ]
        padded = {a: axis for a, axis in padded.items() if keeps_mixed or a not in mixed}
    return labelled(op.rebuilt([x.array for x in inputs]), inputs[0], rule, padded)


def labelled(
    op: DynamicCustomOp, first: Padded, rule: AxisRule, padded: Mapping[Hashable, Axis]
) -> list[Padded]:
    """The outputs of a node that is made already, whose `first` input that was."""
    zeros = [rule.inputs[0][a] for a in first.zeros] if op.op_name in _KEEP_ZEROS else []
    outputs = []
    for y, own in zip(op.outputs, rule.outputs, strict=True):
        dims = concrete(y.shape)
        axes = [padded.get(label) or Axis.of(dim) for label, dim in zip(own, dims, strict=True)]
        if dims != tuple(axis.room for axis in axes):
            raise CannotPad("it changes the size of a padded axis, and has no rule for that")
        outputs.append(Padded(y, axes, [a for a, label in enumerate(own) if label in zeros]))
    return outputs
