"""Compiles CUDA C++ with NVRTC, and runs it inside an XLA program with no Python at run time."""

import functools
import hashlib
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jax
import numpy as np

from samediff.compiler.kernels.kernel import Refusal
from samediff.compiler.target import Target
from samediff.errors import first_line

logger = logging.getLogger("samediff")

# It is internal to XLA, so each process tries it.
_CUSTOM_CALL = "__gpu$xla.gpu.ptx"
# The driver compiles PTX for its own card, but refuses a version that is newer than itself, as
# pip's NVRTC often is. So the code is for the oldest card, and is marked as CUDA 12.0's.
_OLDEST_CAPABILITY, _PTX_VERSION = 7.5, "8.0"
# Were products fused into sums at will, a value that is computed twice might differ from itself.
_NVRTC_OPTIONS = [b"--gpu-architecture=compute_75", b"--std=c++17", b"--fmad=false"]


@functools.cache
def source_file(name: str) -> str:
    """The text of a file in this folder."""
    return resources.files(__package__).joinpath(name).read_text("utf-8")


@dataclass(frozen=True)
class Launch:
    """A function named KERNEL, which takes pointers to row-major inputs and then to outputs."""

    source: str
    blocks: int
    threads: int

    @property
    def name(self) -> str:
        """The function's name in XLA and in traces."""
        return f"samediff_{hashlib.sha256(self.source.encode()).hexdigest()[:16]}"

    @property
    def whole_source(self) -> str:
        """What the compiler is given."""
        return f"#define KERNEL {self.name}\n{source_file('prelude.cuh')}\n{self.source}"

    def __call__(
        self, inputs: Sequence[Any], outputs: Sequence[jax.ShapeDtypeStruct]
    ) -> list[jax.Array]:
        """Traces a launch."""
        code = re.sub(r"[^\w .,;%\[\]]", lambda found: f"\\{ord(found[0]):02X}", to_ptx(self))
        settings = (
            f'{{name = "{self.name}", kernel_type = "ptx", kernel_data = "{code}", '
            f"grid_x = {self.blocks}, grid_y = 1, grid_z = 1, "
            f"block_x = {self.threads}, block_y = 1, block_z = 1, shared_mem_bytes = 0, "
            f"output_indices = {[len(inputs) + i for i in range(len(outputs))]}}}"
        )
        call = jax.ffi.ffi_call(
            _CUSTOM_CALL, outputs, custom_call_api_version=1, legacy_backend_config=settings
        )
        return list(call(*inputs))


@functools.lru_cache(256)
def to_ptx(launch: Launch) -> str:
    """Its code. This needs NVRTC, but no GPU."""
    from cuda.bindings import nvrtc

    program = nvrtc.nvrtcCreateProgram(launch.whole_source.encode(), b"kernel.cu", 0, [], [])[1]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(_NVRTC_OPTIONS), _NVRTC_OPTIONS)[0]:
            log = _text(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise Refusal(f"NVRTC did not compile it: {log.splitlines()[0]}")
        ptx = _text(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return re.sub(r"^\.version .*", f".version {_PTX_VERSION}", ptx, flags=re.MULTILINE)


def require_launches(target: Target) -> None:
    """Raises `Refusal` unless kernels can run on the target."""
    if not target.is_cuda or target.capability < _OLDEST_CAPABILITY:
        raise Refusal(f"it needs an NVIDIA GPU of compute capability {_OLDEST_CAPABILITY} or more")
    if not target.emulated and (failure := failure_of_a_launch()):
        raise Refusal(failure)


@functools.cache
def failure_of_a_launch() -> str | None:
    """Why a real launch does not work in this process; None if it does."""
    x = np.arange(8, dtype=np.float16)
    probe, like = Launch(source_file("probe.cu"), 1, len(x)), jax.ShapeDtypeStruct(x.shape, "f4")
    try:
        found = jax.jit(lambda x: probe([x], [like])[0]).lower(x).compile()(x)
        failure = None if np.array_equal(found, x + 1) else "a trial launch gave a wrong result"
    except ImportError:
        failure = "it needs NVIDIA's bindings: pip install cuda-bindings"
    except Exception as error:
        failure = f"a trial launch failed: {first_line(error)}"
    if failure:
        logger.warning("Programs run without samediff's own kernels, as %s", failure)
    return failure


def _text(program: Any, get_size: Any, get: Any) -> str:
    buffer = bytearray(get_size(program)[1])
    get(program, buffer)
    return buffer.decode().rstrip("\0")
