"""Slices, gathers and scatters. A bound or an index counts in true sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.compiler.padding.labels import aligned, labelled
from samediff.compiler.padding.numbers import known_integers, known_numbers, known_sizes
from samediff.compiler.padding.sizes import (
    CannotPad,
    Size,
    Varying,
    equal,
    maximum,
    minimum,
    most,
    require,
    select,
    variable_of,
)
from samediff.compiler.padding.values import Axis, Padded, at
from samediff.compiler.padding.walk import Walk, padding_rule
from samediff.graph import DynamicCustomOp, cast, known_value, literal
from samediff.graph.rules import axis_rule
from samediff.graph.types import FLOATS, INT64
from samediff.ops import array
from samediff.ops.array.creation import Arange, OneHot
from samediff.ops.array.indexing import EVERYTHING, GAP, INPUT, Index, Take
from samediff.ops.array.scattering import Scatter
from samediff.ops.checks import Check

_OUT_OF_RANGE = "the index {} is out of range for its axis"


def sliced(x: Padded, a: int, start: Size, size: Size, step: int = 1) -> Padded:
    """`size` entries of an axis, which must have them."""
    if isinstance(start, Varying) or step < 0 or len(x.axes[a]) > 1:
        axis = Axis.of(size)
        return x.picked(a, variable_of(start) + array.arange(axis.room) * step, axis)
    rest = x.array[at(a, slice(start, None, step))] if (start, step) != (0, 1) else x.array
    whole = x.with_axis(a, rest, Axis.of(rest.shape[a]))
    return whole.resized(a, size, min(most(size), whole.axes[a].room))


def _as_python_slices(x: Padded, a: int, start: Size, stop: Size, step: Size) -> Padded:
    step, size = 1 if step is None else step, x.sizes[a]
    if isinstance(step, Varying):
        raise CannotPad("a slice's step varies")
    require(step != 0, "has a step of 0")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def place(bound: Size, default: Size) -> Size:
        if bound is None:
            return default
        return select(bound < 0, maximum(minimum(bound, 0) + size, low), minimum(bound, high))

    first, end = place(start, low if step > 0 else high), place(stop, high if step > 0 else low)
    count = maximum(-((first - end) // step), 0)
    # Where nothing is taken the start does not matter, and a fixed one needs no gather.
    is_fixed = isinstance(start, int) and start >= 0 and step > 0
    return (
        x
        if count == size and step == 1
        else sliced(x, a, start if is_fixed else first, count, step)
    )


def safe_indices(indices: Padded, axis: Axis, wrap: bool) -> Padded:
    """Places in an axis's room. Real indices are checked against its size; the rest become 0."""
    if not axis.is_padded:
        known = known_value(indices.array) if indices.padded_axes else None
        is_safe = known is not None and ((known >= 0) & (known < axis.room)).all()
        return indices if is_safe else indices.filled(0)
    numbers, size = cast(indices.array, INT64), variable_of(axis.size)
    wrap = wrap and indices.array.dtype.kind != "u"
    bad = Padded((numbers < (-size if wrap else 0)) | (numbers >= size), indices.axes)
    numbers = Check.of(numbers, bad.filled(False).array, numbers, message=_OUT_OF_RANGE)
    places = axis.places(array.where(numbers < 0, numbers + size, numbers))
    return Padded(array.where(bad.array, 0, places), indices.axes).filled(0)


def _indexable(x: Padded, a: int) -> Padded:
    """Padded indices point at place 0, which an empty axis must have too."""
    return x if x.axes[a].room else x.resized(a, 0, 1)


def _gathered(op: DynamicCustomOp, inputs: Sequence[Padded]) -> list[Padded]:
    rule = axis_rule(op)
    assert rule is not None
    pairs = (
        (label, x.axes[a])
        for x, own in zip(inputs, rule.inputs, strict=True)
        for a, label in enumerate(own)
    )
    return labelled(op, inputs[0], rule, {label: axis for label, axis in pairs if axis.is_padded})


