"""Fills in cuda/loop.cu: shares a row out among threads, and puts their work in stages."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from samediff.compiler.kernels.cuda.launch import Launch, filled
from samediff.compiler.kernels.formulas.values import Dims, KernelValue, Kind
from samediff.compiler.kernels.kernel import Refusal
from samediff.compiler.kernels.loops.elements import (
    Elements,
    Place,
    Places,
    flattened,
    unflattened,
    weighted,
)
from samediff.compiler.kernels.loops.rows import RowAxes
from samediff.compiler.kernels.loops.trip import Trip

# One thread takes a row whose arrays, and whose products and sums together, are no larger.
_LARGEST_FOR_ONE, _MOST_FOLDED_BY_ONE = 16, 512
_LARGEST, _MOST_FOLDED = 2048, 2**15
_MOST_FOLDED_IN_ALL_ROWS = 2**26  # beyond it, a launch costs less than the matrix units save
_WARP, _MOST_LANES, _ROWS_IN_A_BLOCK = 32, 256, 64
_FOLDED_BY_A_LANE = 64
_REGISTERS_FOR_WEIGHTS, _REGISTERS_FOR_SLICES = 160, 32
_SHARED_BYTES = 48 << 10
_SHORT_TRIP, _SHORT_TRIPS_AT_ONCE = 32, 8  # in statements


def write_loop(body: Trip, rows: RowAxes, trips: int, reverse: bool) -> Launch:
    """The kernel. It takes the first carries, the sequences and the fixed values."""
    writer = _Writer(body, rows)
    fetch, receive = writer.fetch_slices()
    trip, finish = writer.trip(), writer.finish()
    if writer.shared_bytes > _SHARED_BYTES or writer.code.fixed_loads > _REGISTERS_FOR_WEIGHTS:
        raise Refusal("a row's state and weights do not fit on the chip")
    count = math.prod(rows.sizes)
    source = filled(
        "loop.cu",
        trips=trips,
        lanes=writer.lanes,
        threads=writer.lanes * writer.seats,
        ahead=writer.ahead,
        rows=count,
        reverse=reverse,
        unroll=_SHORT_TRIPS_AT_ONCE if len(trip) <= _SHORT_TRIP else 1,
        parameters=",\n    ".join(writer.parameters),
        setup=writer.code.setup,
        fetch=fetch,
        receive=receive,
        trip=trip,
        finish=finish,
    )
    return Launch("loop", source, -(-count // writer.seats), writer.lanes * writer.seats)


def _lanes_for(body: Trip, rows: RowAxes) -> int:
    largest = max(map(rows.size_in_row, [*(x for x in body.values if x.varies), *body.stacked]))
    folded = sum(rows.size_in_row(x) * math.prod(x.folded) for x in body.values if x.folded)
    if largest > _LARGEST or folded > _MOST_FOLDED:
        raise Refusal("a row is too large" if rows.sizes else "the body mixes its rows")
    if folded * math.prod(rows.sizes) > _MOST_FOLDED_IN_ALL_ROWS:
        raise Refusal("its products are large enough for the matrix units")
    has_few_weights = sum(map(rows.size_in_row, body.fixed)) <= _REGISTERS_FOR_WEIGHTS
    if largest <= _LARGEST_FOR_ONE and folded <= _MOST_FOLDED_BY_ONE and has_few_weights:
        return 1
    return min(_MOST_LANES, math.ceil(max(largest, folded / _FOLDED_BY_A_LANE) / _WARP) * _WARP)


class _Writer:
    """With one lane, every index is a number and every element a register.

    With more, lanes hand each other elements through shared memory, and a barrier comes before the
    stage that reads them. That is for carries, joins, folds and the operands of products.
    """

    def __init__(self, body: Trip, rows: RowAxes) -> None:
        self.body, self.rows, self.code = body, rows, Elements()
        self.lanes = _lanes_for(body, rows)
        self.seats = _ROWS_IN_A_BLOCK if self.lanes == 1 else 1
        words = sum(self._turns(x) * math.ceil(x.dtype.itemsize / 4) for x in body.slices)
        self.ahead = max(1, _REGISTERS_FOR_SLICES // (1 if self.lanes == 1 else 2) // max(words, 1))
        self.shared_bytes = 0
        self._trip: list[str] = []
        self._unmet: set[KernelValue] = set()  # written since the last barrier

        inputs = {"first": body.carries, "sequence": body.slices, "fixed": body.fixed}
        outputs = {"last": body.carries, "stack": body.stacked}
        self.parameters = [
            f"{'const ' * (group is inputs)}{x.stored_type}* __restrict__ {name}{i}"
            for group in (inputs, outputs)
            for name, values in group.items()
            for i, x in enumerate(values)
        ]
        for i, place in enumerate(unflattened("row", rows.sizes)):
            self.code.setup.append(f"const int64 row{i} = {place};")
        for i, x in enumerate(body.fixed):
            self._add_fixed(f"fixed{i}", x)
        for i, x in enumerate(body.carries):
            self._add_carry(i, x)

    def fetch_slices(self) -> tuple[list[str], list[str]]:
        """The lines that load a trip's slices into registers, and those that then share them."""
        fetch, receive = [], []
        for i, x in enumerate(self.body.slices):
            size = self.rows.size_in_row(x)
            self.code.setup.append(f"{x.stored_type} coming{i}[AHEAD][{self._turns(x)}];")
            self._share(
                x.stored_type, f"slice{i}", (self.ahead, size, self.seats), x.dtype.itemsize
            )
            for turn, (guard, element) in enumerate(self._shares(size)):
                address = self._address(x, self._places(x, element), "place")
                fetch.append(f"coming{i}[slot][{turn}] = sequence{i}[{address}];")
                receive.append(f"{guard}slice{i}[slot][{element}][seat] = coming{i}[slot][{turn}];")
            self._keep_in(x, f"widen(slice{i}[slot][{{}}][seat])")
        return fetch, receive

    def trip(self) -> list[str]:
        """The lines of one trip."""
        for x in self.body.values:
            if self.lanes == 1:
                # In order, so that nothing recurses and no carry is read after it is written.
                for element in range(self.rows.size_in_row(x) * x.varies):
                    self.code.at(x, self._places(x, element))
            elif x.kind is Kind.JOIN:
                self._store(x, [(part, -indices[x.axis].offset) for part, indices in x.reads])
            elif x.kind is Kind.FOLD:
                for operand, _ in x.reads if x.reads[1:] else ():
                    self._store_operand(operand)
                self._store_fold(x)
        results = [*self.body.following, *self.body.stacked]
        self._stages(results, self._write_results)
        return self._trip + self.code.end_block()[0]

    def finish(self) -> list[str]:
        """The lines that write out the last carries."""
        lines = []
        for i, x in enumerate(self.body.carries):
            for guard, element in self._shares(self.rows.size_in_row(x)):
                last = self.code.stored[x](places := self._places(x, element))
                lines.append(guard + self._output(x, f"last{i}[{self._address(x, places)}]", last))
        return lines

    # Memory

    def _add_fixed(self, name: str, x: KernelValue) -> None:
        self.code.stored[x] = lambda places: f"widen({name}[{self._address(x, places)}])"

    def _add_carry(self, i: int, x: KernelValue) -> None:
        size = self.rows.size_in_row(x)
        if self.lanes == 1:
            self.code.setup.append(f"{x.wide_type} carry{i}[{size}];")
        else:
            self._share(x.wide_type, f"carry{i}", (2, size), max(x.dtype.itemsize, 4))
        for guard, element in self._shares(size):
            first = f"widen(first{i}[{self._address(x, self._places(x, element))}])"
            self.code.setup.append(f"{guard}{self._carry(i, '0')}[{element}] = {first};")
        self._keep_in(x, f"{self._carry(i, 'now')}[{{}}]")

    def _carry(self, i: int, copy: str) -> str:
        return f"carry{i}" if self.lanes == 1 else f"carry{i}[{copy}]"

    def _share(self, c_type: str, name: str, dims: Dims, element_bytes: int) -> None:
        self.shared_bytes += math.prod(dims) * element_bytes + 16
        sizes = "".join(f"[{size}]" for size in dims)
        self.code.setup.append(f"__shared__ __align__(16) {c_type} {name}{sizes};")

    def _new_buffer(self, x: KernelValue, size: int) -> str:
        name = f"shared{len(self.code.stored)}"
        self._share(x.wide_type, name, (size,), max(x.dtype.itemsize, 4))
        return name

    def _keep_in(self, x: KernelValue, element: str) -> None:
        self.code.stored[x] = lambda places: element.format(self._in_row(x, places))

    # Stages

    def _stages(
        self, values: Sequence[KernelValue], write: Callable[[Dims, Place], Iterable[str]]
    ) -> None:
        """Values of one shape share a stage, as they mostly share their work."""
        for shape in dict.fromkeys(map(self.rows.shape_in_row, values)):
            self._stage(math.prod(shape), functools.partial(write, shape))

    def _stage(self, size: int, write: Callable[[Place], Iterable[str]]) -> None:
        """Has each of so many elements written by one lane."""
        for guard, element in self._shares(size):
            writes = list(write(element))  # after the statements that this adds
            self.code.lines += writes
            if self.lanes > 1:
                lines, read = self.code.end_block()
                if read & self._unmet:
                    self._trip.append("meet();")
                    self._unmet.clear()
                self._trip += [f"{guard}{{", *(f"  {line}" for line in lines), "}"]

    def _store_operand(self, x: KernelValue) -> None:
        """A product reads each element many times, so it should be one load."""
        source = x
        while source.is_view and source not in self.code.stored:
            source = source.reads[0].value
        if x.varies and (source not in self.code.stored or (source.folded and x is not source)):
            self._store(x, [(x, 0)])

    def _store(self, x: KernelValue, parts: Sequence[tuple[KernelValue, int]]) -> None:
        """Writes `x` from parts, each with its start on the axis of `x` along which they lie."""
        name = self._new_buffer(x, self.rows.size_in_row(x))

        def write(shape: Dims, element: Place) -> Iterator[str]:
            for part, start in parts:
                if self.rows.shape_in_row(part) == shape:
                    places = self._places(part, element)
                    moved = [
                        weighted([(p, 1)], start * (a == x.axis)) for a, p in enumerate(places)
                    ]
                    yield f"{name}[{self._in_row(x, tuple(moved))}] = {self.code.at(part, places)};"

        self._stages([part for part, _ in parts], write)
        self._keep_in(x, f"{name}[{{}}]")
        self._unmet.add(x)

    def _store_fold(self, x: KernelValue) -> None:
        """Spare lanes take parts of each total, which the reader then merges."""
        size, length = self.rows.size_in_row(x), math.prod(x.folded)
        most = max(1, min(self.lanes // size, math.isqrt(length)))
        parts = max(n for n in range(1, most + 1) if length % n == 0)
        name, each = self._new_buffer(x, parts * size), length // parts

        def write(place: Place) -> list[str]:
            part, element = unflattened(place, (parts, size))
            steps = [weighted([(part, each)], step) for step in range(each)]
            return [f"{name}[{place}] = {self.code.fold(x, self._places(x, element), steps)};"]

        def load(places: Places) -> str:
            elements = (weighted([(self._in_row(x, places), 1)], i * size) for i in range(parts))
            return self.code.merged(x, [f"{name}[{element}]" for element in elements])

        self._stage(parts * size, write)
        self.code.stored[x] = load
        self._unmet.add(x)

    def _write_results(self, shape: Dims, element: Place) -> list[str]:
        lines, carries = [], len(self.body.carries)
        for i, x in enumerate([*self.body.following, *self.body.stacked]):
            if self.rows.shape_in_row(x) == shape:
                result = self.code.at(x, places := self._places(x, element))
                if i < carries:
                    lines.append(f"{self._carry(i, '1 - now')}[{element}] = {result};")
                else:
                    target = f"stack{i - carries}[{self._address(x, places, 'place')}]"
                    lines.append(self._output(x, target, result))
        return lines

    def _output(self, x: KernelValue, target: str, result: str) -> str:
        """A value that lacks a row axis is the same all along it, so the first row writes it."""
        lacking = [i for i in range(len(self.rows.sizes)) if i not in self.rows.numbers(x)]
        guard = "".join(f"if (row{i} == 0) " for i in lacking)
        return f"{guard}{target} = narrow<{x.stored_type}, {x.wide_type}>({result});"

    # Indices

    def _turns(self, x: KernelValue) -> int:
        return math.ceil(self.rows.size_in_row(x) / self.lanes)

    def _shares(self, size: int) -> Iterator[tuple[str, Place]]:
        """A lane's elements, each with the condition that it exists. It is in range regardless."""
        for start in range(0, size, self.lanes):
            element = weighted([("lane" if self.lanes > 1 else 0, 1)], start)
            if start + self.lanes <= size:
                yield "", element
            else:
                yield f"if (lane < {size - start}) ", f"minimum({element}, {size - 1})"

    def _places(self, x: KernelValue, element: Place) -> Places:
        inner = iter(unflattened(element, self.rows.shape_in_row(x)))
        return tuple(next(inner) if i is None else f"row{i}" for i in self.rows.numbers(x))

    def _in_row(self, x: KernelValue, places: Places) -> Place:
        inner = [place for place, i in zip(places, self.rows.numbers(x), strict=True) if i is None]
        return flattened(inner, self.rows.shape_in_row(x))

    def _address(self, x: KernelValue, places: Places, trip: Place = 0) -> Place:
        return flattened((trip, *places), (0, *self.rows.shape(x)))
