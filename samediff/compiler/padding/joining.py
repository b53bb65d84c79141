"""Joining, splitting, padding and blocks: what comes after a padded part moves up to meet it."""

import itertools
from collections.abc import Sequence
from typing import Any

from samediff.compiler.padding.indexing import sliced
from samediff.compiler.padding.labels import aligned, by_labels
from samediff.compiler.padding.numbers import as_size, entries_of, known_integers, known_sizes
from samediff.compiler.padding.sizes import (
    Size,
    equal,
    maximum,
    most,
    require,
    variable_of,
)
from samediff.compiler.padding.values import Axis, Padded, along, rooms
from samediff.compiler.padding.walk import Walk, padding_rule
from samediff.graph import SDVariable, cast, known_dims, literal
from samediff.graph.rules import axis_rule
from samediff.graph.types import INT64
from samediff.ops import array, math
from samediff.ops.array.joining import Concatenate, Pad, Split
from samediff.ops.array.slicing import DynamicSlice, DynamicUpdateSlice
from samediff.ops.checks import Check
from samediff.ops.control.unbounded import SetRow


class UncheckedSlice(DynamicSlice, _registered=False):
    """A block that would not fit is moved until it does, as XLA moves it."""

    op_name = "dynamic_slice"

    def faults(self, *arrays: Any) -> tuple[()]:
        return ()


class _Write(DynamicUpdateSlice, _registered=False):
    op_name = "dynamic_update_slice"

    def faults(self, *arrays: Any) -> tuple[()]:
        return ()


def _written(x: Padded, block: Padded, starts: dict[int, SDVariable]) -> SDVariable:
    """`x` with the real part of `block` written at `starts`. Along other axes they are alike."""
    corner, untouched = [literal(0)] * len(x.axes), []
    for a, start in starts.items():
        block = block.resized(a, block.sizes[a], min(block.axes[a].room, x.axes[a].room))
        axis, corner[a] = block.axes[a], start
        if axis.is_padded:  # XLA would move a block whose padding sticks out, so it is moved here
            corner[a] = math.minimum(start, x.axes[a].room - axis.room)
            numbers = array.arange(axis.room) + (corner[a] - start)
            is_outside = (numbers < 0) | (numbers >= variable_of(axis.size))
            untouched.append(along(is_outside, a, len(x.axes)))
            block = block.picked(a, numbers, axis)
    data, place = block.array, array.stack(corner)
    for mask in untouched:
        data = array.where(mask, UncheckedSlice.of(x.array, place, rooms(block.axes)), data)
    return _Write.of(x.array, place, data)


@padding_rule.register
def _concatenate(op: Concatenate, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    rank = len(inputs[0].axes)
    a = op.axis % rank
    labels = [[(i,) if each == a else each for each in range(rank)] for i in range(len(inputs))]
    parts = [x.compact([a]) for x in aligned(inputs, labels, range(rank))[0]]
    ends = list(itertools.accumulate(x.sizes[a] for x in parts))
    total, joined = ends[-1], parts[0]
    if op in walk.growing and walk.stays_in_room(joined.axes[a], total, walk.growing[op]):
        room = joined.axes[a].room
    else:
        room = sum(x.axes[a].room for x in parts)
        if not any(x.axes[a].is_padded for x in parts[:-1]):
            y = op.rebuilt([x.array for x in parts]).outputs[0]
            return [joined.with_axis(a, y, Axis.of(total, room))]
    joined, zeros = joined.resized(a, total, room), joined.zeros & {a}
    for start, part in zip(ends, parts[1:], strict=False):
        joined = Padded(_written(joined, part, {a: variable_of(start)}), joined.axes, zeros)
    return [joined]


@padding_rule.register
def _split(op: Split, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    x, sizes, a = inputs[0], known_integers(inputs[1]), op.axis
    if not x.axes[a].is_padded and inputs[1].is_plain:
        parts = op.rebuilt([x.array, inputs[1].array]).outputs
        return [x.with_axis(a, y, Axis.of(y.shape[a])) for y in parts]
    if set(sizes) == {-1}:
        sizes = [x.sizes[a] // len(sizes)] * len(sizes)
    sizes = list(map(as_size, sizes))
    require(equal(sum(sizes), x.sizes[a]), "gets an axis that does not split into its parts")
    starts = itertools.accumulate(sizes, initial=0)
    return [sliced(x, a, start, size) for start, size in zip(starts, sizes, strict=False)]


@padding_rule.register
def _pad(op: Pad, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    x, widths = inputs[0], known_sizes(inputs[1])
    for a, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        if (before, after) == (0, 0):
            continue
        axis = Axis.of(x.sizes[a] + before + after)
        if op.mode == "constant":
            x = x.shifted(a, before, axis, 0)
        else:
            require((x.sizes[a] > 0) | equal(axis.size, 0), "has no entries to repeat")
            places = array.arange(axis.room) - variable_of(before)
            x = x.picked(a, _folded(places, x.sizes[a], op.mode), axis)
    return [x]


def _folded(places: SDVariable, size: Size, mode: str) -> SDVariable:
    """The entries that stand at places before, in and behind an axis."""
    if mode == "edge":
        return math.minimum(places, variable_of(size - 1))
    if mode == "wrap":
        return places % variable_of(maximum(size, 1))
    turn = variable_of(2 * size - (2 if mode == "reflect" else 1))
    places = places % math.maximum(turn + int(mode == "symmetric"), 1)
    return math.minimum(places, turn - places)


def _start(starts: Padded, a: int, block: Size, size: Size) -> SDVariable | None:
    """Where a block starts along an axis, once it is seen to fit; None if it is the whole."""
    reason = "gets a block that does not fit"
    require(block <= size, reason)
    entries = entries_of(starts)
    known = known_dims(starts.array)[a] if entries is None else entries[a]
    if known is not None and not isinstance(known, str):
        require((known >= 0) & (known + block <= size), reason)
        return None if block == size else variable_of(maximum(known, 0))
    start = cast(starts.array[a], INT64)
    is_outside = (start < 0) | (start > variable_of(size - block))
    message = f"a block that starts at {{}} does not fit in axis {a}"
    return Check.of(start, is_outside, start, message=message)


@padding_rule.register
def _dynamic_slice(op: DynamicSlice, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    x, starts, sizes = inputs
    for a, size in enumerate(known_sizes(sizes)):
        if (start := _start(starts, a, size, x.sizes[a])) is not None:
            x = x.picked(a, start + array.arange(most(size)), Axis.of(size))
    return [x]


@padding_rule.register
def _update(op: DynamicUpdateSlice, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    (x, starts, block), found = inputs, {}
    for a, axis in enumerate(x.axes):
        if (start := _start(starts, a, block.sizes[a], axis.size)) is None:
            block = block.arranged(a, axis)
        else:
            x, found[a] = x.compact([a]), start
    return [Padded(_written(x, block, found), x.axes)]


@padding_rule.register
def _set_row(op: SetRow, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    rule = axis_rule(op)
    assert rule is not None
    return by_labels(op, [inputs[0].compact([0]), *inputs[1:]], rule._replace(mixed=()))
