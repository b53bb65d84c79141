"""A specialised program as a pure JAX function."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from samediff.compiler.transfer import to_host
from samediff.errors import SameDiffError
from samediff.graph import SDVariable
from samediff.graph.effects import FAULT, Cells, Effects, Watcher, collecting
from samediff.graph.evaluate import evaluate
from samediff.graph.rewrite import Variables


class Results(NamedTuple):
    """What a program gives."""

    outputs: list[jax.Array]
    state: Cells  # the running statistics after this evaluation, by name
    fault: jax.Array | None  # None if the program checks nothing

    @property
    def flat(self) -> list[jax.Array]:
        """The outputs, then any fault, for `checked_outputs`."""
        return self.outputs if self.fault is None else [*self.outputs, self.fault]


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


def checked_outputs(results: list[Any], messages: Sequence[str]) -> list[Any]:
    """The outputs among a program's flat results, which raises if one of its checks failed."""
    if not messages:
        return results
    *outputs, fault = results
    number, value = (fault if isinstance(fault, np.ndarray) else to_host([fault])[0]).tolist()
    if number:
        raise SameDiffError(failure_message(messages, number, value))
    return outputs


def failure_message(messages: Sequence[str], number: int, value: int) -> str:
    """What a fault's two numbers mean."""
    return messages[number - 1].replace("{}", str(value))
