"""An engine's weights, folded and on the device, shared by all of its executables."""

import threading
from collections.abc import Hashable, Mapping, Sequence

import jax
import numpy as np

from samediff.compiler.passes.constants import compute_fixed
from samediff.graph import SDVariable, VariableType
from samediff.graph.data import to_device
from samediff.graph.traversal import sorted_variables
from samediff.graph.types import HostArray


class Weights:
    """One set of values. A refit makes a new set, so a request never sees half of each."""

    def __init__(self, values: Mapping[str, HostArray]) -> None:
        self.values, self._lock = values, threading.Lock()
        self._on_device: dict[Hashable, jax.Array] = {}

    def fold(self, variable: SDVariable) -> HostArray:
        """The value of something that is computed from the weights alone."""
        return compute_fixed(variable, self._read)

    def folded_on_device(self, variables: Sequence[SDVariable]) -> list[jax.Array]:
        """As `fold`. What another executable folded in the same way is not held twice."""
        keys = [_recipe(variable) for variable in variables]
        for key, variable in zip(keys, variables, strict=True):
            with self._lock:
                if key not in self._on_device:
                    self._on_device[key] = to_device(self.fold(variable))
        return [self._on_device[key] for key in keys]

    def _read(self, leaf: SDVariable) -> HostArray:
        return (
            self.values[leaf.name]
            if leaf.kind is VariableType.VARIABLE
            else np.asarray(leaf._stored())
        )


def _recipe(variable: SDVariable) -> Hashable:
    number = {v: i for i, v in enumerate(sorted_variables([variable]))}

    def step(v: SDVariable) -> Hashable:
        if v.op is not None:
            return v.op.key, v._index, *(number[arg] for arg in v.op.args)
        # Constants need not have names of their own, but all stand-ins for one share its array.
        return v.name if v.kind is VariableType.VARIABLE else id(v._array)

    return tuple(map(step, number))
