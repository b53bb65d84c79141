"""The listeners that come with the library."""

import math
import re
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from samediff.errors import SameDiffError, first_line, suggest
from samediff.graph import SDVariable, VariableType
from samediff.graph.types import HostArray, as_int
from samediff.progress import progress_bar
from samediff.storage.atomic import PARTIAL_SUFFIX
from samediff.storage.container import PathLike, as_path, is_url
from samediff.training.averaging import copy_averages, restore_averages
from samediff.training.listener import Listener, Progress


class ProgressBar(Listener):
    """Shows progress and the latest scores, in a terminal or a notebook. `options` go to tqdm."""

    every = None

    def __init__(self, **options: Any) -> None:
        self._options = options

    def on_start(self, progress: Progress) -> None:
        epochs, batches = progress.last_epoch - progress.epoch, progress.batches
        total = None if batches is None else max(0, epochs * batches - progress.batch)
        defaults = {"total": total, "unit": "step", "disable": not _is_first_process(progress)}
        self._bar = progress_bar(**defaults | {"dynamic_ncols": True} | self._options)
        self._shown, self._scores = progress.step, dict[str, str]()

    def on_step(self, progress: Progress) -> None:
        if progress.step > self._shown:
            self._scores |= {name: f"{value:.4g}" for name, value in _scalars(progress).items()}
        epoch = progress.epoch + bool(progress.batch or not progress.history.loss)
        self._bar.set_description(f"epoch {epoch}/{progress.last_epoch}", refresh=False)
        self._bar.set_postfix(self._scores, refresh=False)
        self._bar.update(progress.step - self._shown)
        self._shown = progress.step

    def on_epoch(self, progress: Progress) -> None:
        self._scores |= {name: f"{value:.4g}" for name, value in _scalars(progress).items()}
        self.on_step(progress)

    def on_end(self, progress: Progress) -> None:
        self.on_step(progress)
        self._bar.close()


class EarlyStopping(Listener):
    """Stops after `patience` epochs without improvement, and restores the best epoch's weights.

    `monitor` is a key of `Progress.scores`; by default "validation/loss", or "loss" if there is no
    validation. An improvement must exceed `min_delta`. `maximize` overrides the metric's own
    direction. Afterwards `best` holds the best score and `best_epoch` its epoch, counted from 1.
    """

    def __init__(
        self,
        monitor: str | None = None,
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        maximize: bool | None = None,
        restore_best: bool = True,
    ) -> None:
        if not isinstance(min_delta, int | float) or not min_delta >= 0:
            raise SameDiffError(f"min_delta must be a number at least 0, but is {min_delta!r}.")
        self.monitor, self.patience = monitor, as_int(patience, "patience", 1)
        self.min_delta, self.maximize, self.restore_best = min_delta, maximize, restore_best
        self.best: float | None = None
        self.best_epoch: int | None = None
        self._weights: dict[SDVariable, HostArray] = {}
        self._averages: dict[SDVariable, HostArray] = {}

    def on_start(self, progress: Progress) -> None:
        self.best, self.best_epoch, self._waited = None, None, 0

    def on_epoch(self, progress: Progress) -> None:
        scores = _scalars(progress)
        name = self.monitor or ("validation/loss" if "validation/loss" in scores else "loss")
        if name not in scores:
            raise SameDiffError(f"There is no score {name!r} to monitor. {suggest(name, scores)}")
        maximize = name in progress._maximized if self.maximize is None else self.maximize
        score, sign = scores[name], 1 if maximize else -1
        self._waited += 1
        if not math.isnan(score) and (
            self.best is None or sign * (score - self.best) > self.min_delta
        ):
            self.best, self.best_epoch, self._waited = score, progress.epoch, 0
            if self.restore_best:
                self._weights = {x: x.value for x in progress.sd.variables(VariableType.VARIABLE)}
                self._averages = copy_averages(progress.sd._trainer)
        elif self._waited >= self.patience:
            progress.stop()

    def on_end(self, progress: Progress) -> None:
        weights, averages, self._weights, self._averages = self._weights, self._averages, {}, {}
        if progress.error is None:
            for variable, value in weights.items():
                variable.value = value
            restore_averages(progress.sd._trainer, averages)


