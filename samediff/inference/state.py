"""A context's state: arrays on the device that each run replaces."""

import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from samediff.compiler.phases import cut
from samediff.errors import SameDiffError, suggest
from samediff.graph.data import to_device
from samediff.graph.types import HostArray
from samediff.inference.errors import EngineError, ErrorCode
from samediff.inference.plan import Plan
from samediff.inference.profiles import InputSizes, Profile
from samediff.inference.resizing import Shapes, padded


class Held(NamedTuple):
    """An array with room to spare, and the shape of its real part."""

    array: Any
    shape: tuple[int, ...]

    def on_host(self) -> HostArray:
        """A copy of the real part."""
        return np.array(cut(np.asarray(self.array), self.shape))


class State:
    """What has no entry is as it was at the start. Hold the `lock` from reading to storing."""

    def __init__(self, plan: Plan) -> None:
        self.lock, self._plan = threading.RLock(), plan
        self._held: dict[str, Held] = {}
        placed = enumerate(plan.inputs.placeholders)
        self._positions = {x.name: i for i, x in placed if x.name in plan.states}

    def value(self, name: str, profile: Profile, weights: Mapping[str, HostArray]) -> HostArray:
        """A copy of one state."""
        with self.lock:
            held = self._held.get(self._known(name))
            return held.on_host() if held else np.array(self._initial(name, profile, weights, {}))

    def shapes(self, names: Collection[str], profile: Profile, others: InputSizes) -> InputSizes:
        """The shapes of those of these states that vary, beside inputs of `others` sizes."""
        inputs = self._plan.inputs
        dims = inputs.dims_of({k: v for k, v in others.items() if k not in names})
        return {
            name: (self._held.get(name) or self._initial(name, profile, {}, dims)).shape
            for name in names
            if name in inputs.dynamic
        }

    def reset(self, name: str | None) -> None:
        """Forgets one state, or all."""
        with self.lock:
            for each in self._positions if name is None else [self._known(name)]:
                self._held.pop(each, None)

    def completed(
        self, arrays: Sequence[Any], profile: Profile, weights: Mapping[str, HostArray]
    ) -> list[Any]:
        """The feeds, with the state in place of each None."""
        if any(held.array.is_deleted() for held in self._held.values()):
            message = "A run was interrupted while it replaced the state. Call reset_state."
            raise EngineError(message, ErrorCode.INVALID_STATE)
        arrays = list(arrays)
        for name, i in self._positions.items():
            arrays[i] = self._held.get(name) if arrays[i] is None else arrays[i]
        if any(x is None for x in arrays):
            dims = {
                dim: size
                for x, array in zip(self._plan.inputs.placeholders, arrays, strict=True)
                if array is not None
                for dim, size in zip(x.shape, array.shape, strict=False)
                if isinstance(dim, str)
            }
            for name, i in self._positions.items():
                if arrays[i] is None:
                    arrays[i] = self._initial(name, profile, weights, dims)
        return arrays

    def in_rooms(self, arrays: Sequence[Any], rooms: Shapes) -> list[Any]:
        """The feeds, with each state as an array of its own that a run may overwrite."""
        arrays = list(arrays)
        for i in self._positions.values():
            if isinstance(x := arrays[i], Held) and x.array.shape == rooms[i]:
                arrays[i] = x.array
            else:
                x = x.on_host() if isinstance(x, Held) else x
                arrays[i] = to_device(padded(x, rooms[i], np.zeros))
        return arrays

    def is_held(self, given: Sequence[Any], shapes: Shapes) -> bool:
        """Whether no state among the feeds is new or fed, and each has its shape among `shapes`."""
        states = (given[i] for i in self._positions.values())
        return [isinstance(x, Held) and x.shape for x in states] == list(shapes)

    def store(self, arrays: Sequence[Any], shapes: Shapes) -> None:
        """Keeps the new state."""
        self._held = dict(zip(self._positions, map(Held, arrays, shapes), strict=True))

    def restore(self, given: Sequence[Any], returned: Sequence[Any]) -> None:
        """After a failed run, which `returned` the old values of the arrays that it used up."""
        for (name, i), array in zip(self._positions.items(), returned, strict=True):
            if isinstance(old := given[i], Held) and old.array.is_deleted():
                self._held[name] = Held(array, old.shape)

    def _known(self, name: str) -> str:
        if name not in self._positions:
            hint = suggest(str(name), self._positions) or "Name it in build_engine(updates=...)."
            raise SameDiffError(f"The engine has no state {name!r}. {hint}")
        return name

    def _initial(
        self, name: str, profile: Profile, weights: Mapping[str, HostArray], dims: Mapping[Any, int]
    ) -> HostArray:
        if name in weights:
            return weights[name]
        x = self._plan.inputs.by_name[name]
        least: Any = profile[name].min if name in profile else x.shape
        return np.zeros(list(map(dims.get, x.shape, least)), x.dtype)
