"""The few calls of NVIDIA's driver that we need. Each works on the calling thread's stream."""

import ctypes
import functools
import importlib
from typing import Any

import jax
import numpy as np

from samediff.graph.device import current_device
from samediff.graph.types import HostArray
from samediff.runtime.device import is_nvidia

_THIS_THREADS_STREAM = 2  # to CUDA and to DLPack alike


class Driver:
    """libcuda, through NVIDIA's bindings. Other Python threads run during its calls."""

    def __init__(self, bindings: Any) -> None:
        self._cuda = bindings
        self._contexts: dict[Any, Any] = {}

    def select(self, device: Any) -> None:
        """Makes this thread work in the device's primary context, which is XLA's too."""
        if device not in self._contexts:
            (handle,) = self._call("cuDeviceGet", device.local_hardware_id)
            (self._contexts[device],) = self._call("cuDevicePrimaryCtxRetain", handle)
        self._call("cuCtxSetCurrent", self._contexts[device])

    def pinned_bytes(self, count: int) -> HostArray:
        """Host memory that any device can reach by itself. It lasts as long as the process."""
        (start,) = self._call("cuMemHostAlloc", count, self._cuda.CU_MEMHOSTALLOC_PORTABLE)
        return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(start))

    def follow(self, array: jax.Array) -> None:
        """Holds the stream back until XLA has computed `array`."""
        array.__dlpack__(stream=_THIS_THREADS_STREAM)  # type: ignore[call-arg]

    def copy(self, target: int, source: int, count: int) -> None:
        """Starts a copy of `count` bytes between two addresses, on the host or the device."""
        if count:
            self._call("cuMemcpyAsync", target, source, count, _THIS_THREADS_STREAM)

    def wait(self) -> None:
        """Returns once the stream is idle."""
        self._call("cuStreamSynchronize", _THIS_THREADS_STREAM)

    def try_loading(self, ptx: str) -> None:
        """Compiles code for the selected device."""
        (module,) = self._call("cuModuleLoadData", ptx.encode() + b"\0")
        self._call("cuModuleUnload", module)

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._cuda, function)(*arguments)
        if status:
            raise jax.errors.JaxRuntimeError(f"{function} gave {status.name}")
        return results


@functools.cache
def driver(device: Any) -> Driver | None:
    """The driver, if the device is an NVIDIA GPU. Without the bindings, JAX makes the copies."""
    try:
        return (
            Driver(importlib.import_module("cuda.bindings.driver")) if is_nvidia(device) else None
        )
    except ImportError:
        return None


def failure_to_load(ptx: str) -> str | None:
    """Why the default device's driver refuses this code, if it does."""
    if cuda := driver(device := current_device()):
        cuda.select(device)
        try:
            cuda.try_loading(ptx)
        except jax.errors.JaxRuntimeError as error:
            return str(error)
    return None
