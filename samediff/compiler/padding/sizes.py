"""Numbers that follow from sizes which only a run knows.

Each is held as a table of its value at every size. So two numbers are equal for all sizes just if
their tables are, however they were computed, and the largest value is there to be read.
"""

from __future__ import annotations

import functools
import hashlib
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import SDVariable, literal
from samediff.graph.registry import call
from samediff.graph.types import BOOL, INT64, HostArray
from samediff.ops.array.indexing import Take

LARGEST_TABLE = 1 << 23

# Ops that NumPy computes on integers and booleans as XLA does.
EXACT_IN_NUMPY = frozenset(
    (
        *("add", "subtract", "multiply", "floor_divide", "mod", "minimum", "maximum", "where"),
        *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
        *("logical_and", "logical_or", "logical_not"),
    )
)


class CannotPad(SameDiffError):
    """Padding cannot be kept out of a result. The same program works for exact sizes."""


class Pick(Take, _registered=False):
    """`Take` with no check: an index out of range gives the nearest slice."""

    op_name = "pick"

    def faults(self, x: Any, indices: Any) -> tuple[()]:
        return ()

    def calculate_output_shape(self, input_shapes: Any) -> list[Any]:
        x, indices = input_shapes
        return [(*x[: self.axis], *indices, *x[self.axis + 1 :])]

    def fold(self, x: HostArray, indices: HostArray) -> HostArray | None:
        return None if indices.dtype == object else x.take(indices, self.axis, mode="clip")


def _operator(name: str, reflected: bool = False) -> Callable[[Varying, Number], Number]:
    return lambda a, b: apply(name, b, a) if reflected else apply(name, a, b)


