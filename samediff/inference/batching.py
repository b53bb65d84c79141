"""Serves any batch size with a few executables, by padding each request and cutting its result."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from samediff.errors import SameDiffError, suggest
from samediff.graph.data import AnyArray
from samediff.inference.independence import output_batch_axes
from samediff.inference.plan import Plan
from samediff.inference.profiles import Setting


class Batching:
    """Where an engine's batch dim is, and the sizes that are compiled for each profile."""

    def __init__(self, plan: Plan, dim: str) -> None:
        fed = [x for x in plan.signature.placeholders if x.name not in plan.inputs.shape_inputs]
        self.input_axes = {x.name: x.shape.index(dim) for x in fed if dim in x.shape}
        if not self.input_axes:
            names = {each for x in fed for each in x.shape if isinstance(each, str)}
            raise SameDiffError(
                f"No input has a dim named {dim!r}. {suggest(str(dim), sorted(names))}"
            )
        if plan.settings.profiles is None:
            raise SameDiffError("batch_dim needs profiles, which give the range of batch sizes.")
        self._axis_by_position = [self.input_axes.get(x.name) for x in plan.signature.placeholders]
        self.sizes = []
        for profile in plan.profiles:
            least, usual, most = (
                self.size_of({k: v[i] for k, v in profile.items()}) for i in range(3)
            )
            powers = (1 << n for n in range(most.bit_length()))
            self.sizes.append(sorted({usual, most, *(size for size in powers if least <= size)}))
        usual_setting = {name: bounds.opt for name, bounds in plan.profiles[0].items()}
        self.output_axes = output_batch_axes(
            plan, self.input_axes, lambda n: self.resized(usual_setting, n)
        )

    def size_of(self, setting: Setting) -> int:
        """The batch size of a setting."""
        return int(max(setting[name][axis] for name, axis in self.input_axes.items()))

    def resized(self, setting: Setting, size: int) -> Setting:
        """`setting` with another batch size."""
        axes = self.input_axes
        return {
            k: (*v[: axes[k]], size, *v[axes[k] + 1 :]) if k in axes else v
            for k, v in setting.items()
        }

    def compiled_size(self, profile: int, size: int) -> int:
        """The smallest compiled size that holds `size` rows."""
        return next(each for each in self.sizes[profile] if each >= size)

    def pad(self, arrays: Sequence[AnyArray], size: int) -> list[AnyArray]:
        """The feeds with their last row repeated, which is valid wherever the request is."""
        return [
            x if axis is None else _padded(x, axis, size)
            for x, axis in zip(arrays, self._axis_by_position, strict=True)
        ]

    def cut(self, results: Sequence[Any], size: int) -> list[Any]:
        """The outputs without the rows that padding added."""
        pairs = zip(results, self.output_axes, strict=True)
        return [y if axis is None else _first_rows(y, axis, size) for y, axis in pairs]


def _padded(x: AnyArray, axis: int, size: int) -> AnyArray:
    widths = [(0, size - x.shape[axis] if a == axis else 0) for a in range(x.ndim)]
    return np.pad(np.asarray(x), widths, "edge" if x.size else "constant")


def _first_rows(y: Any, axis: int, size: int) -> Any:
    rows = np.asarray(y)[(slice(None),) * axis + (slice(size),)]
    if isinstance(y, np.ndarray):
        return rows
    with jax.enable_x64(True):  # slicing on the device would compile for each size
        return jax.device_put(rows)
