"""Which device this process has, and how JAX should use it."""

import functools
import os
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from samediff.graph.device import chosen_device, current_device

_MEMORY_SETTINGS = (
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)
_NVIDIA_DRIVER = Path("/proc/driver/nvidia/gpus")

# JAX would take three quarters of the GPU's memory when it starts, which is later than this.
if not any(name in os.environ for name in _MEMORY_SETTINGS):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def on_gpu() -> bool:
    """Whether programs run on a GPU."""
    return bool(current_device().platform == "gpu")


def on_cpu() -> bool:
    """Whether programs run on the CPU."""
    return bool(current_device().platform == "cpu")


def on_nvidia_gpu() -> bool:
    """Whether programs run through CUDA."""
    return is_nvidia(current_device())


@functools.cache
def is_nvidia(device: Any) -> bool:
    """Whether it is a card of NVIDIA's."""
    return device.platform == "gpu" and "cuda" in device.client.platform_version


@functools.cache
def warn_of_an_idle_gpu() -> None:
    """Says, once, that JAX runs on the CPU beside an NVIDIA GPU, unless the user chose that."""
    if not on_gpu() and not _has_chosen_the_cpu() and any(_NVIDIA_DRIVER.glob("*")):
        warnings.warn(
            "This machine has an NVIDIA GPU, but JAX runs on the CPU. Run: "
            'pip install "jax[cuda13]" (or "jax[cuda12]" with a driver older than 580, or a card '
            "older than a T4).",
            stacklevel=2,
        )


def _has_chosen_the_cpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return is_hidden or bool(jax.config.values["jax_platforms"] or chosen_device())


@functools.cache
def start_cudnn() -> Future[None]:
    """Runs one small convolution, as cuDNN's first fails while a CUDA graph is being recorded.

    Tuning normally runs it, but code from a cache is not tuned again. It takes most of a second,
    so it runs in a thread.
    """

    def convolve() -> None:
        ones = jax.device_put(np.ones((8, 8, 8, 8), np.float16))
        jax.lax.conv(ones, ones, (1, 1), "SAME").block_until_ready()

    pool = ThreadPoolExecutor(1)
    started = pool.submit(convolve)
    pool.shutdown(wait=False)
    return started


def on_this_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for another thread to run on the calling one's default device."""
    device = current_device()

    def run(*arguments: Any) -> Any:
        with jax.default_device(device):
            return function(*arguments)

    return run
