"""Brings results from a GPU to the host quickly."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import SingleDeviceSharding

from samediff.compiler import CompilerOptions
from samediff.compiler.device import on_gpu
from samediff.compiler.xla import compile_function

_MOST_PINNED_BYTES = 64 << 20
_POLL_SECONDS = 0.001


def host_copier(compiled: jax.stages.Compiled) -> Callable[..., Any] | None:
    """A program that copies the results of `compiled` into pinned host memory, where that helps.

    It is queued behind the run, while reading a device array starts only once the run has ended.
    """
    results = jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype), compiled.out_info)
    sizes = [y.size * y.dtype.itemsize for y in jax.tree.leaves(results)]
    if not on_gpu() or sum(sizes) > _MOST_PINNED_BYTES or not all(sizes):
        return None
    pinned = SingleDeviceSharding(jax.local_devices()[0], memory_kind="pinned_host")
    options = CompilerOptions(tune_xla=False)
    copy = compile_function(
        lambda *ys: jax.device_put(ys, pinned), results, options, out_shardings=pinned
    )
    is_wide = any(y.dtype.itemsize == 8 for y in jax.tree.leaves(results))

    def to_host(*ys: Any) -> Any:
        with jax.enable_x64(True) if is_wide else contextlib.nullcontext():
            copies = copy(*ys)
        _poll(copies[0][0])
        return copies

    return to_host


def _poll(array: Any) -> None:
    """Waits a short while without sleeping, since waking a thread can take 0.15 ms."""
    deadline = time.perf_counter() + _POLL_SECONDS
    while not array.is_ready() and time.perf_counter() < deadline:
        os.sched_yield()
