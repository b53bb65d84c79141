"""While as one of our loops: counted if its condition allows, so that it has a gradient.

```text
as written:   while i < n:  h = f(h, xs[i]);  ys[i] = h;  i += 1
as built:     a scan of n trips, which iterates over xs and stacks h
```
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import SDVariable, cast, known_dims, known_value, literal
from samediff.graph.context import building
from samediff.graph.traversal import sorted_variables
from samediff.graph.types import BOOL, INT64, INTEGERS
from samediff.importing.values import scalar
from samediff.ops import array, math
from samediff.ops.array.sizes import as_size, data_size
from samediff.ops.control.cond import Cond
from samediff.ops.control.loop import Recurrence
from samediff.tensorflow.calls import Callee
from samediff.tensorflow.graphs import Port
from samediff.tensorflow.lists import TensorList
from samediff.tensorflow.operands import operands_of, source_of
from samediff.tensorflow.registry import TensorFlowNode, converter
from samediff.tensorflow.tensors import read_tensor

V = SDVariable

# A loop that may end early makes all the trips of its bound, if idle ones.
_MOST_IDLE_TRIPS = 2**16
# For `counter <op> limit`: the sign of the step that ends it, and whether the limit is included.
_COMPARISONS = {"less": (1, 0), "less_equal": (1, 1), "greater": (-1, 0), "greater_equal": (-1, 1)}


class _Counter(NamedTuple):
    initial: V
    step: int


@converter("While", "StatelessWhile")
def loop(node: TensorFlowNode, *inputs: Any, cond: Callee, body: Callee) -> list[Any]:
    return _While(node, inputs, cond, body).results()


def _terms_of(predicate: V) -> list[V]:
    parts = operands_of(predicate, "logical_and")
    return [term for part in parts for term in _terms_of(part)] if parts else [predicate]


def _implied_by(term: V) -> list[V]:
    """AutoGraph spells `a and b`, and a loop with a `break`, as a branch: `b if a else a`."""
    y = source_of(term)
    if not isinstance(op := y.op, Cond):
        return []
    a, otherwise = op.args[0], op.if_false.outputs[y._index]
    outer = dict(zip(op.if_false.inputs, op.operands, strict=True)).get(otherwise, otherwise)
    if source_of(outer) is not source_of(a) and known_value(outer) != np.False_:
        return []
    terms = [*_terms_of(a), *_terms_of(op.if_true(*op.operands)[y._index])]
    return [*terms, *(each for inner in terms for each in _implied_by(inner))]


class _While:
    def __init__(
        self, node: TensorFlowNode, inputs: Sequence[Any], cond: Callee, body: Callee
    ) -> None:
        self.node, self.inputs, self.cond, self.body = node, inputs, cond, body
        self.wiring, self.is_in_branch = node.sd.add_loop(), building.is_in_branch
        self.live = body.schedules.carried(cond.function, body.function, node._wanted)
        self.carries: dict[int, Recurrence] = {}
        self.counters: dict[V, _Counter] = {}
        self.count: V | None = None
        self.may_end_early = False

    def results(self) -> list[Any]:
        """Builds the loop."""
        given: list[Any] = [
            self._inside(i, x) if i in self.live else None for i, x in enumerate(self.inputs)
        ]
        (predicate,), checks = self.cond(given, [0])
        self._add_limits(scalar(cast(predicate, BOOL)))
        following, failures = self.body(given, self.live)
        flags = {}
        for bad, message in (checks | failures).items():
            flags[flag := self.wiring.add_recurrence(False)] = message
            flag.set_next(flag.output | bad)
        changed = [i for i in sorted(self.live) if not self._is_fixed(i)]
        stacked = {i for i in changed if self._is_stacked(i, given[i], following[i])}
        for i in (i for i in changed if i not in stacked):
            y = following[i]
            y = self._carried_rows(y, given[i]) if isinstance(given[i], TensorList) else y
            self.carries[i].set_next(y)
        self.trip = self.wiring.add_recurrence(literal(0, INT64))
        self.trip.set_next(self.trip.output + 1)

        results = list(self.inputs)
        for i in (i for i in changed if i in self.node._wanted):
            if i in stacked:
                results[i] = self._stack(self.inputs[i], following[i])
            else:
                y = self.wiring.add_loop_output(self.carries[i].output)
                is_list = isinstance(self.inputs[i], TensorList)
                results[i] = replace(TensorList.of(y), grows=self.inputs[i].grows) if is_list else y
        self.node._failures.update(
            (self.wiring.add_loop_output(x.output), k) for x, k in flags.items()
        )
        return results

    def _is_fixed(self, i: int) -> bool:
        function = self.body.function
        return function.source(function.outputs[i]) == function.inputs[i]

    def _inside(self, i: int, x: Any) -> Any:
        """What the condition and the body are given for an input."""
        if isinstance(x, TensorList):
            if self._is_fixed(i):
                return replace(x, slices=functools.partial(self._row, x))
            rows = functools.partial(self._rows, i)
            return replace(x, rows=None, writes=(), has_grown=False, carried=rows, slices=None)
        if self._is_fixed(i):
            return x
        self.carries[i] = self.wiring.add_recurrence(x)
        if x.dtype in INTEGERS and not x.shape and (step := self._step_of(i)):
            self.counters[self.carries[i].output] = _Counter(x, step)
        return self.carries[i].output

    def _step_of(self, i: int) -> int:
        """The number that each trip adds to an input, or 0 if it does anything else."""
        function = self.body.function

        def number(port: Port) -> int:
            if port in function.inputs and self._is_fixed(place := function.inputs.index(port)):
                value = known_value(self.inputs[place])
            else:
                source = function.nodes.get(port.node)
                is_constant = source is not None and source.op == "Const"
                value = (
                    read_tensor(source.attributes["value"].tensor)
                    if source and is_constant
                    else None
                )
            return 0 if value is None or value.ndim else int(value)

        node = function.nodes.get(function.source(function.outputs[i]).node)
        if node is None or node.op not in ("Add", "AddV2", "Sub"):
            return 0
        a, b = map(function.source, node.inputs)
        if a == function.inputs[i]:
            return -number(b) if node.op == "Sub" else number(b)
        return number(a) if b == function.inputs[i] and node.op != "Sub" else 0

    def _add_limits(self, predicate: V) -> None:
        """A count from shapes is preferred to one from fed values, which costs a compile each."""
        terms = _terms_of(predicate)
        implied = [*terms, *(each for term in terms for each in _implied_by(term))]
        counts = {term: n for term in implied if (n := self._count_of(term)) is not None}
        counts = {k: n for k, n in counts.items() if n._static} or counts
        others = [term for term in terms if term not in counts]
        if others:
            known = {term: known_value(n) for term, n in counts.items()}
            others += [term for term, n in known.items() if n is not None and n > _MOST_IDLE_TRIPS]
            self.may_end_early = True
            self.wiring.add_trip_limit(functools.reduce(operator.and_, others), "while")
        kept = (n for term, n in counts.items() if term not in set(others))
        if distinct := {known_dims(n)[0] or id(n): n for n in kept}:
            self.count = functools.reduce(math.minimum, distinct.values())
            self.wiring.add_trip_limit(self.count, "count")

    def _count_of(self, term: V) -> V | None:
        """After how many trips a comparison of a counter turns false."""
        if (op := source_of(term).op) is None or op.op_name not in _COMPARISONS:
            return None
        (a, b), (sign, included) = map(source_of, op.args), _COMPARISONS[op.op_name]
        counter, limit, sign = (a, b, sign) if a in self.counters else (b, a, -sign)
        own = {each.output for each in self.carries.values()}
        if (
            counter not in self.counters
            or limit.shape
            or not own.isdisjoint(sorted_variables([limit]))
        ):
            return None
        initial, step = self.counters[counter]
        if step * sign < 0:
            return None
        if self._counts_trips(counter) and not included and isinstance(known_dims(limit)[0], str):
            return cast(limit, INT64)  # which keeps the dim's name
        distance = (cast(limit, INT64) - cast(initial, INT64)) * sign + included
        return math.maximum(-(-distance // abs(step)), 0)

    def _counts_trips(self, index: Any) -> bool:
        counter = self.counters.get(source_of(index)) if isinstance(index, V) else None
        return counter is not None and counter.step == 1 and known_dims(counter.initial) == (0,)

    def _row(self, source: TensorList, index: V) -> V | None:
        is_plain = building.is_in_branch == self.is_in_branch and not source.carried
        if not is_plain or self.count is None or not self._counts_trips(index):
            return None
        return self.wiring.add_iterator(source.stacked())

    def _rows(self, i: int, example: V | None) -> V:
        """A list that is read, or written out of turn, is carried as an array."""
        if i not in self.carries:
            if example is not None:  # its dims are needed before the loop
                dims = self.wiring._dims_outside(example, self.wiring._started())
                example = array.zeros(dims, example.dtype)
            self.carries[i] = self.wiring.add_recurrence(self.inputs[i].stacked(example))
        return self.carries[i].output

    def _carried_rows(self, following: TensorList, given: TensorList) -> V:
        rows = following.stacked()
        if following.has_grown:
            raise SameDiffError("a list grows other than by one item a trip. Give it a fixed size")
        given.stacked(array.zeros(array.shape(rows)[1:], rows.dtype))
        return rows

    def _is_stacked(self, i: int, given: Any, following: Any) -> bool:
        """Whether the body only adds the item of its trip to a list."""
        if not isinstance(given, TensorList) or i in self.carries:
            return False
        if following.carried is not given.carried or len(following.writes) != 1:
            return False
        place, outer = following.writes[0][0], self.inputs[i]
        is_empty = outer.rows is None and not outer.writes and not outer.carried
        return (following.is_appended and place is given.size) or (
            is_empty and self._counts_trips(place)
        )

    def _stack(self, initial: TensorList, following: TensorList) -> TensorList:
        item = following.writes[0][1]
        if not following.has_grown:
            length = as_size(initial.size)
            return TensorList.of(self.wiring.add_loop_output(item, "concatenate", length=length))
        rows = self.wiring.add_loop_output(item, "concatenate")
        if self.may_end_early and self.count is not None and self.wiring._bound is not None:
            rows = rows[: data_size(self.wiring.add_loop_output(self.trip.output), self.count)]
        if not (isinstance(initial.size, int) and initial.size == 0):
            earlier = initial.stacked(array.zeros(array.shape(rows)[1:], rows.dtype))
            rest = earlier[array.size(rows, 0) :]
            rows = array.concatenate([earlier, rows] if following.is_appended else [rows, rest])
        return replace(TensorList.of(rows), grows=initial.grows)
