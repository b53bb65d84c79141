"""Runs training steps. The state stays on the device, and no step waits for the host."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from samediff.compiler.cache import BoundedCache
from samediff.compiler.lowering import raise_fault
from samediff.errors import SameDiffError
from samediff.graph.feeds import read_feeds
from samediff.graph.types import as_int
from samediff.graph.variable import Feeds
from samediff.training.config import TrainingConfig
from samediff.training.history import History
from samediff.training.step import Objective, State, Step

if TYPE_CHECKING:
    from samediff.samediff import SameDiff

STEP_STREAM, SHUFFLE_STREAM = 1, 2


class Trainer:
    """A graph's optimiser state and compiled steps."""

    def __init__(self, sd: SameDiff, config: TrainingConfig) -> None:
        if not isinstance(config, TrainingConfig):
            raise SameDiffError(f"Expected a TrainingConfig, but got {config!r}.")
        self.sd, self.config = sd, config
        self.steps = self.epochs = 0
        self._optimizer_state: Any = None
        self._optimised: list[str] = []
        self.forget_programs()

    def forget_programs(self) -> None:
        """Drops what was compiled, after a change to the graph."""
        self._objective: Objective | None = None
        self._steps: BoundedCache[Step] = BoundedCache(self.sd.compiler_options.cache_size)

    @property
    def objective(self) -> Objective:
        """What is being minimised."""
        self._objective = self._objective or Objective(self.sd._required_losses())
        return self._objective

    def step(self, feeds: Feeds | None) -> jax.Array:
        """Makes one update, and gives the loss before it."""
        arrays = read_feeds(self.sd, self.objective.signature.placeholders, feeds)
        # The step may run after this returns, when the caller is free to overwrite its arrays.
        loss, check = self._launch([x.copy() if isinstance(x, np.ndarray) else x for x in arrays])
        raise_fault(*check)
        return loss

    def fit(self, data: Feeds, epochs: int, batch_size: int | None, shuffle: bool) -> History:
        """See `SameDiff.fit`."""
        columns = [
            np.asarray(x) for x in read_feeds(self.sd, self.objective.signature.placeholders, data)
        ]
        lengths = {len(column) if column.ndim else 0 for column in columns}
        if len(lengths) != 1 or not (count := lengths.pop()):
            raise SameDiffError("The arrays must have the same number of rows, and at least one.")
        size = count if batch_size is None else as_int(batch_size, "batch_size", 1)
        history = History()
        for _ in range(as_int(epochs, "epochs", 0)):
            rng = np.random.default_rng(self.sd._entropy_for(SHUFFLE_STREAM, self.epochs))
            batches = np.split(
                rng.permutation(count) if shuffle else np.arange(count), range(size, count, size)
            )
            launched = [self._launch([column[rows] for column in columns]) for rows in batches]
            for _, check in launched:
                raise_fault(*check)
            losses = jax.device_get([loss for loss, _ in launched])
            history.loss.append(float(np.average(losses, weights=[len(rows) for rows in batches])))
            self.epochs += 1
        return history

    def _launch(self, arrays: list[Any]) -> tuple[jax.Array, tuple[Any, list[str]]]:
        objective, sd = self.objective, self.sd
        weights = {name: x._on_device() for name, x in objective.weights.items()}
        statistics = {name: x._on_device() for name, x in objective.statistics.items()}
        with jax.enable_x64(True):
            if self._optimised != list(weights):
                self._optimizer_state, self._optimised = (
                    self.config.optimizer.init(weights),
                    list(weights),
                )
            state = State(weights, statistics, self._optimizer_state)
            step = self._steps.fill(
                objective.signature.key(arrays),
                lambda: Step(objective, self.config, sd.compiler_options, state, arrays),
            )
            fixed = [x._on_device() for x in step.fixed]
            state, loss, fault = step.compiled(
                state, fixed, arrays, sd._entropy_for(STEP_STREAM, self.steps)
            )
        for name, array in (state.weights | state.statistics).items():
            sd[name]._array = array
        self._optimizer_state = state.optimizer
        self.steps += 1
        return loss, (fault, step.messages)
