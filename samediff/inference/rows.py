"""Where a value has the batch, and the numbers that follow from the batch's size."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import DynamicCustomOp, SDVariable, known_value
from samediff.graph.abstract import as_outputs
from samediff.graph.known import on_host
from samediff.graph.types import HostArray, concrete, element_count

# A size of 1 stretches to any, so it tells nothing.
FEWEST_ROWS = 2
_MOST_NUMBERS = 64


class MixesRows(SameDiffError):
    """Requests cannot share a batch, for this reason."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"Merging requests would change their results: {reason}. Leave merge_requests out."
        )


class Rows(NamedTuple):
    """The axis that grows with the batch. It may hold more per row, as [batch · time] does.

    Attributes:
        run: How many entries belong to one row before the next row's begin.
        is_uniform: Whether all entries are alike, so that any run would describe them.
    """

    axis: int
    run: int
    is_uniform: bool = False


class SizeNumbers(dict[SDVariable, HostArray]):
    """The value at every batch size, along a first axis, of each number that changes with it."""

    def __init__(self, largest: int) -> None:
        self.sizes = np.arange(FEWEST_ROWS, largest + 1)
        self._computed: dict[Hashable, list[HostArray]] = {}

    def add_shape(self, shape: SDVariable, x: SDVariable, rows: Rows) -> None:
        """Notes the dims of the batched `x`."""
        dims = np.tile(concrete(x.shape), (len(self.sizes), 1))
        dims[:, rows.axis] = dims[:, rows.axis] // self.sizes[-1] * self.sizes
        self._note(shape, dims)

    def can_follow(self, op: DynamicCustomOp) -> bool:
        """Whether the node is arithmetic on a few such numbers and constants."""
        is_small = all((element_count(y.shape) or 0) <= _MOST_NUMBERS for y in op.outputs)
        is_sized = any(op.args[i] in self for i in op.static_inputs())
        return op.outputs[0]._static and is_small and not is_sized

    def follow(self, op: DynamicCustomOp) -> None:
        """Computes the node for all sizes at once."""
        inputs: list[Any] = [self[x] if x in self else known_value(x) for x in op.args]
        axes, static = [0 if x in self else None for x in op.args], op.static_inputs()

        def run(*arrays: Any) -> Sequence[Any]:
            given = (
                inputs[i] if i in static else jax.numpy.asarray(x) for i, x in enumerate(arrays)
            )
            return as_outputs(op.lower(*given))

        key = op.key, *axes, *((x.dtype, x.shape, x.tobytes()) for x in inputs)
        if key not in self._computed:
            with on_host(), jax.enable_x64(True):
                self._computed[key] = list(map(np.asarray, jax.vmap(run, axes)(*inputs)))
        for y, values in zip(op.outputs, self._computed[key], strict=True):
            self._note(y, values.astype(y.dtype))

    def growing_entries(self, x: SDVariable) -> list[int] | None:
        """The entries that are a multiple of the batch size; None unless the rest are fixed."""
        values = self[x].reshape(len(self.sizes), -1)
        varies = (values != values[0]).any(0)
        multiples = self.sizes[:, None] * (values[0] // FEWEST_ROWS)
        is_plain = (values == multiples)[:, varies].all() and (values[0, varies] > 0).all()
        return np.flatnonzero(varies).tolist() if is_plain else None

    def _note(self, x: SDVariable, values: HostArray) -> None:
        if (values != values[0]).any():
            self[x] = values
