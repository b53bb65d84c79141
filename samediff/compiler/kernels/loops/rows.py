"""Finds the axes along which a loop's rows never meet.

```text
h[B,64] ← tanh(h @ w + x)     the product sums over the 64, so the rows are along B
h[B,64] ← tanh(a * h + x)     every element is a row
h[B,64] ← h - mean(h, 0)      the mean is over B, so the rows are along the 64
```
"""

import math

from samediff.compiler.kernels.formulas.values import Dims, KernelValue, Kind, along
from samediff.compiler.kernels.loops.trip import Trip

_Axis = tuple[KernelValue, int]


class RowAxes:
    """The row axes are those of the largest carry along which no formula reads another place.

    Attributes:
        sizes: The size of each.
    """

    def __init__(self, body: Trip) -> None:
        self._same: dict[_Axis, _Axis] = {}
        mixed = [axis for value in body.values for axis in self._tie_reads(value)]
        for carry, following in zip(body.carries, body.following, strict=True):
            for a in range(len(carry.shape)):
                self._tie((carry, a), (following, a))
        for value in body.values:  # as in a matrix of every row against every other
            axes = [self._root((value, a)) for a in range(len(value.shape))]
            mixed += (axis for axis in axes if axes.count(axis) > 1)

        largest = max(body.carries or body.stacked, key=lambda x: math.prod(x.shape))
        excluded = set(map(self._root, mixed))
        found = {self._root((largest, a)): n for a, n in enumerate(largest.shape) if n > 1}
        self._numbers = {axis: i for i, axis in enumerate(a for a in found if a not in excluded)}
        self.sizes = [found[axis] for axis in self._numbers]

    def numbers(self, value: KernelValue) -> list[int | None]:
        """For each of its axes, which row axis that is."""
        return [self._numbers.get(self._root((value, a))) for a in range(len(value.shape))]

    def shape(self, value: KernelValue) -> Dims:
        """Its shape, with the row axes at their present `sizes`."""
        pairs = zip(value.shape, self.numbers(value), strict=True)
        return tuple(size if i is None else self.sizes[i] for size, i in pairs)

    def shape_in_row(self, value: KernelValue) -> Dims:
        """Its shape without the row axes."""
        return tuple(n for n, i in zip(value.shape, self.numbers(value), strict=True) if i is None)

    def size_in_row(self, value: KernelValue) -> int:
        """How many of its elements one row has."""
        return math.prod(self.shape_in_row(value))

    def _tie_reads(self, value: KernelValue) -> list[_Axis]:
        """Ties the axes that are read place for place, and gives the others."""
        space = value.shape + value.folded
        mixed = [(value, a) for a in range(len(value.shape), len(space))]
        if value.kind in (Kind.IOTA, Kind.JOIN):
            mixed.append((value, value.axis))
        for source, indices in value.reads:
            for a, (size, index) in enumerate(zip(source.shape, indices, strict=True)):
                own = [axis for axis, _ in index.strides]
                if own and index == along(own[0]) and size == space[own[0]]:
                    self._tie((source, a), (value, own[0]))
                else:
                    mixed += [(source, a), *((value, axis) for axis in own)]
        return mixed

    def _tie(self, a: _Axis, b: _Axis) -> None:
        if a[0].shape[a[1]] > 1 and (first := self._root(a)) != (second := self._root(b)):
            self._same[second] = first

    def _root(self, axis: _Axis) -> _Axis:
        root = axis
        while root in self._same:
            root = self._same[root]
        if root != axis:
            self._same[axis] = root
        return root