class Varying:
    """A number that is not the same at all sizes. Equal ones are one object, so `==` tells.

    Attributes:
        axes: The grid's axes that it depends on, in rising order.
        table: Its values, with one dim for each of those.
    """

    def __init__(
        self, grid: Grid, axes: tuple[int, ...], table: HostArray, build: Callable[[], SDVariable]
    ) -> None:
        self.grid, self.axes, self.table, self._build = grid, axes, table, build

    @functools.cached_property
    def variable(self) -> SDVariable:
        """Its value in a run."""
        return self._build()

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("mod")
    __rfloordiv__ = _operator("floor_divide", reflected=True)
    __rmod__ = _operator("mod", reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__ = __rand__ = _operator("logical_and")
    __or__ = __ror__ = _operator("logical_or")

    def __neg__(self) -> Number:
        return 0 - self

    def __bool__(self) -> bool:
        raise TypeError("A number that varies is neither true nor false.")


Number: TypeAlias = Any  # a `Varying`, or a scalar that holds at all sizes
Size: TypeAlias = Any  # the same, for an int64


class Grid:
    """The sizes that are open, each with its range, and what the program asks of them.

    Attributes:
        told: The axes whose values the host knows before a run.
        conditions: What must hold of those, each with the reason.
        unchecked: The conditions that only a run can check, and that no node checks yet.
        asker: The node whose conditions are being noted.
    """

    def __init__(self) -> None:
        self.told: set[int] = set()
        self.conditions: dict[Varying, str] = {}
        self.unchecked: dict[Varying, str] = {}
        self.asker: object = None
        self.axes: list[Varying] = []
        self._reached: Number = True
        self._by_table: dict[Hashable, Varying] = {}
        self._results: dict[Hashable, Number] = {}

    def add(self, values: range, variable: SDVariable, is_told: bool = False) -> Size:
        """A new size, which is `variable` in a run. The host knows one that `is_told`."""
        if len(values) == 1:
            return values[0]
        _check_table(len(values))
        axis, table = len(self.axes), np.arange(values.start, values.stop, dtype=INT64)
        if is_told:
            self.told.add(axis)
        self.axes.append(self._number((axis,), table, lambda: variable))
        return self.axes[-1]

    def at(self, number: Number, point: Mapping[int, int]) -> Any:
        """A number's value, given those of its axes."""
        if not isinstance(number, Varying):
            return number
        return number.table.item(*(point[a] - self.axes[a].table.item(0) for a in number.axes))

    def counted_in(self, numbers: Iterable[Number]) -> list[int]:
        """The axes of these numbers that only the device knows."""
        axes = {a for number in numbers if isinstance(number, Varying) for a in number.axes}
        return sorted(axes - self.told)

    @contextmanager
    def only_where(self, reached: Number) -> Iterator[None]:
        """What is required in the block need hold only at the sizes that reach it."""
        outer, self._reached = self._reached, self._reached & reached
        try:
            yield
        finally:
            self._reached = outer

    def note(self, condition: Varying, reason: str) -> None:
        """See `require`."""
        condition = condition | negation(self._reached)
        if isinstance(condition, Varying):
            noted = self.unchecked if self.counted_in([condition]) else self.conditions
            noted.setdefault(condition, f"the {self.asker} {reason}")

    def mapped(
        self,
        key: Hashable,
        compute: Callable[..., Any],
        operands: tuple[Number, ...],
        build: Callable[[], SDVariable] | None = None,
    ) -> Number:
        """`compute` at every size. A run uses `build`, or with none looks the result up."""
        key = key, operands, *map(type, operands)
        if key not in self._results:
            axes = sorted({a for x in operands if isinstance(x, Varying) for a in x.axes})
            dims = [len(self.axes[a].table) for a in axes]
            _check_table(math.prod(dims))

            def spread(x: Number) -> HostArray:
                if not isinstance(x, Varying):
                    return np.asarray(x)
                return x.table.reshape(
                    [n if a in x.axes else 1 for a, n in zip(axes, dims, strict=True)]
                )

            with np.errstate(all="ignore"):
                table = np.broadcast_to(compute(*map(spread, operands)), dims)
            self._results[key] = self._number(tuple(axes), table, build)
        return self._results[key]

    def _number(
        self, axes: tuple[int, ...], table: HostArray, build: Callable[[], SDVariable] | None
    ) -> Number:
        for dim in reversed(range(len(axes))):
            if (table == table.take([0], dim)).all():
                # The arithmetic would read a size that may be out of reach where this is used.
                axes, table, build = axes[:dim] + axes[dim + 1 :], table.take(0, dim), None
        if not axes:
            return scalar(table)
        table = np.ascontiguousarray(table)
        key = axes, table.dtype, hashlib.blake2b(table.data).digest()
        lookup = functools.partial(self._looked_up, axes, table)
        return self._by_table.setdefault(key, Varying(self, axes, table, build or lookup))

    def _looked_up(self, axes: tuple[int, ...], table: HostArray) -> SDVariable:
        place = literal(0, INT64)
        for axis in (self.axes[a] for a in axes):
            place = place * len(axis.table) + (axis.variable - axis.table.item(0))
        return Pick.of(literal(table.ravel()), place)


def _check_table(entries: int) -> None:
    if entries > LARGEST_TABLE:
        raise CannotPad(
            f"one number would have to be followed through {entries:,} combinations of sizes, and "
            f"the limit is {LARGEST_TABLE:,}"
        )


def scalar(value: Any) -> Number:
    """A number that is the same at all sizes. It is Python's own where that keeps the dtype."""
    value = np.asarray(value)
    return value.item() if value.dtype in (INT64, BOOL) else value[()]


def apply(name: str, *operands: Number) -> Number:
    """One of `EXACT_IN_NUMPY`."""
    compute = getattr(np, name)
    for x in operands:
        if isinstance(x, Varying):
            return x.grid.mapped(
                name, compute, operands, lambda: call(name, *map(variable_of, operands))
            )
    with np.errstate(all="ignore"):
        return scalar(compute(*operands))


minimum, maximum, equal, select, negation = (
    functools.partial(apply, name)
    for name in ("minimum", "maximum", "equal", "where", "logical_not")
)


def product(sizes: Iterable[Size]) -> Size:
    """All of them multiplied."""
    return functools.reduce(operator.mul, sizes, 1)


def most(number: Number) -> Any:
    """Its largest value; for a condition, whether it ever holds."""
    return number.table.max().item() if isinstance(number, Varying) else number


def variable_of(number: Number) -> SDVariable:
    """Its value in a run."""
    return number.variable if isinstance(number, Varying) else literal(number)


def require(condition: Number, reason: str) -> None:
    """Makes it an error to run at sizes at which `condition` fails. The reason follows a node."""
    if isinstance(condition, Varying):
        condition.grid.note(condition, reason)
    elif not condition:
        raise Impossible(reason)


class Impossible(SameDiffError):
    """A condition fails at all sizes."""
