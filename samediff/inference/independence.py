"""Shows that the rows of a batch neither mix nor know their place, so requests can share one.

The graph is typed for the largest batch, and each op's axis rule says where the batch goes. The
numbers that follow from its size are computed for every size, and may only size the batch's axis.
"""

import math
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from samediff.compiler.program import stand_in
from samediff.compiler.trial import tried_labels
from samediff.errors import SameDiffError
from samediff.graph import DynamicCustomOp, SDVariable, Subgraph, known_dims, known_value, literal
from samediff.graph.body import BodyOp
from samediff.graph.context import deriving
from samediff.graph.rewrite import Variables, rewrite, transform, with_args
from samediff.graph.rules import AxisRule, axis_rule
from samediff.graph.subgraph import parameter
from samediff.graph.traversal import sorted_variables
from samediff.graph.types import HostArray, concrete
from samediff.inference.plan import Plan
from samediff.inference.profiles import InputSizes
from samediff.inference.rows import FEWEST_ROWS, MixesRows, Rows, SizeNumbers
from samediff.ops.array.joining import Concatenate
from samediff.ops.array.shapes import Reshape
from samediff.ops.array.sizes import BroadcastTo
from samediff.ops.control.cond import Cond
from samediff.ops.gradient.recompute import Fence
from samediff.ops.random.distributions import Draw

_COMBINES = "combines the rows of the batch"
_PLACED = "depends on a row's place in the batch"
_DEPENDS = "gives a row a result that depends on the rest of the batch"
_SMALLEST_WALK = 5  # enough sizes to tell a multiple from other growth


def output_batch_axes(
    plan: Plan, input_axes: Mapping[str, int], sizes_for: Callable[[int], InputSizes], largest: int
) -> list[int | None]:
    """The batch axis of each output, or None. Raises `MixesRows` unless requests can be merged."""
    walk = _Walk(max(largest, _SMALLEST_WALK))
    inputs = _inputs(plan, sizes_for(walk.size))
    walk.rows |= {x: Rows(input_axes[x.name], 1) for x in inputs.values() if x.name in input_axes}
    try:
        rewrite(plan.outputs, replace=_inputs(plan, sizes_for(FEWEST_ROWS)))
        outputs = walk.follow(plan.outputs, inputs)
    except MixesRows:
        raise
    except SameDiffError as error:
        reason = f"the graph does not work for every batch size. {error}"
        raise MixesRows(reason.rstrip(".")) from None
    for name, y in zip(plan.settings.outputs, outputs, strict=True):
        if y in walk.numbers:
            raise MixesRows(f"the output {name!r} follows from the batch size")
        if walk.knows_its_place(y):
            raise MixesRows(f"the output {name!r} {_PLACED}")
        if y in walk.rows and not walk.is_batch_major(y):
            raise MixesRows(f"the output {name!r} merges the batch with an earlier dim")
    return [walk.rows[y].axis if y in walk.rows else None for y in outputs]


def _inputs(plan: Plan, input_sizes: InputSizes) -> dict[SDVariable, SDVariable]:
    found = {}
    for x, fed in zip(plan.signature.placeholders, plan.inputs.examples(input_sizes), strict=True):
        with deriving(x.sd, x.name, x.location):
            found[x] = literal(fed) if isinstance(fed, np.ndarray) else stand_in(x, fed.shape)
    return found