class Checkpoints(Listener):
    """Saves the graph into `directory` and keeps the newest `keep` files, or all with None.

    It saves every so many steps, or epochs, or both; with neither, after each epoch.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        every_steps: int | None = None,
        every_epochs: int | None = None,
        keep: int | None = 3,
    ) -> None:
        self.directory = as_path(directory)
        self.every = None if every_steps is None else as_int(every_steps, "every_steps", 1)
        if every_epochs is None:
            self.every_epochs = 1 if every_steps is None else None
        else:
            self.every_epochs = as_int(every_epochs, "every_epochs", 1)
        self.keep = None if keep is None else as_int(keep, "keep", 1)

    def latest(self) -> Path | None:
        """The newest checkpoint in the directory, for `SameDiff.load`; None if there is none."""
        return next(reversed(self._files().values()), None)

    def on_start(self, progress: Progress) -> None:
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SameDiffError(f"Cannot make {self.directory}: {error.strerror}.") from error
        if max(self._files(), default=0) > progress.step:
            raise SameDiffError(
                f"{self.latest()} is from a later step than this graph's {progress.step}. Resume "
                "from it with SameDiff.load(checkpoints.latest()), or choose another directory."
            )
        self._finite = _unguarded_and_finite(progress)
        if _is_first_process(progress):
            for left_by_a_kill in self.directory.glob(f".step-*{PARTIAL_SUFFIX}"):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)

    def on_step(self, progress: Progress) -> None:
        if self.every is not None:
            self._save(progress)

    def on_epoch(self, progress: Progress) -> None:
        if self.every_epochs is not None and progress.epoch % self.every_epochs == 0:
            self._save(progress)

    def _save(self, progress: Progress) -> None:
        trainer = progress.sd._trainer
        trainer.gather()
        if ruined := self._finite - _unguarded_and_finite(progress):
            raise SameDiffError(
                f"At step {progress.step}, {min(ruined)!r} is no longer finite, so no checkpoint "
                "was written. Resume from the last one, with guard_gradients=True."
            )
        if _is_first_process(progress):
            progress.sd.save(self.directory / f"step-{progress.step:09}.samediff")
            for path in list(self._files().values())[: -self.keep] if self.keep else ():
                path.unlink(missing_ok=True)
        if trainer.placement.spans_processes:
            multihost_utils.sync_global_devices("checkpoint")

    def _files(self) -> dict[int, Path]:
        paths = self.directory.glob("step-*.samediff")
        matches = ((re.fullmatch(r"step-(\d+)", path.stem), path) for path in paths)
        return dict(sorted((int(match[1]), path) for match, path in matches if match))


class TensorBoard(Listener):
    """Writes scores into `directory` for TensorBoard. Needs the extra `tensorboard`.

    A URL such as "gs://bucket/logs" goes to TensorBoard's writer as it is.

    "step/loss" is written every `every` steps, and each of `Progress.scores` after each epoch.
    """

    def __init__(self, directory: PathLike, *, every: int | None = 100) -> None:
        try:
            from tensorboard.summary import Writer
        except ImportError as error:
            raise SameDiffError(
                "The TensorBoard listener needs a package: pip install tensorboard"
            ) from error
        self.directory = directory if is_url(directory) else as_path(directory)
        self._open = Writer
        self.every = None if every is None else as_int(every, "every", 1)

    def on_start(self, progress: Progress) -> None:
        try:
            self._writer = self._open(str(self.directory)) if _is_first_process(progress) else None
        except (OSError, ImportError) as error:  # a URL needs a package for its file system
            raise SameDiffError(
                f"Cannot write to {self.directory}: {first_line(error)}."
            ) from error

    def on_step(self, progress: Progress) -> None:
        if self._writer:
            self._writer.add_scalar("step/loss", progress.loss, progress.step)

    def on_epoch(self, progress: Progress) -> None:
        if self._writer:
            for name, value in _scalars(progress).items():
                self._writer.add_scalar(name, value, progress.step)
            self._writer.flush()

    def on_end(self, progress: Progress) -> None:
        if self._writer:
            self._writer.close()


def _unguarded_and_finite(progress: Progress) -> set[str]:
    """The finite variables, if the steps do not see to it that they stay so."""
    if progress.sd._trainer.settings.guard_gradients:
        return set()
    variables = progress.sd.variables(VariableType.VARIABLE)
    return {x.name for x in variables if np.isfinite(x.value).all()}


def _scalars(progress: Progress) -> dict[str, float]:
    return {name: float(value) for name, value in progress.scores.items() if np.ndim(value) == 0}


def _is_first_process(progress: Progress) -> bool:
    """Whether this process writes for the run that it takes part in."""
    return not progress.sd._trainer.placement.spans_processes or jax.process_index() == 0
