"""A data set kept on the accelerator, so that one call can gather and run many batches."""

from collections.abc import Collection, Iterator

import jax
import numpy as np

from samediff.graph import SDVariable
from samediff.graph.data import to_device
from samediff.graph.feeds import read_feeds
from samediff.training.data import Table
from samediff.training.step import IDLE, chunking_for
from samediff.training.trainer import Trainer

# Beyond either limit, data is sent batch by batch. The second bounds the host's staging copy.
SHARE_OF_FREE_MEMORY, LARGEST_UPLOAD = 0.25, 2**32


def free_memory() -> int | None:
    """The bytes free on the accelerator; None on a CPU, where a copy of the data gains nothing."""
    device = jax.local_devices()[0]
    if device.platform == "cpu" or not (stats := device.memory_stats()):
        return None
    return int(stats.get("bytes_limit", 0) - stats.get("bytes_in_use", 0))


def fits(table: Table, trainer: Trainer) -> bool:
    """Whether to keep the table on the device."""
    free = free_memory()
    if free is None or trainer.placement.is_spread or trainer.objective.signature.static:
        return False
    needed = sum(
        column.size * x.dtype.itemsize
        for x, column in table.columns.items()
        if isinstance(column, np.ndarray) or column.dtype != x.dtype
    )
    return needed <= min(SHARE_OF_FREE_MEMORY * free, LARGEST_UPLOAD)


class Resident:
    """Launches a table's batches by their row numbers. No call runs past a multiple of a period."""

    def __init__(self, table: Table, trainer: Trainer, periods: Collection[int]) -> None:
        self.table, self.trainer, self.periods = table, trainer, periods
        self.columns: dict[SDVariable, jax.Array] = {}

    def launches(self, epoch: int, skip: int, steps: int) -> Iterator[int]:
        """Makes an epoch's calls from batch `skip` and step `steps`, yielding the steps of each."""
        table, trainer = self.table, self.trainer
        order, start = table.order(epoch), skip * table.size
        span = min([table.count // table.size, *self.periods])
        planned = None
        while start < table.count:
            size, feeds = min(table.size, table.count - start), self._feeds()
            batch = [jax.ShapeDtypeStruct((size, *x.shape[1:])[: x.ndim], x.dtype) for x in feeds]
            program = trainer.program_for(batch)
            if program is not planned:
                planned = program
                length, unroll = chunking_for(program, span if size == table.size else 1)
            limits = [period - steps % period for period in self.periods]
            count = min(length, (table.count - start) // size, *limits)
            rows = np.full((length, size), IDLE, order.dtype)
            rows[:count] = order[start : start + count * size].reshape(count, size)
            trainer.launch(program, feeds, rows, unroll)
            start, steps = start + count * size, steps + count
            yield count

    def _feeds(self) -> list[jax.Array]:
        placeholders = self.trainer.objective.signature.placeholders
        for x in placeholders:
            if x not in self.table.columns:
                read_feeds(self.table.sd, [x], {})  # raises the usual error for a missing feed
            if x not in self.columns:
                self.columns[x] = to_device(self.table.whole(x))
        return [self.columns[x] for x in placeholders]
