"""Compiles JAX functions with the options that suit the device."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from samediff.compiler.device import on_gpu
from samediff.compiler.options import CompilerOptions
from samediff.errors import SameDiffError, first_line

logger = logging.getLogger("samediff")

# By default each cuDNN convolution is launched on its own; these put a whole program into one
# CUDA graph. Loops stay out, since they ran slower inside.
_CUDA_OPTIONS: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION",
    "xla_gpu_graph_min_graph_size": 1,
}


@functools.cache
def accepted_options() -> dict[str, Any]:
    """The tuning that this XLA accepts. Option names change between releases, so each is tried."""
    accepted = {}
    for name, value in _CUDA_OPTIONS.items() if on_gpu() else ():
        try:
            jax.jit(lambda x: x).lower(np.float32(0)).compile(compiler_options={name: value})
            accepted[name] = value
        except Exception as error:
            logger.warning(
                "XLA refused %s, so programs run without it: %s", name, first_line(error)
            )
    logger.info("XLA options: %s", accepted or "none")
    return accepted


def xla_options(options: CompilerOptions) -> dict[str, Any]:
    """The XLA options that executables get."""
    return dict(accepted_options()) if options.tune_xla else {}


@contextlib.contextmanager
def tracing(options: CompilerOptions) -> Iterator[None]:
    """The JAX settings for lowering, which hold in this thread and this block only."""
    precision = (
        contextlib.nullcontext() if options.tf32 else jax.default_matmul_precision("highest")
    )
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"), precision:
        yield


def lower_function(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    options: CompilerOptions,
    **jit_options: Any,
) -> jax.stages.Lowered:
    """What XLA is given for arguments like these."""
    with tracing(options):
        lowered: jax.stages.Lowered = jax.jit(function, **jit_options).lower(*arguments)
    return lowered


def compile_lowered(lowered: jax.stages.Lowered, options: CompilerOptions) -> jax.stages.Compiled:
    """The executable. Call it under `jax.enable_x64` if any argument is 64-bit."""
    with tracing(options), device_errors("compile the graph"):
        return lowered.compile(compiler_options=xla_options(options) or None)


def compile_function(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    options: CompilerOptions,
    **jit_options: Any,
) -> jax.stages.Compiled:
    """Lowers and compiles."""
    return compile_lowered(lower_function(function, arguments, options, **jit_options), options)


@contextlib.contextmanager
def device_errors(action: str) -> Iterator[None]:
    """Turns XLA's errors into the library's."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        raise device_error(action, error) from error


def device_error(action: str, error: Exception) -> SameDiffError:
    """An error of XLA's, with advice where there is some."""
    advice = " Use a smaller batch, or checkpointing." * ("RESOURCE_EXHAUSTED" in str(error))
    return SameDiffError(f"XLA could not {action}: {first_line(error)}{advice}")
