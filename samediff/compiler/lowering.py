"""A specialised program as a pure JAX function."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import SDVariable
from samediff.graph.effects import FAULT, Cells, Effects, Watcher, collecting
from samediff.graph.evaluate import evaluate
from samediff.graph.rewrite import Variables


class Results(NamedTuple):
    """What a program gives."""

    outputs: list[jax.Array]
    state: Cells  # the running statistics after this evaluation, by name
    fault: jax.Array | None  # for `raise_fault`; None if the program checks nothing


class Lowering:
    """Traces `outputs`, and remembers the messages of the checks among them."""

    def __init__(
        self, outputs: Variables, checks: bool = True, watch: Watcher | None = None
    ) -> None:
        self.outputs, self.checks, self.watch = outputs, checks, watch
        self.messages: list[str] = []

    def __call__(self, values: Mapping[SDVariable, Any], state: Cells | None = None) -> Results:
        """The results for one value per leaf. Only the statistics in `state` are updated."""
        effects = Effects(dict(state or {}), self.messages, self.watch)
        if self.checks:
            effects.cells[FAULT] = jnp.zeros(2, jnp.int64)
        with collecting(effects):
            outputs = evaluate(self.outputs, values)
        fault = effects.cells.pop(FAULT, None)
        return Results(outputs, effects.cells, fault if self.messages else None)


def raise_fault(fault: jax.Array | None, messages: Sequence[str]) -> None:
    """Waits for the checks, and raises if one failed."""
    if fault is not None:
        number, value = np.asarray(fault).tolist()
        if number:
            raise SameDiffError(messages[number - 1].replace("{}", str(value)))
