"""Writes the straight-line code for single elements. Each is computed once, where it is needed."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from samediff.compiler.kernels.formulas.values import AxisIndex, KernelValue, Kind, Read
from samediff.compiler.kernels.kernel import Refusal

# An index is a number if it is the same for every thread, and else C++ that needs no brackets.
Place: TypeAlias = int | str
Places: TypeAlias = tuple[Place, ...]

_MOST_STATEMENTS, _DEEPEST = 8000, 150
_TOTALS_AT_ONCE = 4  # a sum waits for its last step, so several run side by side


class Elements:
    """The statements so far, and the name of each element that they hold.

    Attributes:
        setup: Runs once. It takes whatever is the same in every trip.
        lines: The block that is being written.
        stored: For each value that is in memory, the C++ that loads an element.
    """

    def __init__(self) -> None:
        self.setup: list[str] = []
        self.lines: list[str] = []
        self.stored: dict[KernelValue, Callable[[Places], str]] = {}
        self._fixed: dict[tuple[KernelValue, Places], str] = {}
        self._varying: dict[tuple[KernelValue, Places], str] = {}
        self._numbers, self._depth = itertools.count(), 0

    @property
    def fixed_loads(self) -> int:
        """How many elements of the inputs a thread holds from the start."""
        return sum(value.kind is Kind.FIXED for value, _ in self._fixed)

    def end_block(self) -> tuple[list[str], set[KernelValue]]:
        """The block's lines, and the values that it has read. Its names are forgotten."""
        block = self.lines, {value for value, _ in self._varying}
        self.lines, self._varying = [], {}
        return block

    def at(self, value: KernelValue, places: Places) -> str:
        """The name of an element."""
        known = self._varying if value.varies else self._fixed
        if (value, places) not in known:
            self._depth += 1
            if self._depth > _DEEPEST:
                raise Refusal(f"the body chains more than {_DEEPEST} steps")
            known[value, places] = self._compute(value, places)
            self._depth -= 1
        return known[value, places]

    def fold(self, value: KernelValue, places: Places, steps: Sequence[Place]) -> str:
        """A fold's total over those places in its flattened `folded` dims, not yet rounded."""
        totals = [self._named(value, value.start)] * min(_TOTALS_AT_ONCE, len(steps))
        for i, step in zip(itertools.cycle(range(len(totals))), steps):
            operands = self._operands(value, places + unflattened(step, value.folded))
            totals[i] = self._named(value, value.formula.format(totals[i], *operands))
        return self.merged(value, totals)

    def merged(self, value: KernelValue, totals: Sequence[str]) -> str:
        """Several totals of a fold as one."""
        if len(totals) == 1:
            return totals[0]
        halves = totals[: len(totals) // 2], totals[len(totals) // 2 :]
        return self._named(value, value.merge.format(*(self.merged(value, h) for h in halves)))

    def _compute(self, value: KernelValue, places: Places) -> str:
        if value in self.stored:
            code = self.stored[value](places)
        elif value.kind is Kind.FOLD:
            code = self.fold(value, places, range(math.prod(value.folded)))
        elif value.kind is Kind.JOIN:
            return self._chosen_part(value, places)
        elif value.kind is Kind.IOTA:
            code = str(places[value.axis])
        elif value.is_view:
            return self._operands(value, places)[0]
        else:
            code = value.formula.format(*self._operands(value, places))
        return self._named(value, value.rounded(code))

    def _operands(self, value: KernelValue, places: Places) -> list[str]:
        return [self.at(each.value, _followed(each, places)) for each in value.reads]

    def _chosen_part(self, value: KernelValue, places: Places) -> str:
        """Its places are numbers, since several lanes keep a join in memory."""
        parts = [(each.value, _followed(each, places)) for each in value.reads]
        part, inner = [(x, inner) for x, inner in parts if int(inner[value.axis]) >= 0][-1]
        return self.at(part, inner)

    def _named(self, value: KernelValue, code: str) -> str:
        if (number := next(self._numbers)) > _MOST_STATEMENTS:
            raise Refusal(f"a trip would take a thread more than {_MOST_STATEMENTS:,} statements")
        lines = self.lines if value.varies else self.setup
        lines.append(f"const {value.wide_type} v{number} = {code};")
        return f"v{number}"


def weighted(terms: Sequence[tuple[Place, int]], offset: int = 0) -> Place:
    """The sum of places times their strides."""
    offset += sum(place * stride for place, stride in terms if isinstance(place, int))
    parts = [p if stride == 1 else f"{p} * {stride}" for p, stride in terms if isinstance(p, str)]
    if not parts:
        return offset
    text = " + ".join(parts + [str(offset)] * bool(offset))
    return text if any(text == place for place, _ in terms) else f"({text})"


def flattened(places: Sequence[Place], shape: Sequence[int]) -> Place:
    """An element's place in row-major order."""
    return weighted([(place, math.prod(shape[a + 1 :])) for a, place in enumerate(places)])


def unflattened(place: Place, shape: Sequence[int]) -> Places:
    """Undoes `flattened`."""
    return tuple(
        _digit(place, math.prod(shape[a + 1 :]), size, wraps=math.prod(shape[:a]) > 1)
        for a, size in enumerate(shape)
    )


def _digit(place: Place, divisor: int, size: int, wraps: bool) -> Place:
    if size == 1:
        return 0
    if isinstance(place, int):
        return place // divisor % size
    place = f"({place} / {divisor})" if divisor > 1 else place
    return f"({place} % {size})" if wraps else place


def _followed(read: Read, places: Places) -> Places:
    def place_of(index: AxisIndex, size: int) -> Place:
        place = weighted([(places[axis], stride) for axis, stride in index.strides], index.offset)
        is_split = index.divisor > 1 or index.wraps
        return _digit(place, index.divisor, size, index.wraps) if is_split else place

    return tuple(map(place_of, read.indices, read.value.shape))
