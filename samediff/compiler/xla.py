"""Compiles JAX functions with the options that suit the device."""

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, subjaxprs

from samediff.compiler import cpu_fusion
from samediff.compiler.compiled import Compiled
from samediff.compiler.device import on_gpu, start_cudnn, warn_of_an_idle_gpu
from samediff.compiler.options import CompilerOptions
from samediff.errors import SameDiffError, first_line

logger = logging.getLogger("samediff")

_CUDA_OPTIONS: dict[str, Any] = {
    # By default each cuDNN convolution is launched on its own; these put a whole program into one
    # CUDA graph. Loops stay out, since they ran slower inside.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION",
    "xla_gpu_graph_min_graph_size": 1,
    # XLA would join weights anew in each run; the merge_products pass does it where it pays.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # Tuning guards each end of each buffer, and the usual 8 MiB set a small model's peak memory.
    "xla_gpu_redzone_padding_bytes": 2**20,
}
# cuBLAS adds the bias for free and needs no long tuning, but in a loop it is slow to launch.
_CUDA_OPTIONS_WITHOUT_LOOPS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}

# Kernels that do not depend on each other may overlap, which hides the small ones. With no limit
# that doubled the memory and the time of a large training step, so there only neighbours do. With
# a model's loops it took half as much memory again, for no gain.
_SCHEDULING = "xla_gpu_command_buffer_scheduling_mode"
_CUDA_OPTIONS_WHEN_SMALL: dict[str, Any] = {_SCHEDULING: "CONCURRENT"}
_CUDA_OPTIONS_WHEN_LARGE: dict[str, Any] = {_SCHEDULING: "CONCURRENT_REGIONS"}
_FEW_PRODUCTS = 100


class Lowered(NamedTuple):
    """What XLA is given: a program, and the options for it."""

    program: jax.stages.Lowered
    xla_options: dict[str, Any]

    def without_cuda_graphs(self) -> "Lowered":
        """The same program, with each kernel launched by itself."""
        name = "xla_gpu_enable_command_buffer"
        return self._replace(
            xla_options={k: "" if k == name else v for k, v in self.xla_options.items()}
        )

    def compile(self) -> Compiled:
        """The executable."""
        try:
            with jax.enable_x64(True):
                return Compiled(self.program.compile(compiler_options=self.xla_options or None))
        except jax.errors.JaxRuntimeError as error:
            raise device_error("compile the graph", error) from error


@functools.cache
def _is_accepted(name: str, value: Any) -> bool:
    """Option names change between XLA's releases, so each is tried."""
    try:
        jax.jit(lambda x: x).lower(np.float32(0)).compile(compiler_options={name: value})
    except Exception as error:
        logger.warning("XLA refused %s, so programs run without it: %s", name, first_line(error))
        return False
    logger.info("XLA accepts %s=%s", name, value)
    return True


def _primitives(jaxpr: Jaxpr) -> Counter[str]:
    own = Counter(equation.primitive.name for equation in jaxpr.eqns)
    return sum(map(_primitives, subjaxprs(jaxpr)), own)


def _wanted_options(jaxpr: Jaxpr, tune: bool, repeats_a_step: bool) -> dict[str, Any]:
    counts, wanted = _primitives(jaxpr), dict(_CUDA_OPTIONS)
    products = counts["dot_general"] + counts["conv_general_dilated"]
    if not on_gpu():
        return cpu_fusion.SAFE_OPTIONS if products and cpu_fusion.is_faulty() else {}
    if not tune:
        return {}
    has_loops = counts["scan"] + counts["while"]
    if not has_loops:
        wanted |= _CUDA_OPTIONS_WITHOUT_LOOPS
    if not has_loops or repeats_a_step:
        wanted |= (
            _CUDA_OPTIONS_WHEN_SMALL if products <= _FEW_PRODUCTS else _CUDA_OPTIONS_WHEN_LARGE
        )
    if counts["conv_general_dilated"]:
        start_cudnn().result()
    return wanted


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
    repeats_a_step: bool = False,
    **jit_options: Any,
) -> Lowered:
    """The program for arguments like these. With `repeats_a_step`, its loop is not the model's."""
    with tracing(options):
        traced = jax.jit(function, **jit_options).trace(*arguments)
        program = traced.lower()
    warn_of_an_idle_gpu()
    wanted = _wanted_options(traced.jaxpr.jaxpr, options.tune_xla, repeats_a_step)
    return Lowered(program, {k: v for k, v in wanted.items() if _is_accepted(k, v)})


def compile_function(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    options: CompilerOptions,
    **keywords: Any,
) -> Compiled:
    """Lowers and compiles."""
    return lower_function(function, arguments, options, **keywords).compile()


def device_error(action: str, error: Exception) -> SameDiffError:
    """An error of XLA's, with advice where there is some."""
    advice = " Use a smaller batch, or checkpointing." * ("RESOURCE_EXHAUSTED" in str(error))
    return SameDiffError(f"XLA could not {action}: {first_line(error)}{advice}")
