"""Reshapes. Most of them only regroup spans, and move no data."""

from collections import Counter
from collections.abc import Sequence

from samediff.compiler.padding.numbers import as_size, known_integers
from samediff.compiler.padding.sizes import (
    CannotPad,
    Size,
    Varying,
    equal,
    maximum,
    most,
    product,
    require,
)
from samediff.compiler.padding.values import SINGLE, Axis, Padded, Span, rooms
from samediff.compiler.padding.walk import Walk, padding_rule
from samediff.ops.array.ranks import DropAxes
from samediff.ops.array.shapes import Reshape

_UNFILLED = "gets elements that do not fill its shape"


@padding_rule.register
def _reshape(op: Reshape, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    x = inputs[0]
    return [reshaped(x, _resolved(x, known_integers(inputs[1])))]


@padding_rule.register
def _drop_axes(op: DropAxes, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    x, (rank,) = inputs[0], known_integers(inputs[1])
    if isinstance(rank, Varying):
        raise CannotPad("the rank of its result varies. Compile the size 1 by itself")
    return [reshaped(x, x.sizes[len(x.sizes) - rank :])]


def _resolved(x: Padded, sizes: Sequence[Size]) -> list[Size]:
    """The sizes without a -1. Common factors cancel first, which keeps the tables small."""
    require(sizes.count(-1) <= 1, "gets a shape with more than one -1")
    given = [as_size(size) for size in sizes if size != -1]
    have, need = Counter(span.size for axis in x.axes for span in axis), Counter(given)
    common = Counter({size: n for size, n in (have & need).items() if isinstance(size, Varying)})
    elements, part = product((have - common).elements()), product((need - common).elements())
    if -1 not in sizes:
        is_empty = False
        for size in common if elements != part else ():
            is_empty |= equal(size, 0)
        require(equal(elements, part) | is_empty, _UNFILLED)
        return given
    for size in given:
        require(size > 0, _UNFILLED)
    require(equal(elements % maximum(part, 1), 0), _UNFILLED)
    given.insert(sizes.index(-1), elements // maximum(part, 1))
    return given


def reshaped(x: Padded, sizes: Sequence[Size]) -> Padded:
    """`x` with these true dims, which hold as many elements."""
    spans, outer = list(Axis.merged(span for axis in x.axes for span in axis)), list(sizes)
    inner: list[Axis] = []
    while outer and (axis := _taken_from_end(spans, outer[-1])) is not None:
        inner.insert(0, axis)
        outer.pop()
    if not outer and Axis.merged(spans).room == 1:
        return _regrouped(x, inner)
    # The rest does not lie as the new shape needs it. What lies before that need not move.
    kept = []
    while spans and outer and spans[0].size == outer[0]:
        kept.append(Axis([spans.pop(0)]))
        outer.pop(0)
    wanted = list(map(Axis.of, outer))
    merged = Axis.merged(span for axis in wanted for span in axis)
    x = _regrouped(x, [*kept, Axis.merged(spans), *inner])
    return _regrouped(x.arranged(len(kept), merged), [*kept, *wanted, *inner])


def _taken_from_end(spans: list[Span], size: Size) -> Axis | None:
    """Removes an axis of that size: some whole spans, and a fixed factor of the one before."""
    if size == 1:
        return SINGLE
    for start in reversed(range(len(spans) + 1)):
        whole = Axis.merged(spans[start:])
        if whole.size == size:
            del spans[start:]
            return whole
        factor = most(size) // max(most(whole.size), 1)
        if (
            start
            and factor > 1
            and not spans[start - 1].room % factor
            and whole.size * factor == size
        ):
            before = spans[start - 1]
            if equal(before.size % factor, 0) is True:
                spans[start - 1 :] = [Span(before.size // factor, before.room // factor)]
                return Axis.merged([Span(factor, factor), *whole])
    return None


def _regrouped(x: Padded, axes: Sequence[Axis]) -> Padded:
    padded = [a for a, axis in enumerate(axes) if axis.is_padded]
    is_same = [axes[a] for a in padded] == [x.axes[a] for a in x.padded_axes]
    zeros = [new for old, new in zip(x.padded_axes, padded, strict=False) if old in x.zeros]
    return Padded(Reshape.of(x.array, rooms(axes)), axes, zeros if is_same else ())
