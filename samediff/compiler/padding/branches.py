"""Branches. Each output gets the larger of its two rooms, and the size of the side that ran."""

from collections.abc import Sequence

from samediff.compiler.padding.control import is_inner
from samediff.compiler.padding.numbers import entries_of
from samediff.compiler.padding.sizes import (
    CannotPad,
    Number,
    Size,
    equal,
    most,
    negation,
    require,
    select,
    variable_of,
)
from samediff.compiler.padding.values import Axis, Padded
from samediff.compiler.padding.walk import Walk, padding_rule
from samediff.errors import SameDiffError
from samediff.graph import SDVariable, cast
from samediff.graph.context import next_serial
from samediff.graph.types import INT64
from samediff.ops.control.cond import Cond, is_absent


def _as_number(op: Cond, predicate: Padded, walk: Walk) -> Number | None:
    """The condition, if it follows from sizes, or sizes may follow from it."""
    if (entries := entries_of(predicate)) is not None:
        return entries.item()
    if op.ragged and predicate.array not in walk.predicates:
        side = walk.grid.add(range(2), cast(predicate.array, INT64))
        walk.predicates[predicate.array] = equal(side, 1)
    return walk.predicates.get(predicate.array)


def _in_room(y: Padded, room: Sequence[int]) -> SDVariable:
    if not is_absent(y.array):
        for a, places in enumerate(room):
            y = y.resized(a, y.sizes[a], places)
    return y.array


@padding_rule.register
def _cond(op: Cond, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    predicate, taken = inputs[0].array, _as_number(op, inputs[0], walk)
    if isinstance(taken, bool) and not any(map(is_absent, op.branches[not taken].outputs)):
        return walk.run(op.branches[not taken], inputs[1:])
    since, first_axis = next_serial(), len(walk.grid.axes)
    sides, checks = [], []
    for body in op.branches:
        reached = True if taken is None else taken if body is op.if_true else negation(taken)
        try:
            with walk.grid.only_where(reached), walk.scope():
                sides.append([y.compact() for y in walk.run(body, inputs[1:])])
                checks.append(walk.grid.unchecked)
        except SameDiffError as error:
            if isinstance(error, CannotPad) or reached is True:
                raise
            # A branch need not fit the sizes for which it was not written.
            require(negation(reached), f"takes a branch that fails. {error}".rstrip("."))
            return _without_absent(walk.run(op.branches[body is op.if_true], inputs[1:]))

    pairs = [
        (b if is_absent(a.array) else a, a if is_absent(b.array) else b)
        for a, b in zip(*sides, strict=True)
    ]
    rooms = [list(map(max, a.array.shape, b.array.shape)) for a, b in pairs]
    sizes = [list(zip(a.sizes, b.sizes, strict=True)) for a, b in pairs]
    # A size that was counted in a branch leaves it as one more output.
    inner = (both for own in sizes for both in own if any(is_inner(n, first_axis) for n in both))
    leaving, branches = list(dict.fromkeys(inner)), []
    for side, results in enumerate(sides):
        with walk.scope():
            walk.grid.unchecked = checks[side]
            own = {size for y in results for size in y.sizes}
            counts = (variable_of(both[side] if both[side] in own else 0) for both in leaving)
            branches.append(walk.checked([*map(_in_room, results, rooms), *counts]))
    outputs = Cond.around(since, predicate, branches[0], branches[1], op.sd._new_family()).outputs
    counted = {
        both: walk.grid.add(range(max(map(most, both)) + 1), count)
        for both, count in zip(leaving, outputs[len(pairs) :], strict=True)
    }

    def size_of(both: tuple[Size, Size]) -> Size:
        if both in counted or both[0] == both[1]:
            return counted.get(both, both[0])
        if taken is not None:
            return select(taken, *both)
        require(equal(*both), "has branches whose shapes differ")
        return both[0]

    return [
        Padded(y, list(map(Axis.of, map(size_of, own), room)))
        for y, own, room in zip(outputs, sizes, rooms, strict=False)
    ]


def _without_absent(results: Sequence[Padded]) -> Sequence[Padded]:
    if any(is_absent(y.array) for y in results):
        raise CannotPad("one of its branches does not fit these sizes")
    return results
