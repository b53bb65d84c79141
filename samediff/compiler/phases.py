"""Runs a program whose sizes are open: padded, and in phases where the host must learn a size.

Each phase is an ordinary program with fixed shapes. Besides feeds it takes the true sizes, and what
earlier phases left for it.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samediff.compiler.data_sizes import first_stops, past_stops
from samediff.compiler.padding.numbers import Numbers, as_value
from samediff.compiler.padding.sizes import (
    CannotPad,
    Impossible,
    Number,
    Size,
    Varying,
    equal,
    maximum,
    require,
)
from samediff.compiler.padding.values import Axis, Padded
from samediff.compiler.padding.walk import Values, Walk
from samediff.compiler.program import Described, Program, Signature, simplify, stand_in
from samediff.errors import SameDiffError
from samediff.graph import DynamicCustomOp, SDVariable, VariableType, cast, known_value, literal
from samediff.graph.context import deriving
from samediff.graph.rewrite import Variables, rewrite
from samediff.graph.traversal import fed_values, leaves, sorted_ops
from samediff.graph.types import INT32, INT64, INTEGERS, HostArray
from samediff.ops.array.joining import Concatenate
from samediff.runtime.cache import BoundedCache
from samediff.runtime.executable import Arguments, Executable, checked_outputs
from samediff.runtime.transfer import to_host

Point: TypeAlias = dict[int, int]  # the true size along each axis of the grid
Formula: TypeAlias = Callable[[Mapping[str, Size]], Size]
Prepare: TypeAlias = Callable[["Phase", Sequence[Any]], tuple[Executable, Arguments]]

_MOST_FOLLOWERS = 256


class OpenDims(NamedTuple):
    """The dims that are padded, by name: those with a range, and those that follow from them."""

    ranges: Mapping[str, range] = {}
    derived: Mapping[str, Formula] = {}


@dataclass
class RunSoFar:
    """What a run knows so far."""

    arrays: dict[SDVariable, Any]
    point: Point


class OpenProgram:
    """A signature's program, for the feeds that `examples` describe.

    `limits` has the position and the largest shape of each feed that is state. The last outputs are
    their new values.
    """

    def __init__(
        self,
        signature: Signature,
        examples: Sequence[Any],
        dims: OpenDims = OpenDims(),  # noqa: B008
        limits: Mapping[int, Sequence[int]] = {},
    ) -> None:
        self.walk, self.sources = Walk(), signature.program.sources
        self.lock = threading.RLock()  # phases share the walk
        self._sizes_fed: dict[int, SDVariable] = {}
        outputs = signature.program.outputs
        self.sd = outputs[0].sd
        with deriving(self.sd, "size"):
            sizes = {name: self.add_size(each, name) for name, each in dims.ranges.items()}
            self._axes = {k: v.axes[0] for k, v in sizes.items() if isinstance(v, Varying)}
            sizes |= {name: maximum(formula(sizes), 0) for name, formula in dims.derived.items()}
        self.sizes = sizes
        fed = set(signature.leaves)
        values = {leaf: Padded(leaf) for leaf in leaves(outputs) if leaf not in fed}
        for i, (leaf, example) in enumerate(zip(signature.leaves, examples, strict=True)):
            axes = [Axis.of(sizes.get(dim, dim)) for dim in example.shape]
            with deriving(self.sd, leaf.name, leaf.location):
                room = tuple(axis.room for axis in axes)
                x = literal(example) if i in signature.static else stand_in(leaf, room)
            values[leaf] = Padded(x, axes)
        self.states = {signature.leaves[i]: limit for i, limit in limits.items()}
        for leaf, op in self.appends(outputs).items():
            values[leaf].zeros = frozenset({op.axis % leaf.ndim})
        self.inputs = [values[leaf].array for leaf in signature.leaves]
        self.first = Phase(self, outputs, values, {})

    def add_size(self, values: range, name: str) -> Size:
        """A size that the host tells the device."""
        fed = self.sd._leaf(name, VariableType.PLACEHOLDER, INT32, ())
        self._sizes_fed[len(self.walk.grid.axes)] = fed
        return self.walk.grid.add(values, cast(fed, INT64), is_told=True)

    def appends(self, outputs: Variables) -> dict[SDVariable, Concatenate]:
        """The state whose new value is the old one and more. Its padding is kept at 0."""
        found = {}
        for leaf, y in zip(self.states, outputs[len(outputs) - len(self.states) :], strict=True):
            if isinstance(y.op, Concatenate) and y.op.args[0] is leaf:
                found[leaf] = y.op
        return found

    def point(self, sizes: Mapping[str, int]) -> Point:
        """Where on the grid a request with these true dims lies."""
        return {axis: sizes[name] for name, axis in self._axes.items()}

    def scalars(self, point: Point) -> dict[SDVariable, HostArray]:
        """The feeds that tell the device so."""
        return {self._sizes_fed[axis]: np.array(size, INT32) for axis, size in point.items()}

    def run(self, arrays: Sequence[Any], prepare: Prepare) -> list[HostArray]:
        """The outputs, if no dim is padded."""
        progress = RunSoFar(dict(zip(self.inputs, arrays, strict=True)), {})
        last = self.run_to_last(progress, prepare)
        executable, arguments = prepare(last, last.feeds(progress))
        outputs = checked_outputs(executable.run(arguments), executable.messages)
        return list(map(cut, outputs, last.shapes(progress.point, outputs)))

    def run_to_last(self, progress: RunSoFar, prepare: Prepare) -> Phase:
        """Runs each phase but the last, which it gives."""
        phase = self.first
        while phase.stops:
            executable, arguments = prepare(phase, phase.feeds(progress))
            outputs = checked_outputs(executable.start(arguments), executable.messages)
            phase = phase.advance(outputs, progress)
        if reason := phase.overflow(progress.point) or phase.violation(progress.point):
            raise SameDiffError(reason)
        return phase


class Phase:
    """As much of a program as can run before the host must look at a value.

    Attributes:
        path: The sizes, or their ranges, that led to it from the first phase.
        stops: The nodes that wait for that; none in the last phase.
        result_count: How many of the last phase's outputs are results. The sizes it counted follow.
        state: For each new state that the last phase gives, the input whose place it can take.
    """

    def __init__(
        self,
        whole: OpenProgram,
        outputs: Variables,
        values: Values,
        carried: Mapping[SDVariable, SDVariable],
        path: tuple[Hashable, ...] = (),
    ) -> None:
        self._whole, self._grid, self.path = whole, whole.walk.grid, path
        self._followers: BoundedCache[_Follower] = BoundedCache(_MOST_FOLLOWERS)
        with whole.lock, deriving(whole.sd, "padding", outputs[0].location):
            try:
                results = self._plan(outputs, dict(values), dict(carried), pads=True)
            except CannotPad:
                if not first_stops(outputs, pads=False)[0]:
                    raise
                results = self._plan(outputs, dict(values), dict(carried), pads=False)
            self.signature = Signature(Program(rewrite(results, replace=carried), whole.sources))
        self.examples = [Described(x.shape) for x in self.signature.placeholders]

    def feeds(self, progress: RunSoFar) -> list[Any]:
        """An array for each placeholder of its signature."""
        return [progress.arrays[x] for x in self.signature.placeholders]

    def violation(self, point: Point) -> str | None:
        """Why it cannot run at these sizes, if it cannot."""
        return self._first_failure(self.conditions, point)

    def overflow(self, point: Point) -> str | None:
        """Which state would outgrow its largest shape, if any would."""
        return self._first_failure(self._limits, point)

    def shapes(self, point: Point, outputs: Sequence[Any] = ()) -> list[tuple[int, ...]]:
        """The true shapes of the last phase's results and state, given the `outputs` of a run."""
        counts = outputs[self.result_count :]
        point = point | dict(zip(self.counted, map(int, counts), strict=False))
        known = functools.cache(
            lambda n: self._grid.at(n, point) if point.keys() >= {*getattr(n, "axes", ())} else -1
        )
        return [tuple(map(known, sizes)) for sizes in self._sizes]

    def advance(self, outputs: Sequence[Any], progress: RunSoFar) -> Phase:
        """Notes this phase's outputs, and gives the phase that they call for."""
        seen = to_host(outputs[: len(self.stops)])
        progress.arrays.update(zip(self._left, outputs[len(self.stops) :], strict=True))
        for is_exact in (False, True):
            ranges = [_ranges(each, is_exact) for each in seen]
            key = tuple(x.tobytes() if r is None else r for x, r in zip(seen, ranges, strict=True))
            follow = functools.partial(self._follower, seen, ranges, key)
            phase, axes = self._followers.get(key) or self._followers.fill(key, follow)
            if phase is not None:
                point = {a: seen[i].item(j) for a, (i, j) in axes.items()}
                if not (reason := phase.violation(progress.point | point)):
                    progress.point = progress.point | point
                    progress.arrays |= self._whole.scalars(point)
                    return phase
        raise SameDiffError(reason)

    def _follower(
        self, seen: Sequence[HostArray], ranges: Sequence[Sequence[range] | None], key: Hashable
    ) -> _Follower:
        whole, values, found = self._whole, dict(self._values), {}
        axes: dict[int, tuple[int, int]] = {}
        with whole.lock:
            for i, (op, value, own) in enumerate(zip(self.stops, seen, ranges, strict=True)):
                with deriving(op.sd, op.name, op.location):
                    if own is None:
                        found[op] = literal(value)
                        continue
                    sizes = [whole.add_size(each, op.name) for each in own]
                    axes |= {
                        n.axes[0]: (i, j) for j, n in enumerate(sizes) if isinstance(n, Varying)
                    }
                    entries = np.array(sizes, object).reshape(value.shape)
                    found[op] = _standing_for(as_value(entries, value.dtype), op, values)
            try:
                rest = simplify(past_stops(self._outputs, found))
                return _Follower(Phase(whole, rest, values, self._carried, (*self.path, key)), axes)
            except SameDiffError:
                if not axes:
                    raise
                return _Follower(None, {})  # exact sizes work, or fail with a plainer message

    def _plan(
        self, outputs: Variables, values: Values, carried: dict[SDVariable, SDVariable], pads: bool
    ) -> Variables:
        walk, grid = self._whole.walk, self._grid
        grid.conditions, grid.unchecked = {}, {}
        while True:  # a stop needs no run if shapes settle it
            appends = self._whole.appends(outputs).items()
            walk.growing = {op: self._whole.states[leaf][op.axis] for leaf, op in appends}
            self.stops, later = first_stops(outputs, pads)
            awaited = walk.follow([op.args[0] for op in self.stops], values)
            pairs = zip(self.stops, awaited, strict=True)
            settled = {op: _standing_for(x, op, values) for op, x in pairs if _is_settled(op, x)}
            if not settled:
                break
            outputs = simplify(past_stops(outputs, settled))
        self._outputs, self._values, self._carried = outputs, values, carried
        self.state: list[SDVariable | None] = []
        self._limits: dict[Number, str] = {}
        if self.stops:
            results = [*walk.checked([x.array for x in awaited]), *self._leave(later)]
        else:
            results = self._finish()
        self.conditions = grid.conditions
        return results

    def _leave(self, later: set[SDVariable]) -> Variables:
        """What the later phases read, so that they need not compute it again."""
        ops = sorted_ops(self._outputs)
        read = [*(x for op in ops if op.outputs[0] in later for x in op.args), *self._outputs]
        fed = fed_values(ops, self._values)
        early = [x for x in dict.fromkeys(read) if x in fed and x not in later]
        values = self._whole.walk.follow(early, self._values)
        numbers = [
            n for x in values for n in (x.entries.flat if isinstance(x, Numbers) else x.sizes)
        ]
        arrays = [x.array for x in values if not isinstance(x, Numbers)]
        arrays += [self._grid.axes[a].variable for a in self._grid.counted_in(numbers)]
        arrays = [
            x for x in dict.fromkeys(arrays) if x.op and not x._static and x not in self._carried
        ]
        self._left = [
            x.sd._leaf(x.name, VariableType.PLACEHOLDER, x.dtype, x.shape) for x in arrays
        ]
        self._carried.update(zip(arrays, self._left, strict=True))
        return arrays

    def _finish(self) -> list[SDVariable]:
        """The results, the sizes that the device counted, and the new state."""
        walk, states = self._whole.walk, self._whole.states
        values = [y.compact() for y in walk.follow(self._outputs, self._values)]
        count = self.result_count = len(values) - len(states)
        try:
            new = list(map(self._stored, states, values[count:]))
        except Impossible as error:
            raise SameDiffError(f"The {self._grid.asker} {error}.") from None
        self._sizes = [y.sizes for y in values]
        self.counted = self._grid.counted_in(n for sizes in self._sizes for n in sizes)
        counts = [self._grid.axes[a].variable for a in self.counted]
        return [*walk.checked([y.array for y in values[:count]]), *counts, *new]

    def _stored(self, leaf: SDVariable, y: Padded) -> SDVariable:
        """A state's new value, in the room of the old where that was padded."""
        old, grid = self._values[leaf], self._grid
        grid.asker = f"state {leaf.name!r}"
        for a, (size, limit) in enumerate(zip(y.sizes, self._whole.states[leaf], strict=True)):
            dim = f"axis {a}" + (f" ({leaf.shape[a]!r})" if isinstance(leaf.shape[a], str) else "")
            reason = f"would grow past {limit} along {dim}. Call reset_state, or widen the profile"
            if isinstance(leaf.shape[a], int):
                require(equal(size, limit), f"would change its fixed size along axis {a}")
            elif grid.counted_in([size]):
                require(size <= limit, reason)
            else:
                self._limits.setdefault(size <= limit, f"the {grid.asker} {reason}")
            if self._whole.walk.stays_in_room(old.axes[a], size, limit):
                y = y.resized(a, size, old.axes[a].room)
        new = y.filled(0, old.zeros).array
        self.state.append(old.array if old.array.shape == new.shape else None)
        return new

    def _first_failure(self, conditions: Mapping[Number, str], point: Point) -> str | None:
        for condition, reason in conditions.items():
            if not self._grid.at(condition, point):
                return f"{reason[0].upper()}{reason[1:]}."
        return None


