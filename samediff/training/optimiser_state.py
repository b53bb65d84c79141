"""The optimiser's state, kept slot by slot so that it outlives changes to what is trained."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from samediff.compiler import CompilerOptions, xla
from samediff.errors import SameDiffError
from samediff.graph import SDVariable, VariableType
from samediff.graph.data import AnyArray
from samediff.graph.graph import Graph
from samediff.graph.types import HostArray
from samediff.runtime.executable import Arguments, Results
from samediff.storage.container import Tensors
from samediff.storage.documents import typed
from samediff.storage.graphs import unused_name
from samediff.training.config import TrainingConfig
from samediff.training.optimiser import AVERAGE, Optimiser, Slot
from samediff.training.packing import Packing
from samediff.training.placement import Placement, gather
from samediff.training.update_rule import is_setting


class OptimiserState:
    """`arrays` is the state in use, packed. That of other slots, such as frozen ones, waits."""

    def __init__(self) -> None:
        self.arrays: list[jax.Array] = []
        self.packing = Packing()
        self._slots: list[Slot] = []
        self._waiting: dict[Slot, AnyArray] = {}
        self._trained: dict[SDVariable, None] = {}  # every variable that it has served

    def entries(self) -> dict[Slot, AnyArray]:
        """All that it holds."""
        return self._waiting | dict(zip(self._slots, self.packing.unpack(self.arrays), strict=True))

    def averages(self) -> dict[SDVariable, AnyArray]:
        """The moving average of each weight that has one, unless it is now a constant or ruled."""
        return {
            x: array
            for (path, x), array in self.entries().items()
            if path == AVERAGE and x is not None
            if x.kind is VariableType.VARIABLE and x not in x.sd._updates
        }

    def with_averages(self, averages: Mapping[SDVariable, AnyArray]) -> Self:
        """The same state, with other values for those of these averages that it still holds."""
        result, given = type(self)(), {Slot(AVERAGE, x): each for x, each in averages.items()}
        result._waiting = {slot: given.get(slot, array) for slot, array in self.entries().items()}
        result._trained = self._trained
        return result

    def arrange(
        self,
        optimiser: Optimiser,
        variables: Sequence[SDVariable],
        placement: Placement,
        options: CompilerOptions,
    ) -> Self:
        """A state whose `arrays` suit `optimiser`. Only slots that are new start afresh."""
        entries, types = self.entries(), optimiser.types
        shardings = [placement.state_sharding(each.shape) for each in types]
        found = {}
        for i, slot in enumerate(optimiser.slots):
            old = entries.pop(slot, None)
            if old is not None and (old.shape, old.dtype) == (types[i].shape, types[i].dtype):
                found[i] = placement.put(old, shardings[i])
        if new := [i for i in range(len(types)) if i not in found]:

            def initial(arguments: Arguments) -> Results:
                names = (x.name for x in variables)
                state = optimiser.initial(dict(zip(names, arguments.weights, strict=True)))
                return Results([state[i] for i in new])

            arguments, layout = (
                Arguments((), placement.read(variables)),
                Results([shardings[i] for i in new]),
            )
            executable = xla.lower(initial, arguments, placement.target, options, layout).compile()
            found |= zip(new, executable.start(arguments).outputs, strict=True)
        result = type(self)()
        result.packing, result._slots = Packing.of(types, placement), optimiser.slots
        result.arrays = result.packing.pack([found[i] for i in range(len(types))])
        result._waiting, result._trained = entries, self._trained | dict.fromkeys(variables)
        return result

    def forget_dropped(self) -> None:
        """Frees the state of the variables that are no longer in their graph."""
        self._trained = {x: None for x in self._trained if x.sd._names.lists(x)}
        kept = {None, *self._trained}
        self._keep(lambda slot: slot.variable in kept)

    def forget_settings(self) -> None:
        """Drops the arguments that an optimiser keeps in its state, so that a new one's count."""
        self._keep(lambda slot: not is_setting(slot.path))

    def on_host(self) -> Self:
        """The same state, gathered from the devices."""
        result = type(self)()
        result._waiting = {slot: gather(array) for slot, array in self.entries().items()}
        result._trained = self._trained
        return result

    def check_suits(self, config: TrainingConfig) -> None:
        """Raises unless the config's optimiser has exactly the slots that this holds."""
        if not (held := set(self.entries())) or not self._trained:
            return
        slots = held, Optimiser(config, list(self._trained)).slots
        held, wanted = ({slot for slot in each if not is_setting(slot.path)} for each in slots)
        wanted -= {slot for slot in wanted - held if slot.path == AVERAGE}  # these may start late
        if held > wanted and all(slot.path == AVERAGE for slot in held - wanted):
            raise SameDiffError(
                "The graph holds averaged weights, which this config would leave behind. Give it "
                "the ema= that the graph was trained with, or pass resume=False to start afresh."
            )
        if held != wanted:
            raise SameDiffError(
                "The graph holds the state of another optimiser. Only in that state: "
                f"{_paths(held - wanted)}. Only in this config's: {_paths(wanted - held)}. Give "
                "the config that it was trained with, or start the optimiser afresh with "
                "set_training_config(config, resume=False)."
            )

    def encode(self, sd: Graph, tensors: dict[str, HostArray]) -> dict[str, Any]:
        """Its document. The arrays are added to `tensors`."""
        slots = []
        for (path, variable), array in self.entries().items():
            tensors[name := unused_name(tensors, sd)] = gather(array)
            slots.append([path, None if variable is None else variable.name, name])
        return {"variables": [x.name for x in self._trained], "slots": slots}

    @classmethod
    def decode(cls, sd: Graph, document: dict[str, Any], tensors: Tensors) -> Self:
        """Undoes `encode`."""
        result = cls()
        result._trained = dict.fromkeys(sd[name] for name in typed(document["variables"], list))
        for path, name, tensor in document["slots"]:
            slot = Slot(typed(path, str), None if name is None else sd[name])
            result._waiting[slot] = tensors[tensor]
        result._share_out_tally()
        return result

    def _keep(self, is_kept: Callable[[Slot], bool]) -> None:
        self._waiting = {slot: array for slot, array in self.entries().items() if is_kept(slot)}
        self._slots, self.arrays, self.packing = [], [], Packing()

    def _share_out_tally(self) -> None:
        """Format version 1 has one tally of accumulated steps for all variables, without losses."""
        shared = [Slot(f".accumulator.{name}", None) for name in ("steps", "examples")]
        if counts := [self._waiting.pop(slot) for slot in shared if slot in self._waiting]:
            for x in self._trained:
                self._waiting[Slot(".accumulator.tallies[*]", x)] = np.array(
                    [*counts, 0], "float32"
                )


def _paths(slots: set[Slot]) -> str:
    return ", ".join(sorted({slot.path for slot in slots})[:6]) or "nothing"
