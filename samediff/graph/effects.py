"""What a lowered program produces besides its outputs: new state, and the first failed check.

Both live in cells, which loops and branches carry along with their own values.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    from samediff.graph.op import DynamicCustomOp

FAULT = "#fault"

Cells = dict[str, jax.Array]
Watcher = Callable[["DynamicCustomOp", Sequence[Any], Sequence[jax.Array]], None]


class Fault(NamedTuple):
    """A check. If any of `bad` is true, `message` is raised with that entry of `values` in `{}`."""

    message: str
    bad: jax.Array
    values: jax.Array


@dataclass
class Effects:
    """The cells of one trace. An op leaves alone a cell that is not here."""

    cells: Cells = field(default_factory=dict)
    # The fault cell holds a message's number, counted from 1, and a value to put in it.
    messages: list[str] = field(default_factory=list)
    # Sees each node with its inputs and outputs, for debugging.
    watch: Watcher | None = None

    def check(self, node: object, fault: Fault) -> None:
        """Records `fault` if it occurs, unless another came before."""
        if fault.bad.size:
            self.messages.append(f"The {node} {fault.message}")
            number = jnp.where(fault.bad.any(), len(self.messages), 0)
            value = fault.values.ravel()[jnp.argmax(fault.bad.ravel())]
            self.record(jnp.stack([number, value.astype(number.dtype)]))

    def record(self, fault: jax.Array) -> None:
        """Keeps `fault` unless the cell holds one."""
        held = self.cells[FAULT]
        self.cells = {**self.cells, FAULT: jnp.where(held[0] == 0, fault, held)}

    def threading(self, function: Callable[..., Any]) -> Callable[..., tuple[Cells, Any]]:
        """`function` as a pure one, which takes the cells first and gives them back first."""

        def pure(cells: Cells, *args: Any) -> tuple[Cells, Any]:
            outer, self.cells = self.cells, cells
            try:
                result = function(*args)
                return self.cells, result
            finally:
                self.cells = outer

        return pure


class _Tracing(threading.local):
    effects: Effects | None = None


_tracing = _Tracing()


def current_effects() -> Effects:
    """The effects of the program being lowered."""
    return _tracing.effects or Effects()


@contextmanager
def collecting(effects: Effects) -> Iterator[None]:
    """Sends the effects of what is lowered in the block to `effects`."""
    outer, _tracing.effects = _tracing.effects, effects
    try:
        yield
    finally:
        _tracing.effects = outer
