"""A TensorList or TensorArray. It exists only while the model is imported; the graph has rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from samediff.errors import SameDiffError
from samediff.graph import DType, SDVariable, known_value
from samediff.importing.values import Count
from samediff.ops import array, math
from samediff.ops.array.sizes import dims_of
from samediff.ops.checks import checked

V = SDVariable


@dataclass(frozen=True, eq=False)
class TensorList:
    """Some rows, or zeros if there are none, and the writes since.

    The writes are kept apart, so that items may differ in shape, and a loop can stack them.

    Attributes:
        element: The items' dims, as far as they are declared. -1 is one that is not.
        grows: Whether a write past its end makes it longer.
        has_grown: Whether it may be longer than its rows.
        is_appended: Whether the last write was an append.
        carried: In a loop's body, gives the rows from an example of an item, if there is one.
        slices: In a loop's body, gives the row at an index if the loop can iterate over them.
    """

    dtype: DType
    size: Count
    element: Sequence[Count] | None = None
    rows: V | None = None
    writes: tuple[tuple[Count, V], ...] = ()
    grows: bool = False
    has_grown: bool = False
    is_appended: bool = False
    carried: Callable[[V | None], V] | None = None
    slices: Callable[[V], V | None] | None = None

    @classmethod
    def of(cls, rows: V) -> TensorList:
        """The list of an array's rows."""
        return cls(rows.dtype, dims_of(rows)[0], rows=rows)

    def written(self, index: V, item: V, may_grow: bool = False) -> TensorList:
        """With one item replaced."""
        place, size = as_count(index), self.size
        if self.grows or may_grow:
            are_known = isinstance(place, int) and isinstance(size, int)
            size = (
                max(size, place + 1) if are_known else math.maximum(size, index.astype("int64") + 1)
            )
        elif isinstance(place, int) and isinstance(size, int) and not 0 <= place < size:
            raise SameDiffError(f"it writes item {place} of a list of {size}")
        has_grown = self.has_grown or size is not self.size
        writes = *self.writes, (place, item)
        return replace(
            self, size=size, writes=writes, has_grown=has_grown, is_appended=False, slices=None
        )

    def appended(self, item: V) -> TensorList:
        """With one more item."""
        writes = *self.writes, (self.size, item)
        return replace(
            self, size=self.size + 1, writes=writes, has_grown=True, is_appended=True, slices=None
        )

    def item(self, index: V) -> V:
        """One item."""
        place = as_count(index)
        for written, item in reversed(self.writes):
            if not isinstance(place, int) or not isinstance(written, int):
                break
            if written == place:
                return item
        if self.slices and (found := self.slices(index)) is not None:
            return found
        return array.take(self.stacked(), checked(index, index < 0, "a list has no item {}"), 0)

    def items(self) -> list[V] | None:
        """All of them, if each was written at a known place."""
        found = {place: item for place, item in self.writes if isinstance(place, int)}
        is_known = all(isinstance(place, int) for place, _ in self.writes)
        if not is_known or not isinstance(self.size, int) or not found:
            return None
        return [found[i] for i in range(self.size)] if found.keys() >= {*range(self.size)} else None

    def stacked(self, example: V | None = None) -> V:
        """As an array. An `example` gives the items' shape, where nothing else does."""
        if (items := self.items()) is not None:
            return array.stack(items)
        example = self.writes[0][1] if self.writes else example
        rows = self.carried(example) if self.carried else self.rows
        if rows is None:
            rows = array.zeros([self.size, *self.dims(example)], self.dtype)
        elif self.has_grown:
            if self.carried:
                raise SameDiffError(
                    "a list grows in a loop that also reads it. Give it a fixed size"
                )
            missing = self.size - array.size(rows, 0)
            rows = array.pad(rows, [(0, missing), *[(0, 0)] * (rows.ndim - 1)])
        for place, item in self.writes:
            rows = array.dynamic_update_slice(rows, item[None], [place, *[0] * item.ndim])
        return rows

    def dims(self, example: V | None) -> Sequence[Count]:
        """Those of an item."""
        if example is not None:
            return dims_of(example)
        if self.element is None or any(isinstance(n, int) and n < 0 for n in self.element):
            raise SameDiffError(
                "a list is read before any write, and does not declare its items' shape"
            )
        return self.element


def as_count(x: V) -> Count:
    """A number if it is known."""
    return x if (value := known_value(x)) is None else int(value.item())
