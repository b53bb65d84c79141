"""Streams data through a graph, and keeps a sample of what each layer is given."""

import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samediff.compiler.program import Program, Signature
from samediff.errors import SameDiffError
from samediff.graph import Shape
from samediff.graph.attributes import Structure
from samediff.graph.effects import current_effects
from samediff.graph.rewrite import Variables, transform
from samediff.graph.types import HostArray
from samediff.ops.linear import KeepsDType
from samediff.progress import progress_bar
from samediff.quantization.layers import WeightedProduct, changing
from samediff.training.data import no_batches, open_data, read_batch
from samediff.training.evaluation import usual_batch_size

_ROWS, _BATCH_SIZE = 512, 32


class Sample(Structure):
    """Rows that are drawn evenly from all that a layer has seen, in memory that does not grow."""

    def __init__(self) -> None:
        self.rows: HostArray = np.zeros((0, 0), np.float32)
        self.is_finite = True
        self._lots: HostArray = np.zeros(0)
        self._random, self._lock = np.random.default_rng(0), threading.Lock()

    @property
    def key(self) -> Hashable:
        return self

    def add(self, rows: Any, is_taken: Any) -> None:
        """Each row draws a lot, and those with the lowest stay."""
        if not is_taken:
            return
        with self._lock:
            rows = np.asarray(rows)
            self.is_finite &= bool(np.isfinite(rows).all())
            lots = np.concatenate([self._lots, self._random.random(len(rows))])
            kept, known = np.argsort(lots)[:_ROWS], len(self._lots)
            old, new = kept[kept < known], kept[kept >= known]
            earlier = self.rows[old].reshape(len(old), rows.shape[1])
            self.rows = np.concatenate([earlier, rows[new - known]])
            self._lots = lots[np.concatenate([old, new])]


class _Observe(KeepsDType, _registered=False):
    op_name = "observe"
    pinned = True
    sample: Sample
    axis: int

    def lower(self, x: jax.Array) -> jax.Array:
        rows = jnp.moveaxis(x, self.axis, -1).reshape(-1, x.shape[self.axis]).astype(jnp.float32)
        jax.debug.callback(self.sample.add, rows, current_effects().is_taken)
        return x

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [input_shapes[0]]


def sampled_inputs(
    outputs: Variables, layers: Sequence[WeightedProduct], data: Any, batch_size: int | None
) -> list[HostArray]:
    """For each layer, some rows of its input, with the summed axis last. It may have none."""

    def observed(layer: WeightedProduct, sample: Sample, args: Variables) -> Variables:
        seen = list(args)
        seen[1 - layer.place] = _Observe.of(
            args[1 - layer.place], sample=sample, axis=layer.summed[0]
        )
        return seen

    sd, samples = outputs[0].sd, {layer: Sample() for layer in layers}
    changes = {x.op: functools.partial(observed, x, sample) for x, sample in samples.items()}
    watched = tuple(transform(outputs, changing(changes)))
    placeholders = Signature(Program.of(list(outputs), training=False)).placeholders
    config, size = sd._trainer.config, batch_size or usual_batch_size(placeholders, _BATCH_SIZE)
    source = open_data(sd, data, config.feeds if config else (), size, shuffle=False)
    count = 0
    with progress_bar(
        source.batches(0), "Calibrating", source.length, False, unit="batch", delay=1
    ) as batches:
        for count, batch in enumerate(batches, 1):
            arrays = read_batch(sd, placeholders, batch)
            sd._run(dict(zip(placeholders, arrays, strict=True)), watched, False)
            jax.effects_barrier()
            for layer in (layer for layer, sample in samples.items() if not sample.is_finite):
                raise SameDiffError(
                    f"In batch {count} of the calibration data, the {layer.op} is given a NaN or "
                    "an infinity. Clean the data, or find the cause with sd.find_non_finite."
                )
    if not count:
        raise no_batches("The calibration data")
    return [sample.rows for sample in samples.values()]
