"""Arrays with room to spare. Their padding may hold anything, NaN too."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samediff.compiler.padding.sizes import (
    Pick,
    Size,
    Varying,
    equal,
    maximum,
    most,
    product,
    require,
    variable_of,
)
from samediff.graph import SDVariable, literal
from samediff.graph.types import concrete, replace_dim
from samediff.ops import array
from samediff.ops import math as maths


class Span(NamedTuple):
    """`room` places, of which the first `size` are real."""

    size: Size
    room: int


class Axis(tuple[Span, ...]):
    """Nested spans, outermost first. Merging [batch, time] moves no data, and gives two."""

    @classmethod
    def of(cls, size: Size, room: int | None = None) -> Axis:
        """One span, by default with the room that its largest size needs."""
        return cls([Span(size, most(size) if room is None else room)])

    @classmethod
    def merged(cls, spans: Iterable[Span]) -> Axis:
        """The same places in the fewest spans."""
        kept = [Span(1, 1)]
        for span in spans:
            if span.size == span.room or kept[-1] == (1, 1):
                kept[-1] = Span(kept[-1].size * span.size, kept[-1].room * span.room)
            else:
                kept.append(span)
        return cls(kept)

    @property
    def size(self) -> Size:
        """How many of its places are real."""
        return self[0].size if len(self) == 1 else product(span.size for span in self)

    @property
    def room(self) -> int:
        """Its dim in the array."""
        return math.prod(span.room for span in self)

    @property
    def is_padded(self) -> bool:
        """Whether some place may not be real."""
        return any(span.size != span.room for span in self)

    def is_padding(self) -> SDVariable:
        """A vector that is true at the places that are not real."""
        masks = [array.arange(span.room) >= variable_of(span.size) for span in self]
        return functools.reduce(lambda outer, inner: (outer[:, None] | inner).reshape(-1), masks)

    def places(self, numbers: SDVariable) -> SDVariable:
        """Where the real entries with these numbers lie."""
        found, stride = literal(0), 1
        for size, room in reversed(self[1:]):
            divisor = variable_of(maximum(size, 1))
            found, numbers, stride = (
                found + numbers % divisor * stride,
                numbers // divisor,
                stride * room,
            )
        return numbers if len(self) == 1 else found + numbers * stride


Axes: TypeAlias = Sequence[Axis]
SINGLE = Axis.of(1)


class Padded:
    """What stands for a value of the program.

    Attributes:
        zeros: The axes whose padding is known to be 0, wherever the other axes are real.
    """

    def __init__(
        self, data: SDVariable, axes: Axes | None = None, zeros: Iterable[int] = ()
    ) -> None:
        self.array, self.zeros = data, frozenset(zeros)
        self.axes = fixed_axes(concrete(data.shape)) if axes is None else tuple(axes)
        assert tuple(axis.room for axis in self.axes) == data.shape, (data, self.axes)

    @property
    def sizes(self) -> list[Size]:
        """Its true dims."""
        return [axis.size for axis in self.axes]

    @property
    def padded_axes(self) -> list[int]:
        """The numbers of the axes that have padding."""
        return [a for a, axis in enumerate(self.axes) if axis.is_padded]

    @property
    def is_plain(self) -> bool:
        """Whether the array is the value, at all sizes."""
        return not self.padded_axes

    def with_axis(self, a: int, data: SDVariable, axis: Axis) -> Padded:
        """Other data, in which one axis differs."""
        return Padded(data, (*self.axes[:a], axis, *self.axes[a + 1 :]))

    def is_padding(self, axes: Iterable[int]) -> SDVariable:
        """True in the padding of these axes, in a shape that broadcasts against the array."""
        masks = (along(self.axes[a].is_padding(), a, len(self.axes)) for a in axes)
        return functools.reduce(maths.logical_or, masks)

    def filled(self, value: Any, axes: Iterable[int] | None = None) -> Padded:
        """With `value` in the padding of these axes, or of all."""
        chosen = [a for a in self.padded_axes if axes is None or a in axes]
        if not chosen or (value == 0 and len(chosen) == 1 and chosen[0] in self.zeros):
            return self
        data = array.where(self.is_padding(chosen), literal(value, self.array.dtype), self.array)
        return Padded(data, self.axes, chosen if value == 0 else ())

    def with_copies(self, axes: Iterable[int] | None = None) -> Padded:
        """With real entries in the padding, for an op that might not survive others."""
        x = self.filled(1, axes)  # in case there is no real entry
        for a in (a for a in x.padded_axes if axes is None or a in axes):
            first = x.array[at(a, slice(1))]
            x = Padded(array.where(x.is_padding([a]), first, x.array), x.axes)
        return x

    def picked(self, a: int, numbers: SDVariable, axis: Axis) -> Padded:
        """The real entries of axis `a` that have these numbers. Other numbers give anything."""
        places = self.axes[a].places(maths.maximum(numbers, 0))
        return self.with_axis(a, Pick.of(self.array, places, axis=a), axis)

    def compact(self, axes: Iterable[int] | None = None) -> Padded:
        """With the real entries first along these axes, or along all."""
        x = self
        for a in range(len(x.axes)) if axes is None else axes:
            if len(x.axes[a]) > 1:
                x = x.picked(a, array.arange(x.axes[a].room), Axis.of(x.sizes[a], x.axes[a].room))
        return x

    def resized(self, a: int, size: Size, room: int | None = None) -> Padded:
        """The first `size` entries of an axis, in that much room."""
        x, axis = self.compact([a]), Axis.of(size, room)
        data, spare = x.array, axis.room - x.axes[a].room
        if spare > 0:
            data = array.pad(data, [(0, spare * (each == a)) for each in range(data.ndim)])
        elif spare < 0:
            data = data[at(a, slice(axis.room))]
        zeros = x.zeros if size == x.sizes[a] else x.zeros - {a}
        return Padded(data, x.with_axis(a, data, axis).axes, zeros)

    def arranged(self, a: int, axis: Axis) -> Padded:
        """The same entries, laid out along one axis as `axis` says. It must have their number."""
        if self.axes[a] == axis:
            return self
        require(equal(self.sizes[a], axis.size), "needs two dims to be equal")
        if len(axis) == 1:
            return self.resized(a, axis.size, axis.room)
        numbers = array.arange(axis[0].room)
        for size, room in axis[1:]:
            numbers = (numbers[:, None] * variable_of(size) + array.arange(room)).reshape(-1)
        return self.picked(a, numbers, axis)

    def like(self, axes: Axes) -> Padded:
        """As `arranged`, for every axis."""
        return functools.reduce(lambda x, each: x.arranged(*each), enumerate(axes), self)

    def shifted(self, a: int, before: Size, axis: Axis, fill: Any) -> Padded:
        """`before` places of `fill`, then the real entries, then `fill` to the end of the room."""
        if isinstance(before, Varying) or len(self.axes[a]) > 1:
            numbers = array.arange(axis.room) - variable_of(before)
            is_outside = (numbers < 0) | (numbers >= variable_of(self.sizes[a]))
            inside = self.picked(a, numbers, axis).array
            data = array.where(
                along(is_outside, a, inside.ndim), literal(fill, inside.dtype), inside
            )
        else:
            data, after = (
                self.filled(fill, [a]).array,
                max(axis.room - before - self.axes[a].room, 0),
            )
            widths = [(before, after) if each == a else (0, 0) for each in range(data.ndim)]
            data = array.pad(data, widths, constant_values=fill)[at(a, slice(axis.room))]
        return self.with_axis(a, data, axis)


def fixed_axes(shape: Iterable[int]) -> tuple[Axis, ...]:
    """Axes with no padding."""
    return tuple(map(Axis.of, shape))


def at(axis: int, entry: Any) -> tuple[Any, ...]:
    """An index for one axis."""
    return (*[slice(None)] * axis, entry)


def along(vector: SDVariable, axis: int, rank: int) -> SDVariable:
    """`vector` on one axis of that many."""
    return array.reshape(vector, replace_dim((1,) * rank, axis, *vector.shape))


def rooms(axes: Axes) -> SDVariable:
    """The shape of an array with these axes, as an op takes it."""
    return literal([axis.room for axis in axes], np.dtype("int64"))
