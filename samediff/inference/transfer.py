"""Brings results from a GPU to the host quickly."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import SingleDeviceSharding

from samediff.compiler import CompilerOptions
from samediff.compiler.device import on_gpu
from samediff.compiler.xla import compile_function

_MOST_PINNED_BYTES = 64 << 20


def host_copier(
    compiled: jax.stages.Compiled, options: CompilerOptions
) -> Callable[..., Any] | None:
    """A program that copies the results of `compiled` into pinned host memory, where that helps.

    It is queued behind the run, while reading a device array starts only once the run has ended.
    """
    results = jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype), compiled.out_info)
    sizes = [y.size * y.dtype.itemsize for y in jax.tree.leaves(results)]
    if not on_gpu() or sum(sizes) > _MOST_PINNED_BYTES or not all(sizes):
        return None
    pinned = SingleDeviceSharding(jax.local_devices()[0], memory_kind="pinned_host")
    copy = compile_function(
        lambda *ys: jax.device_put(ys, pinned), results, options, out_shardings=pinned
    )
    if all(y.dtype.itemsize < 8 for y in jax.tree.leaves(results)):
        return copy

    def copy_wide(*ys: Any) -> Any:
        with jax.enable_x64(True):
            return copy(*ys)

    return copy_wide
