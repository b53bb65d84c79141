"""Runs generated CUDA code where there is no GPU: NVRTC must take it, and g++ builds it to run."""

import contextlib
import ctypes
import functools
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

from samediff.compiler.kernels.cuda.launch import Launch, source_file, to_ptx
from samediff.compiler.kernels.loops.kernel import LoopKernel
from tests.targets import H100, compiling_for

_one_at_a_time = threading.Lock()  # shared memory is static


@contextlib.contextmanager
def compiled(launch, *flags, main=""):
    text = Path(__file__).with_suffix(".h").read_text()
    text = text.replace("// The prelude comes here.", source_file("prelude.cuh"))
    text = text.replace("// The kernel comes here.", launch.source) + main
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "g++",
            "-std=c++20",
            "-w",
            *flags,
            "-xc++",
            "-",
            "-o",
            path := f"{folder}/kernel",
        ]
        subprocess.run(command, input=text, text=True, check=True)
        yield path


@functools.cache
def built(launch):
    with compiled(launch, "-shared", "-fPIC") as path:
        return ctypes.CDLL(path)


def sanitizer_reports(launch, arrays):
    """What g++'s sanitizers find in a run on arrays of these types: races, and wrong addresses."""
    memory = ", ".join(f"new char[{x.size * x.dtype.itemsize}]()" for x in arrays)
    call = f"launch(arrays, {launch.blocks}, {launch.threads});"
    main = f"void* arrays[] = {{{memory}}}; int main() {{ {call} }}"
    reports = ""
    for sanitizer in ("thread", "address,bounds"):
        with compiled(launch, f"-fsanitize={sanitizer}", main=main) as path:
            reports += subprocess.run([path], capture_output=True, text=True).stderr
    return reports


def launch_here(launch, inputs, outputs):
    to_ptx(launch)
    library = built(launch)

    def run(*arrays):
        # What the kernel does not write stays as NaN, or as a large number.
        results = [np.full(y.size * y.dtype.itemsize, 0xFF, "uint8") for y in outputs]
        arrays = [np.array(x, order="C") for x in arrays] + results
        pointers = (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))
        with _one_at_a_time:
            library.launch(pointers, launch.blocks, launch.threads)
        return results

    # As bytes, since a callback's thread would narrow 64-bit types.
    raw = [jax.ShapeDtypeStruct((y.size * y.dtype.itemsize,), "uint8") for y in outputs]
    found = jax.pure_callback(
        run, raw, *(x.ravel().view("uint8") for x in map(jax.numpy.asarray, inputs))
    )
    return [x.view(y.dtype).reshape(y.shape) for x, y in zip(found, outputs, strict=True)]


@contextlib.contextmanager
def running_kernels():
    """In the block, generated kernels really run: on the GPU if there is one, and else here."""
    if jax.default_backend() == "gpu":
        yield
        return
    pytest.importorskip("cuda.bindings")
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    with compiling_for(H100), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Launch, "__call__", launch_here)
        patch.setattr(LoopKernel, "stand_in", LoopKernel.launched)
        yield
