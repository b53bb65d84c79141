"""Moves a run's arrays between the host and the device.

JAX hands each copy to other threads and sleeps until they report, which adds about 0.6 ms to a
request. So on an NVIDIA GPU the caller's own thread asks the driver.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from samediff.graph.data import to_device
from samediff.graph.device import current_device
from samediff.graph.types import NARROW, HostArray
from samediff.runtime.cuda import Driver, driver

# A larger feed takes long enough to copy that keeping device memory for it gains little.
_LARGEST_STAGED_BYTES = 8 << 20
# Results that fit in pinned memory can be asked for before the run has ended.
_PINNED_BYTES, _ALIGNMENT = 2 << 20, 64
_idle_pinned: list[HostArray] = []


def wait_for(results: Sequence[jax.Array]) -> None:
    """Returns once a program has computed its results."""
    if (cuda := _following(results)) is None:
        jax.block_until_ready(results)
    else:
        cuda.wait()


def to_host(results: Sequence[jax.Array]) -> list[HostArray]:
    """Waits for a program's results, and gives them as arrays that the caller owns."""
    if (cuda := _following(results)) is None:
        return [np.array(result) for result in results]
    pinned = _take_pinned(cuda)
    views = _views(pinned, results)
    if views is None:  # a copy into ordinary memory would wait for the device inside the driver
        cuda.wait()
    targets = views or [np.empty(result.shape, result.dtype) for result in results]
    for target, result in zip(targets, results, strict=True):
        cuda.copy(target.ctypes.data, result.unsafe_buffer_pointer(), target.nbytes)
    cuda.wait()
    arrays = [view.copy() for view in views] if views else targets
    _idle_pinned.append(pinned)
    return arrays


class _Slot(NamedTuple):
    array: jax.Array
    device: Any
    address: int

    @classmethod
    def like(cls, x: HostArray) -> Self:
        array = to_device(np.zeros(x.shape, x.dtype)).block_until_ready()
        return cls(array, array.device, array.unsafe_buffer_pointer())


class StagingArea:
    """Device memory that one program's NumPy arguments are copied into, run after run."""

    def __init__(self) -> None:
        self._slots: dict[int, _Slot] = {}

    def load(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """The arguments with small host arrays on the device. The last run must have ended."""
        if (cuda := driver(current_device())) is None:
            return arguments
        staged, sources = list(arguments), []
        for i, x in enumerate(arguments):
            if (
                type(x) is np.ndarray
                and x.dtype not in NARROW
                and x.nbytes <= _LARGEST_STAGED_BYTES
            ):
                slot = self._slots.get(i) or self._slots.setdefault(i, _Slot.like(x))
                staged[i] = slot.array
                sources.append(np.ascontiguousarray(x))
                cuda.select(slot.device)
                cuda.copy(slot.address, sources[-1].ctypes.data, x.nbytes)
        if sources:
            cuda.wait()
        return staged


def _following(results: Sequence[jax.Array]) -> Driver | None:
    """The driver, with its stream behind `results`; None unless they are on one NVIDIA GPU."""
    device, *others = results[0].devices()
    if others or (cuda := driver(device)) is None:
        return None
    if any(result.dtype in NARROW for result in results):  # which the device may pack
        return None
    cuda.select(device)
    for result in results:
        cuda.follow(result)
    return cuda


def _take_pinned(cuda: Driver) -> HostArray:
    try:
        return _idle_pinned.pop()
    except IndexError:
        return cuda.pinned_bytes(_PINNED_BYTES)


def _views(memory: HostArray, like: Sequence[jax.Array]) -> list[HostArray] | None:
    """Arrays of the same types, side by side in `memory`; None if they do not fit."""
    views: list[HostArray] = []
    start = 0
    for array in like:
        if start + array.nbytes > len(memory):
            return None
        views.append(np.ndarray(array.shape, array.dtype, memory, start))
        start += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
    return views
