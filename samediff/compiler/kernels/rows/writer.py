"""Fills in cuda/rows.cu: shares a row out among threads, and puts the formulas in passes."""

import math
from collections.abc import Sequence

from samediff.compiler.kernels.cuda.launch import filled
from samediff.compiler.kernels.formulas.statements import formulas, pointers, statements
from samediff.compiler.kernels.formulas.values import C_TYPES, KernelValue, Kind, in_order
from samediff.compiler.kernels.kernel import Refusal
from samediff.compiler.kernels.rows.matrix import Matrix, Per
from samediff.graph.rewrite import Variables
from samediff.graph.subgraph import Subgraph

_WARP = 32
# Packs for each thread. Sums of columns take registers, so there a row gets more threads.
_CHUNKS, _CHUNKS_WITH_SUMS = 3, 1
_MOST_HELD, _MOST_LANES, _LANES_OF_A_LONG_ROW = 32, 512, 1024
_THREADS, _THREADS_WITH_SUMS = 128, 384
_BLOCKS_PER_CORE = {True: 2, False: 3}  # with totals of rows, and without
_MOST_ARRAYS, _MOST_FORMULAS, _MOST_TOTALS = 32, 1000, 32


def write_rows(body: Subgraph, matrix: Matrix, rows: int, cores: int) -> tuple[str, int, int]:
    """The kernel for so many of the matrix's rows, with its blocks and threads."""
    writer = RowWriter(body.inputs, body.outputs, matrix)
    has_sums = Per.COLUMN in writer.output_roles
    lanes = lanes_for(matrix.packs, _CHUNKS_WITH_SUMS if has_sums else _CHUNKS)
    lanes = lanes if _is_held(matrix, lanes) else _LANES_OF_A_LONG_ROW
    if not writer.has_totals and matrix.packs <= _MOST_LANES:
        lanes = matrix.packs  # they never meet, so they need not fill warps
    seats = max(1, (_THREADS_WITH_SUMS if has_sums else _THREADS) // lanes)
    blocks = math.ceil(rows / seats)
    blocks = min(blocks, _BLOCKS_PER_CORE[writer.has_totals] * cores) if has_sums else blocks
    source = row_helpers(matrix, rows, lanes, seats) + filled(
        "rows.cu",
        blocks=blocks,
        has_totals=writer.has_totals,
        parameters=",\n    ".join(writer.parameters),
        setup=writer.setup,
        work=writer.work,
        finish=writer.finish,
    )
    return source, blocks, seats * lanes


def row_helpers(matrix: Matrix, rows: int, lanes: int, seats: int) -> str:
    """What the lines of a `RowWriter` call."""
    sizes = {"width": matrix.width, "vec": matrix.width // matrix.packs, "lanes": lanes}
    return filled("rows.cuh", rows=rows, seats=seats, is_held=_is_held(matrix, lanes), **sizes)


def _is_held(matrix: Matrix, lanes: int) -> bool:
    return math.ceil(matrix.packs / lanes) * matrix.width // matrix.packs <= _MOST_HELD


def lanes_for(packs: int, chunks: int) -> int:
    """So many that each has at most `chunks` packs: a power of two in a warp, or whole warps."""
    wanted = math.ceil(packs / chunks)
    if wanted <= _WARP:
        return 1 << (wanted - 1).bit_length()
    chunks = math.ceil(packs / min(wanted, _MOST_LANES))
    return math.ceil(packs / chunks / _WARP) * _WARP


class RowWriter:
    """A value's *pass* is the first in which all the totals that it needs are known."""

    def __init__(self, given: Variables, wanted: Variables, matrix: Matrix) -> None:
        self.output_roles = list(map(matrix.role, wanted))
        pairs = zip(wanted, self.output_roles, strict=True)
        terms = [y.op.args[0] if y.op and role is Per.COLUMN else y for y, role in pairs]
        inputs, self.outputs = formulas(given, terms)
        self.values = in_order(self.outputs)
        totals = [x for x in self.values if x.kind is Kind.FOLD]
        arrays = len(inputs) + len(terms)
        if arrays > _MOST_ARRAYS or len(self.values) > _MOST_FORMULAS or totals[_MOST_TOTALS:]:
            raise Refusal("too much work would share one pass")

        sizes = {1, matrix.rows, matrix.width, matrix.rows * matrix.width}
        if any(math.prod(x.shape + x.folded) not in sizes for x in self.values):
            raise Refusal("an op computes along an axis of its own")

        self.has_totals = bool(totals)
        self.setup: list[str] = []
        self.work: list[str] = []
        self.finish: list[str] = []
        self._packs: list[str] = []
        self._of_row: dict[KernelValue, str] = {}
        self._of_cell = {x: f"({x.wide_type})column" for x in self.values if x.kind is Kind.IOTA}
        self.parameters = pointers("input", [C_TYPES.get(str(x.dtype), ["void"])[0] for x in given])
        pairs_out = zip(self.outputs, self.output_roles, strict=True)
        types = [y.wide_type if role is Per.COLUMN else y.stored_type for y, role in pairs_out]
        self.parameters += pointers("output", types, are_read=False)
        for i, (x, variable) in enumerate(zip(inputs, given, strict=True)):
            if x in self.values:
                self._read(i, x, matrix.role(variable))

        self._passes: dict[KernelValue, int] = {}
        varies = set(self._of_cell)
        for x in self.values:
            sources = [each.value for each in x.reads]
            self._passes[x] = max(map(self._passes.__getitem__, sources), default=0)
            if x.kind is Kind.FOLD:
                self._passes[x] += 1
            elif not varies.isdisjoint(sources):
                varies.add(x)
        for number in range(max(self._passes.values()) + 1):
            ready = [x for x in self.values if self._passes[x] == number and x not in varies]
            self.work += statements(ready, self._of_row)
            self._add_pass(number, [x for x in totals if self._passes[x] == number + 1])

    def _read(self, i: int, x: KernelValue, role: Per | None) -> None:
        line = f"Line<{x.stored_type}>"
        if role is Per.CELL:
            # The next row is on its way while this one is worked on.
            self.setup.append(f"{line} coming{i}(input{i}, first + SEAT);")
            self.work.append(f"const {line} line{i} = coming{i};")
            self.work.append(f"if (STEP < ROWS) coming{i} = {line}(input{i}, row + STEP);")
        elif role is Per.COLUMN:
            self.setup.append(f"const {line} line{i}(input{i}, 0);")
        else:
            place = "row" if role is Per.ROW else 0
            self.work.append(f"const {x.wide_type} given{i} = widen(input{i}[{place}]);")
            self._of_row[x] = f"given{i}"
            return
        self._packs.append(f"const auto pack{i} = line{i}[chunk];")
        self._of_cell[x] = f"widen(pack{i}.at[e])"

    def _add_pass(self, number: int, totals: Sequence[KernelValue]) -> None:
        names = self._of_row | self._of_cell
        packs, element, stores = list(self._packs), [], []
        for i, x in enumerate(totals):
            total = f"total{number}_{i}"
            self.work.append(f"{x.wide_type} {total} = {x.start};")
            element += statements([each.value for each in x.reads], names)
            step = x.formula.format(total, *(names[each.value] for each in x.reads))
            element.append(f"if (counts) {total} = {step};")
        for i, (y, role) in enumerate(zip(self.outputs, self.output_roles, strict=True)):
            if self._passes[y] != number:
                continue
            narrowed = f"narrow<{y.stored_type}, {y.wide_type}>"
            if role is Per.ROW:
                self.work.append(
                    f"if (is_real && LANE == 0) output{i}[row] = {narrowed}({names[y]});"
                )
                continue
            element += statements([y], names)
            if role is Per.CELL:
                packs.append(f"Pack<{y.stored_type}, VEC> result{i};")
                element.append(f"result{i}.at[e] = {narrowed}({names[y]});")
                stores.append(
                    f"if (is_kept) store(output{i} + row * WIDTH + start_of(chunk), result{i});"
                )
            else:
                self.setup.append(f"Pack<{y.wide_type}, VEC> sums{i}[CHUNKS] = {{}};")
                element.append(f"if (is_real) sums{i}[chunk].at[e] += {names[y]};")
                self.finish.append(f"store_sums(output{i}, sums{i});")
        if element:
            self.work.append(filled("rows_pass.cu", packs=packs, element=element, stores=stores))
        for i, x in enumerate(totals):
            total, wide = f"total{number}_{i}", x.wide_type
            merge = f"[]({wide} a, {wide} b) -> {wide} {{ return {x.merge.format('a', 'b')}; }}"
            self.work.append(f"{total} = {x.rounded(f'over_row({total}, {merge})')};")
            self._of_row[x] = total
