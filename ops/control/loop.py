"""Loop: TensorRT's way of wiring a loop, part by part."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from samediff.errors import SameDiffError, choice
from samediff.graph import Operand, SDVariable, VariableType, as_variable, known_dims, literal
from samediff.graph.context import next_serial, user_location
from samediff.graph.rewrite import Variables, rewrite
from samediff.graph.subgraph import parameter
from samediff.graph.traversal import sorted_variables
from samediff.graph.types import BOOL, INT64, as_axis, is_concrete, replace_dim
from samediff.ops.array import arange, flip, identity, moveaxis, pad, size, take, where, zeros
from samediff.ops.array.sizes import Size, as_size, data_size, dims_of
from samediff.ops.checks import Check
from samediff.ops.control.cond import Absent, Cond
from samediff.ops.control.operands import OperandPair, check_carry
from samediff.ops.control.scan import Carry, Scan
from samediff.ops.control.unbounded import SetRow, While
from samediff.ops.math import maximum
from samediff.ops.random.keys import redrawn

if TYPE_CHECKING:
    from samediff.samediff import SameDiff

P = ParamSpec("P")
R = TypeVar("R")

_PAST_THE_END = "an iterator ran past its end, to slice {}. Lower the trip limit"


def as_predicate(value: Operand) -> SDVariable:
    """A boolean scalar."""
    predicate = as_variable(value)
    if predicate.dtype != BOOL or any(dim != 1 for dim in predicate.shape):
        raise SameDiffError(
            f"A condition must be one boolean, but is {predicate}. Compare it with something, or "
            "reduce it with sd.math.any or sd.math.all."
        )
    return predicate.reshape(()) if predicate.shape else predicate


def drawing_scan(
    since: int,
    length: SDVariable,
    carries: Sequence[Carry],
    sequences: Sequence[OperandPair],
    stacked: Variables,
    **attributes: Any,
) -> Variables:
    """The outputs of a Scan in which random nodes draw anew in each iteration."""
    iteration = parameter(length)
    results = [*(carry.following for carry in carries), *stacked]
    drawn = redrawn(results, since, iteration)
    if drawn is not results:
        sequences = [*sequences, (arange(length), iteration)]
        carries = [
            carry._replace(following=new) for carry, new in zip(carries, drawn, strict=False)
        ]
    return Scan.around(
        since, length, carries, sequences, drawn[len(carries) :], **attributes
    ).outputs


def _in_graph(method: Callable[Concatenate[Loop, P], R]) -> Callable[Concatenate[Loop, P], R]:
    @functools.wraps(method)
    def bound(self: Loop, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._sd._build(method, self, *args, **kwargs)

    return bound


class Recurrence:
    """A value that a loop carries. `output` is its value at the start of each iteration."""

    def __init__(self, initial: SDVariable) -> None:
        self._initial = initial
        self._following: SDVariable | None = None
        self.output = parameter(initial)

    def set_next(self, value: Operand) -> None:
        """Says what it is in the next iteration. The shape and dtype must stay the same."""
        sd = self.output.sd
        if self._following is not None:
            raise SameDiffError(
                f"The recurrence made at {self.output.location} has its next value."
            )
        following = sd[sd._build(as_variable, value, self.output.dtype)]
        check_carry(self._initial, following)
        self._following = following

    def _as_carry(self) -> Carry:
        if self._following is None:
            raise SameDiffError(
                f"The recurrence made at {self.output.location} has no next value. Call its "
                "set_next(value) before add_loop_output."
            )
        return Carry(self._initial, self.output, self._following)


class _Iterator(NamedTuple):
    rows: SDVariable
    reverse: bool
    output: SDVariable


class Loop:
    """A loop under construction; `sd.add_loop()` makes one.

    Add its limits, recurrences and iterators, and then its outputs. What is computed from a
    recurrence or an iterator is inside the loop, and leaves it only through `add_loop_output`.
    """

    def __init__(self, sd: SameDiff) -> None:
        self._sd, self._location = sd, user_location()
        self._since, self._family = next_serial(), sd._new_family()
        self._count: SDVariable | None = None
        self._predicate: SDVariable | None = None
        self._recurrences: list[Recurrence] = []
        self._iterators: list[_Iterator] = []
        self._sequences: dict[SDVariable, SDVariable] = {}
        self._finals: Variables | None = None

    @_in_graph
    def add_trip_limit(self, limit: Operand, kind: str = "count") -> None:
        """Ends the loop after an integer "count" of trips, or when a "while" predicate fails."""
        self._check_open()
        is_count = choice("kind of trip limit", kind, ("count", "while")) == "count"
        if (self._count if is_count else self._predicate) is not None:
            raise SameDiffError(
                f"The loop has a {kind!r} limit already; it takes one of each kind."
            )
        if not is_count:
            self._predicate = as_predicate(limit)
            return
        count = as_size(self._outside(as_variable(limit), "count"))
        if isinstance(known := known_dims(count)[0], int) and known < 0:
            raise SameDiffError(f"A loop's count must not be negative, but is {known}.")
        self._count = count if known is not None else maximum(count, 0)

    @_in_graph
    def add_recurrence(self, initial: Operand) -> Recurrence:
        """A value that starts as `initial`, and that `set_next` updates."""
        self._check_open()
        self._recurrences.append(Recurrence(self._outside(as_variable(initial), "initial value")))
        return self._recurrences[-1]

    @_in_graph
    def add_iterator(self, x: Operand, axis: int = 0, reverse: bool = False) -> SDVariable:
        """Slice k of `x` along `axis` in iteration k; with `reverse`, slice count - 1 - k."""
        self._check_open()
        x = self._outside(as_variable(x), "iterated value")
        output = parameter(x, replace_dim(x.shape, as_axis(axis, x.ndim)))
        self._iterators.append(_Iterator(moveaxis(x, axis, 0), reverse, output))
        return output

    @_in_graph
    def add_loop_output(
        self, value: SDVariable, kind: str = "last_value", axis: int = 0, length: Size = None
    ) -> SDVariable:
        """Brings a value out of the loop.

        "last_value" gives a recurrence's `output` after the last trip. "concatenate" stacks any
        value of each trip on a new `axis`, and "reverse" does so backwards. The axis has the given
        `length`, by default the count, and is filled up with zeros. With neither a length nor a
        constant or fed count, it has an entry for each trip, and the loop runs twice.
        """
        kind = choice("kind of loop output", kind, ("last_value", "concatenate", "reverse"))
        if self._count is None and self._predicate is None:
            raise SameDiffError(
                f"The loop made at {self._location} has no trip limit. Call "
                "add_trip_limit(n, 'count') or add_trip_limit(predicate, 'while') first."
            )
        if kind != "last_value":
            return identity(
                moveaxis(self._stack(as_variable(value), length, kind == "reverse"), 0, axis)
            )
        for i, recurrence in enumerate(self._recurrences):
            if recurrence.output is value:
                self._finals = self._finals or self._run(None, None)[0]
                return identity(self._finals[i])
        raise SameDiffError(
            f"'last_value' takes the `output` of one of this loop's recurrences, but got {value}. "
            "Carry that value in a recurrence of its own, or use 'concatenate'."
        )

    def _started(self) -> list[Carry]:
        """The recurrences so far, as if nothing changed them."""
        return [Carry(each._initial, each.output, each.output) for each in self._recurrences]

    def _check_open(self) -> None:
        if self._finals is not None:
            raise SameDiffError("The loop has outputs already. Add its other parts before them.")

    def _outside(self, x: SDVariable, what: str) -> SDVariable:
        own = {*(r.output for r in self._recurrences), *(i.output for i in self._iterators)}
        if not own.isdisjoint(sorted_variables([self._sd[x]], lambda v: v._serial < self._since)):
            raise SameDiffError(
                f"The {what} {x} is computed inside the loop; it must come from outside."
            )
        return x

    @property
    def _bound(self) -> SDVariable | None:
        """The count, if the compiler can know it."""
        return self._count if self._count is not None and _follows_from_feeds(self._count) else None

    def _stack(self, value: SDVariable, length: Size, reverse: bool) -> SDVariable:
        rows = self._bound if length is None else as_size(length)
        if rows is None:
            whole = self._stack_every_trip(value)
            return flip(whole, 0) if reverse else whole
        finals, trips, stack = self._run(value, rows)
        self._finals = self._finals or finals
        assert stack is not None
        too_short = "the loop made {} trips, more than the length of its output. Raise length="
        if length is not None:
            stack = Check.of(_with_length(stack, rows), trips > rows, trips, message=too_short)
        if not reverse:
            return stack
        row = arange(rows)
        return take(stack, where((row < trips) & (trips <= rows), trips - 1 - row, row), axis=0)

    @functools.cached_property
    def _trips(self) -> SDVariable:
        """How many trips it makes, from a run that only counts them."""
        return data_size(self._run(None, None)[1])

    def _stack_every_trip(self, value: SDVariable) -> SDVariable:
        if self._predicate is not None and any(each.reverse for each in self._iterators):
            raise SameDiffError("With a reversed iterator, this loop's output needs a length=.")
        carries = [recurrence._as_carry() for recurrence in self._recurrences]
        sequences = [self._sequence(each, self._trips, check=True) for each in self._iterators]
        *finals, stack = drawing_scan(
            self._since, self._trips, carries, sequences, [value], family=self._family
        )
        self._finals = self._finals or finals
        return stack

    def _run(
        self, value: SDVariable | None, rows: SDVariable | None
    ) -> tuple[Variables, SDVariable, SDVariable | None]:
        """Makes a node. Gives the final carries, the number of trips, and `value` stacked."""
        carries = [recurrence._as_carry() for recurrence in self._recurrences]
        stacked, n = [] if value is None else [value], len(carries)
        if (bound := self._bound) is None:
            results = self._run_unbounded(carries, stacked, rows)
        elif self._predicate is None:
            sequences = [self._sequence(each, bound, check=True) for each in self._iterators]
            outputs = drawing_scan(
                self._since, bound, carries, sequences, stacked, family=self._family
            )
            results = [*outputs[:n], bound, *outputs[n:]]
        else:
            results = self._run_guarded(carries, stacked, bound, self._predicate)
        return results[:n], results[n], None if value is None else results[-1]

    def _sequence(self, iterator: _Iterator, count: SDVariable, check: bool) -> OperandPair:
        """Made once for all outputs, whose nodes can be merged only if they share it."""
        if iterator.output not in self._sequences:
            rows = iterator.rows
            if check:
                rows = Check.of(rows, count > size(rows, 0), count - 1, message=_PAST_THE_END)
            rows = _with_length(rows, count)
            self._sequences[iterator.output] = flip(rows, 0) if iterator.reverse else rows
        return self._sequences[iterator.output], iterator.output

    @functools.cached_property
    def _start(self) -> tuple[SDVariable, SDVariable]:
        """The initial trip number and running flag, which siblings must share."""
        return literal(0, INT64), literal(True)

    def _run_guarded(
        self, carries: list[Carry], stacked: Variables, bound: SDVariable, predicate: SDVariable
    ) -> Variables:
        """All `bound` trips, with the body in a branch: `where` would let NaNs into gradients."""
        trip, running = map(parameter, self._start)
        going = running & predicate
        checked = {}
        for each in self._iterators:
            row = bound - 1 - trip if each.reverse else trip
            is_past = row >= size(each.rows, 0)
            checked[each.output] = Check.of(each.output, is_past, row, message=_PAST_THE_END)
        ran = rewrite(
            [*(carry.following for carry in carries), trip + 1, *stacked], replace=checked
        )
        idle = [*(carry.current for carry in carries), trip, *(Absent.of() for _ in stacked)]
        results = Cond.around(self._since, going, ran, idle, self._family).outputs
        n = len(carries)
        carries = [
            carry._replace(following=new) for carry, new in zip(carries, results, strict=False)
        ]
        carries += [Carry(self._start[0], trip, results[n]), Carry(self._start[1], running, going)]
        sequences = [self._sequence(each, bound, check=False) for each in self._iterators]
        return drawing_scan(
            self._since, bound, carries, sequences, results[n + 1 :], family=self._family
        )

    def _run_unbounded(
        self, carries: list[Carry], stacked: Variables, rows: SDVariable | None
    ) -> Variables:
        trip = parameter(self._start[0])
        going = literal(True) if self._predicate is None else self._predicate
        if self._count is not None:
            going = going & (trip < self._count)
        slices = {}
        for each in self._iterators:
            if each.reverse and self._count is None:
                raise SameDiffError(
                    "A reversed iterator starts at count - 1. Call add_trip_limit(n, 'count')."
                )
            row = self._count - 1 - trip if self._count is not None and each.reverse else trip
            slices[each.output] = take(each.rows, row, axis=0)
        carries = [*carries, Carry(self._start[0], trip, trip + 1)]
        for value in stacked:
            empty = zeros([rows, *self._dims_outside(value, carries)], value.dtype)
            buffer = parameter(empty)
            carries.append(Carry(empty, buffer, SetRow.of(buffer, trip, value)))
        results = rewrite([going, *(carry.following for carry in carries)], replace=slices)
        going, *following = redrawn(results, self._since, trip)
        carries = [
            carry._replace(following=new) for carry, new in zip(carries, following, strict=True)
        ]
        return While.around(self._since, going, carries).outputs

    def _dims_outside(self, value: SDVariable, carries: Sequence[Carry]) -> Sequence[Size]:
        """The dims of an inner value, read from its first trip, which is never computed."""
        if is_concrete(value.shape):
            return value.shape
        first = {carry.current: carry.initial for carry in carries}
        first |= {each.output: each.rows.sum(0).astype(each.rows.dtype) for each in self._iterators}
        return dims_of(rewrite([value], replace=first)[0])


def _with_length(rows: SDVariable, length: SDVariable) -> SDVariable:
    """`rows` cut, or filled up with zeros, to `length`."""
    if known_dims(length) == rows.shape[:1] != (None,):
        return rows
    missing = maximum(length - size(rows, 0), 0)
    return pad(rows[:length], [(0, missing), *[(0, 0)] * (rows.ndim - 1)])


def _follows_from_feeds(x: SDVariable) -> bool:
    """Whether constants, shapes and the user's placeholders settle a value."""
    for variable in sorted_variables([x], stop=lambda v: v._static):
        if variable._static:
            continue
        is_fed = variable.kind is VariableType.PLACEHOLDER and x.sd._names.lists(variable)
        if not is_fed and (variable.op is None or variable.op.pinned or variable.op.bodies):
            return False
    return True