@padding_rule.register
def _take(op: Take, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    x = _indexable(inputs[0], op.axis)
    indices = safe_indices(inputs[1], x.axes[op.axis], op.wrap)
    return _gathered(op.rebuilt([x.array, indices.array]), [x, indices])


@padding_rule.register
def _index(op: Index, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    x, others, axes = inputs[0], iter(inputs[1:]), iter(range(len(inputs[0].axes)))
    pattern: list[Any] = []
    indices: dict[int, Padded] = {}
    for entry in op.pattern:
        if entry is not None and entry != GAP:
            a = next(axes)
            if isinstance(entry, tuple):
                entry = tuple(known_integers(next(others))[0] if b == INPUT else b for b in entry)
                varies = x.axes[a].is_padded or any(isinstance(b, Varying) for b in entry)
                if varies and entry != EVERYTHING:
                    x, entry = _as_python_slices(x, a, *entry), EVERYTHING
            elif entry == INPUT:
                x, indices[a] = _indexable(x, a), next(others)
            elif x.axes[a].is_padded:
                size = x.sizes[a]
                require(
                    (entry < size) & (entry >= -size),
                    f"gets the index {entry}, which is out of range",
                )
                x, entry = sliced(x, a, maximum(size + entry, 0) if entry < 0 else entry, 1), 0
        pattern.append(entry)
    rank = max((len(each.axes) for each in indices.values()), default=0)
    picks, _ = aligned(
        list(indices.values()), [range(rank - len(i.axes), rank) for i in indices.values()]
    )
    # An index that stretches over no entries at all is never read, and so is no fault.
    picks = [safe_indices(each, x.axes[a], True) for a, each in zip(indices, picks, strict=True)]
    return _gathered(op.rebuilt([each.array for each in (x, *picks)], pattern=pattern), [x, *picks])


@padding_rule.register
def _scatter(op: Scatter, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    rule, depth = axis_rule(op), inputs[1].sizes[-1]
    assert rule is not None
    (x, indices, updates), _ = aligned(inputs, rule.inputs)
    if not depth:
        raise CannotPad("its index tuples are empty")
    for given, stretched in zip(inputs, (x, indices), strict=False):  # only the updates may stretch
        for old, new in zip(given.sizes, stretched.sizes, strict=True):
            require(equal(old, new), "gets updates that do not fit its indices")
    for a in range(depth):
        x = _indexable(x, a)
    columns = [
        safe_indices(Padded(indices.array[..., a], indices.axes[:-1]), x.axes[a], op.wrap)
        for a in range(depth)
    ]
    places, data, room = [cast(each.array, INT64) for each in columns], x.array, x.axes[0].room
    if dropped := columns[0].padded_axes:  # these go to a row of their own, behind the last
        first = safe_indices(columns[0], Axis.of(room, room + 1), op.wrap).array
        places[0] = array.where(columns[0].is_padding(dropped), room, first)
        data = array.pad(data, [(0, int(a == 0)) for a in range(data.ndim)])
    written = op.rebuilt([data, array.stack(places, -1), updates.array]).outputs[0]
    return [Padded(written[:room], x.axes)]


@padding_rule.register
def _one_hot(op: OneHot, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    (depth,) = known_sizes(inputs[1])
    classes = Axis.of(depth, max(most(depth), 1))
    indices = safe_indices(inputs[0], classes, wrap=False)
    y = op.rebuilt([indices.array, literal(classes.room)]).outputs[0]
    return [Padded(y, (*indices.axes, classes))]


@padding_rule.register
def _arange(op: Arange, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    bounds, dtype = tuple(known_numbers(x)[0] for x in inputs), op.outputs[0].dtype

    def length(start: Any, stop: Any, step: Any) -> Any:
        wide = np.float64 if dtype in FLOATS else INT64
        span, step = stop.astype(wide) - start.astype(wide), np.where(step, step, 1).astype(wide)
        count = np.ceil(span / step) if dtype in FLOATS else -(-span // step)
        return np.maximum(np.nan_to_num(count), 0).astype(INT64)

    require(walk.grid.mapped("is_not_0", lambda step: step != 0, bounds[2:]), "has a step of 0")
    axis = Axis.of(walk.grid.mapped("length", length, bounds))
    start, _, step = (x.array for x in inputs)
    steps = cast(array.arange(axis.room), dtype)
    return [Padded(steps if (bounds[0], bounds[2]) == (0, 1) else steps * step + start, [axis])]