class _Walk:
    """Types a graph for one batch size, and notes in `rows` where each value has the batch."""

    def __init__(self, size: int) -> None:
        self.size, self.numbers = size, SizeNumbers(size)
        self.rows: dict[SDVariable, Rows] = {}
        self._tried: dict[Hashable, list[Rows]] = {}

    def follow(self, outputs: Variables, inputs: Mapping[SDVariable, SDVariable]) -> Variables:
        live = set(sorted_variables(outputs))
        return transform(outputs, lambda op, args: self._follow(op, args, live), inputs)

    def is_batch_major(self, x: SDVariable) -> bool:
        """Whether each row's entries lie together."""
        return self._dim(x) == self.size * self.rows[x].run

    def knows_its_place(self, x: SDVariable) -> bool:
        """Whether it follows from shapes alone, and is not the same in every row."""
        rows = self.rows.get(x)
        if rows is None or rows.is_uniform or not x._static:
            return False
        return not self._repeats(np.asarray(known_value(x)), rows)

    def _repeats(self, values: HostArray, rows: Rows) -> bool:
        by_row = np.moveaxis(values, rows.axis, -1).reshape(-1, self.size, rows.run)
        return np.array_equal(by_row, by_row[:, :1].repeat(self.size, 1), equal_nan=True)

    def _check_places(self, op: DynamicCustomOp, args: Variables) -> None:
        if not op.outputs[0]._static and any(map(self.knows_its_place, args)):
            raise MixesRows(f"the {op} {_PLACED}")

    def _tried_rows(self, op: DynamicCustomOp) -> list[Rows]:
        if any(x in self.numbers for x in op.args):
            raise MixesRows(f"the {op} uses the batch size as a number")
        layouts = {(self._dim(x), self.rows[x].run) for x in op.args if x in self.rows}
        labels = [
            [0 if x in self.rows and a == self.rows[x].axis else None for a in range(x.ndim)]
            for x in op.args
        ]
        found = tried_labels(op, labels, from_both_ends=True) if len(layouts) == 1 else None
        if found is None or any(sum(map(bool, growth)) != 1 for growth in found):
            raise MixesRows(f"the {op} {_DEPENDS}")
        ((_, run),) = layouts
        return [Rows(a, run * each[1]) for growth in found for a, each in enumerate(growth) if each]

    def _dim(self, x: SDVariable) -> int:
        return concrete(x.shape)[self.rows[x].axis]

    def _follow(self, old: DynamicCustomOp, args: Variables, live: set[SDVariable]) -> Variables:
        if isinstance(old, Fence):
            return args
        if isinstance(old, BodyOp):
            return self._follow_bodies(old, args)
        op = with_args(old, args)
        is_batched = any(x in self.rows for x in args)
        counted = {i for i, x in enumerate(args) if x in self.numbers}
        if op.reads_only_shapes:
            if is_batched:
                self.numbers.add_shape(op.outputs[0], args[0], self.rows[args[0]])
        elif counted and not is_batched and self.numbers.can_follow(op):
            self.numbers.follow(op)
        elif counted - {*op.static_inputs()}:
            raise MixesRows(f"the {op} uses the batch size as a number")
        elif is_batched or counted:
            for y, was, rows in zip(op.outputs, old.outputs, self._rows_of(op), strict=True):
                if rows is None and was in live:
                    keeps_rows = y.shape.count(self.size) == 1
                    raise MixesRows(f"the {op} {_DEPENDS if keeps_rows else _COMBINES}")
                self.rows |= {y: rows} if rows else {}
        return op.outputs

    def _rows_of(self, op: DynamicCustomOp) -> list[Rows | None]:
        if isinstance(op, Reshape):
            return [self._reshaped(op)]
        if (rule := axis_rule(op)) is not None:
            return self._by_rule(op, rule)
        self._check_places(op, op.args)

        def facts(x: SDVariable) -> Hashable:
            known = known_value(x)
            return x.dtype, x.shape, self.rows.get(x), known is None or known.tobytes()

        if (key := (op.key, *map(facts, op.args))) not in self._tried:
            self._tried[key] = self._tried_rows(op)
        return list(self._tried[key])

    def _growing(self, op: DynamicCustomOp, sizes: SDVariable) -> list[int]:
        entries = self.numbers.growing_entries(sizes) if sizes in self.numbers else []
        if entries is None:
            raise MixesRows(f"the {op} takes a size that is no multiple of the batch size")
        return entries

    def _reshaped(self, op: Reshape) -> Rows:
        (x, sizes), shape = op.args, concrete(op.outputs[0].shape)
        open_dims = [axis for axis, dim in enumerate(known_dims(sizes)) if dim == -1]
        if x in self.rows and len(axes := self._growing(op, sizes) or open_dims) == 1:
            elements = self.rows[x].run * math.prod(concrete(x.shape)[self.rows[x].axis + 1 :])
            run, rest = divmod(elements, max(math.prod(shape[axes[0] + 1 :]), 1))
            if run and not rest and shape[axes[0]] % (run * self.size) == 0:
                return Rows(axes[0], run)
        raise MixesRows(f"the {op} moves values between the rows of the batch")

    def _by_rule(self, op: DynamicCustomOp, rule: AxisRule) -> list[Rows | None]:
        """For each output, where it has the batch; None if it has lost it."""
        carriers = self._carriers(op, rule)
        sized = self._sized_labels(op, rule)
        labels = {*carriers, *sized}
        for x, own in zip(op.args, rule.inputs, strict=True):
            fixed = (a for a in range(x.ndim) if x not in self.rows or a != self.rows[x].axis)
            if any(own[a] in labels and x.shape[a] != 1 for a in fixed):
                raise MixesRows(f"the {op} pairs the rows of the batch with those of {x.name!r}")
        if len(labels) > 1 or labels & rule.indexed.keys():
            is_safe = self._indexes_own_rows(op, rule, labels, carriers)
        else:
            (label,) = labels
            is_safe = label not in rule.mixed
            self._check_places(op, op.args)
        if not is_safe:
            return [None] * len(op.outputs)

        def rows_of(y: SDVariable, own: list[Hashable]) -> Rows | None:
            axes = [axis for axis, label in enumerate(own) if label in labels]
            if len(axes) != 1 or (dim := concrete(y.shape)[axes[0]]) % self.size:
                return None
            if (x := carriers.get(own[axes[0]])) is None:
                return Rows(axes[0], dim // self.size, isinstance(op, BroadcastTo | Draw))
            is_uniform = self.rows[x].is_uniform and own[axes[0]] not in (
                *rule.mixed,
                *rule.indexed,
            )
            return Rows(axes[0], self.rows[x].run, is_uniform) if dim == self._dim(x) else None

        return [rows_of(y, list(own)) for y, own in zip(op.outputs, rule.outputs, strict=True)]

    def _carriers(self, op: DynamicCustomOp, rule: AxisRule) -> dict[Hashable, SDVariable]:
        """For each label that has the batch, an input that shows how."""
        carriers: dict[Hashable, SDVariable] = {}
        for x, own in zip(op.args, rule.inputs, strict=True):
            if rows := self.rows.get(x):
                first = self.rows[carriers.setdefault(own[rows.axis], x)]
                if first.is_uniform:
                    carriers[own[rows.axis]] = x
                elif first.run != rows.run and not rows.is_uniform:
                    raise MixesRows(f"the {op} pairs values of different rows")
        return carriers

    def _sized_labels(self, op: DynamicCustomOp, rule: AxisRule) -> set[Hashable]:
        """The labels whose sizes the node is told, and which grow with the batch."""
        counted = [i for i, x in enumerate(op.args) if x in self.numbers]
        if any(i not in rule.sizes for i in counted):
            raise MixesRows(f"the {op} uses the batch size as a number")
        return {rule.sizes[i][entry] for i in counted for entry in self._growing(op, op.args[i])}

    def _indexes_own_rows(
        self,
        op: DynamicCustomOp,
        rule: AxisRule,
        labels: set[Hashable],
        carriers: Mapping[Hashable, SDVariable],
    ) -> bool:
        """Whether each row's indices are known to stay in that row, as `take_along_axis`'s do."""
        indexed = labels & rule.indexed.keys()
        if len(labels) != 2 or len(indexed) != 1:
            return False
        (label,) = indexed
        position, column = rule.indexed[label]
        indices, values = op.args[position], _known_indices(op.args[position], column)
        if values is None or indices not in self.rows or not self.is_batch_major(indices):
            return False
        axis, run, _ = self.rows[indices]
        if (x := carriers.get(label)) is None:
            dim = concrete(op.outputs[0].shape)[list(rule.outputs[0]).index(label)]
        elif self.is_batch_major(x):
            dim = self._dim(x)
        else:
            return False
        beside = (
            indices.op.args if column is not None and isinstance(indices.op, Concatenate) else ()
        )
        others = [x for x in op.args if x is not indices] + [
            x for i, x in enumerate(beside) if i != column
        ]
        self._check_places(op, others)
        if column is not None and not beside and indices.shape[-1] != 1:
            rest = np.delete(np.asarray(known_value(indices)), column, -1)
            if not self._repeats(rest, self.rows[indices]):
                return False
        row, within = np.divmod(values, dim // self.size)
        is_own = (np.moveaxis(row, axis, -1) == np.arange(self._dim(indices)) // run).all()
        return bool(is_own) and self._repeats(within, self.rows[indices])

    def _follow_bodies(self, old: BodyOp, args: Variables) -> Variables:
        leading, operands = args[: old.leading], args[old.leading :]
        if isinstance(old, Cond) and args[0] in self.numbers:
            raise MixesRows(f"the batch size decides which branch of the {old} runs")
        if isinstance(old, Cond) and (taken := known_value(args[0])) is not None:
            return self._run(old.branches[not taken], operands)
        op = old.rebuilt(args)
        self._check_places(op, args)
        if any(x in self.numbers for x in operands[: old.varying]):
            raise MixesRows(f"the {op} uses the batch size as a number")
        trips = self._trips(op, leading)
        inner = [self._parameter(op, i, x) for i, x in enumerate(operands[: old.varying])]
        for name, body in old.bodies.items():
            results = self._run(body, [*inner, *operands[old.varying :]])
            if any(y in self.numbers for y in results):
                raise MixesRows(f"the {op} uses the batch size as a number")
            for i, (y, result) in enumerate(zip(op.outputs, results, strict=False)):
                rows = self.rows.get(result) if name != "condition" else None
                if rows and (trips or (i < op.carried and not self._keeps(inner[i], rows))):
                    raise MixesRows(f"the {op} moves values between the rows of the batch")
                if rows:
                    rows = Rows(rows.axis + y.ndim - result.ndim, rows.run)
                if (rows := rows or trips) and self.rows.setdefault(y, rows) != rows:
                    raise MixesRows(f"the branches of the {op} lay the batch out in different ways")
        return op.outputs

    def _run(self, body: Subgraph, operands: Variables) -> Variables:
        return self.follow(body.outputs, dict(zip(body.inputs, operands, strict=True)))

    def _keeps(self, carry: SDVariable, following: Rows) -> bool:
        return carry in self.rows and self.rows[carry][:2] == following[:2]

    def _trips(self, op: BodyOp, leading: Variables) -> Rows | None:
        """How the trips of a loop or a map belong to rows, if it runs over the batch."""
        sequences = op.operands[op.carried : op.varying]
        found = {self.rows[x][:2] for x in sequences if x in self.rows and self.rows[x].axis == 0}
        if not found and leading and self._growing(op, leading[0]):
            found = {(0, int(self.numbers[leading[0]][-1]) // self.size)}
        if found and op.carried:
            raise MixesRows(f"the {op} carries values from one row of the batch to the next")
        if len(found) > 1:
            raise MixesRows(f"the {op} pairs values of different rows")
        return Rows(*found.pop()) if found else None

    def _parameter(self, op: BodyOp, index: int, operand: SDVariable) -> SDVariable:
        inner = parameter(operand, op.parameter_shape(index, operand))
        if (rows := self.rows.get(operand)) and (
            axis := rows.axis - operand.ndim + inner.ndim
        ) >= 0:
            self.rows[inner] = Rows(axis, rows.run)
        return inner


def _known_indices(indices: SDVariable, column: int | None) -> HostArray | None:
    """One column may be known where the others are not."""
    join = indices.op if isinstance(indices.op, Concatenate) else None
    if column is not None and join and all(x.shape == (*indices.shape[:-1], 1) for x in join.args):
        indices, column = join.args[column], 0
    values = known_value(indices)
    return values if values is None or column is None else values[..., column]