class _Follower(NamedTuple):
    """The next phase, and for each of its new axes the stop and the entry that give the size."""

    phase: Phase | None
    axes: Mapping[int, tuple[int, int]]


def _is_settled(op: DynamicCustomOp, x: Padded) -> bool:
    return (
        known_value(x.array) is not None if x.is_plain else isinstance(x, Numbers) and not op.bodies
    )


def _standing_for(x: Padded, op: DynamicCustomOp, values: Values) -> SDVariable:
    """A variable of the unpadded program that has the value `x`."""
    if x.is_plain:
        return literal(known_value(x.array))
    leaf = op.sd._leaf(op.name, VariableType.PLACEHOLDER, op.args[0].dtype, op.args[0].shape)
    values[leaf] = x
    return leaf


def _ranges(sizes: HostArray, is_exact: bool) -> tuple[range, ...] | None:
    """The range that is compiled for each size: up to 8, 12, 16, 24, 32 and so on."""
    if is_exact or sizes.dtype not in INTEGERS:
        return None

    def around(size: int) -> range:
        if size <= 8:
            return range(1, 9) if size > 0 else range(size, size + 1)
        step = 1 << (size - 1).bit_length() - 2
        return range(start := (size - 1) // step * step + 1, start + step)

    return tuple(map(around, sizes.ravel().tolist()))


def cut(array: HostArray, shape: Sequence[int]) -> HostArray:
    """An array without its padding."""
    return array if array.shape == shape else array[tuple(map(slice, shape))].copy()
