"""Compiled: XLA's executable, and the one way to run it."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax

from samediff.compiler.device import on_gpu
from samediff.compiler.transfer import Stage, to_host
from samediff.graph.types import HostArray


class Compiled:
    """Any thread may run it, whatever JAX's setting for 64-bit types."""

    def __init__(self, xla: jax.stages.Compiled) -> None:
        self.xla = xla
        self._is_wide = any(each.dtype.itemsize == 8 for each in jax.tree.leaves(xla.args_info))
        # When threads start one CUDA graph at once, about 1 run in 30,000 gives wrong results.
        self._starting = threading.RLock() if on_gpu() else contextlib.nullcontext()
        self._free_stages: list[Stage] = []

    def __call__(self, *arguments: Any) -> Any:
        """Starts a run, and gives its results on the device."""
        with self._starting:
            if not self._is_wide:
                return self.xla(*arguments)
            with jax.enable_x64(True):
                return self.xla(*arguments)

    def run(self, arguments: Sequence[Any]) -> list[HostArray]:
        """Runs a program that gives a list of arrays, and waits for those on the host."""
        try:
            stage = self._free_stages.pop()
        except IndexError:
            stage = Stage()
        results = to_host(self(*stage.load(arguments)))
        self._free_stages.append(stage)  # not after an error, when the run may be reading it still
        return results

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """The device memory that a run needs besides its arguments and results."""
        analysis: Any = self.xla.memory_analysis()
        return int(analysis.temp_size_in_bytes)
