"""The loss and metrics over a data set, in inference mode."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from samediff.compiler.program import Program, Signature
from samediff.errors import SameDiffError
from samediff.graph import SDVariable, VariableType
from samediff.graph.surgery import latest
from samediff.training.data import examples_in, no_batches, open_data, read_batch, tied_to_rows
from samediff.training.metrics import Metric

if TYPE_CHECKING:
    from samediff.samediff import SameDiff

Metrics: TypeAlias = Metric | Iterable[Metric] | Mapping[str, Metric]

DEFAULT_BATCH_SIZE = 256


class Evaluator:
    """Scores a graph on some data, as often as it is called."""

    def __init__(self, sd: SameDiff, data: Any, metrics: Metrics, batch_size: int | None) -> None:
        self.sd, self.metrics = sd, _by_name(metrics)
        self.losses = tuple(sd._losses if self.metrics else sd._required_losses())
        self.pairs = {
            name: (latest(sd, m.prediction), latest(sd, m.labels))
            for name, m in self.metrics.items()
        }
        read = dict.fromkeys([*self.losses, *(x for pair in self.pairs.values() for x in pair)])
        self.computed = tuple(x for x in read if x.kind is not VariableType.PLACEHOLDER)
        self.placeholders = Signature(Program.of(list(read), training=False)).placeholders
        if batch_size is None:
            batch_size = usual_batch_size(self.placeholders, DEFAULT_BATCH_SIZE)
        config = sd._trainer.config
        self.data = open_data(sd, data, config.feeds if config else (), batch_size, shuffle=False)

    def __call__(self) -> dict[str, Any]:
        """The scores by name: each metric, and "loss" if the graph has one."""
        totals: dict[str, Any] = dict.fromkeys(self.metrics)
        loss_sum, examples = 0.0, 0
        for batch in self.data.batches(0):
            arrays = read_batch(self.sd, self.placeholders, batch)
            values = dict(zip(self.placeholders, arrays, strict=True))
            if self.computed:
                values |= zip(
                    self.computed, self.sd._run(values, self.computed, False), strict=True
                )
            rows = examples_in(self.placeholders, arrays)
            loss_sum += rows * sum(float(np.sum(values[x], dtype=float)) for x in self.losses)
            examples += rows
            for name, metric in self.metrics.items():
                prediction, labels = (np.asarray(values[x]) for x in self.pairs[name])
                totals[name] = metric.add(totals[name], prediction, labels)
        if not examples:
            raise no_batches("The data to evaluate")
        scores = {name: metric.result(totals[name]) for name, metric in self.metrics.items()}
        return {"loss": loss_sum / examples} | scores if self.losses else scores


def usual_batch_size(placeholders: Sequence[SDVariable], default: int) -> int | None:
    """The rows that the placeholders declare, or else `default`. None if they cannot be cut."""
    if tied_to_rows(placeholders) is not None:
        return None
    declared = (x.shape[0] for x in placeholders if x.shape)
    return next((dim for dim in declared if isinstance(dim, int)), default)


def _by_name(metrics: Metrics) -> dict[str, Metric]:
    is_single = isinstance(metrics, str) or not isinstance(metrics, Iterable)
    given: Any = [metrics] if is_single else metrics
    found = {}
    for name, metric in given.items() if isinstance(given, Mapping) else ((None, m) for m in given):
        if not isinstance(metric, Metric):
            raise SameDiffError(
                f"Expected a metric, like Accuracy('logits', 'y'), but got {metric!r}."
            )
        name = metric.name if name is None else name
        if name in found or name == "loss":
            raise SameDiffError(
                f"Two scores are named {name!r}. Pass the metrics as a dict, under other names."
            )
        found[name] = metric
    return found
