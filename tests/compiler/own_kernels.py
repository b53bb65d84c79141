"""Holds graphs with our kernels against the same graphs with no passes."""

import contextlib
from collections import Counter

import numpy as np
import pytest
from hypothesis import strategies as st

from samediff import CompilerOptions
from samediff.compiler.kernels.rows import grouping
from samediff.compiler.options import PASS_NAMES
from tests.compiler.host_cuda import running_kernels
from tests.compiler.support import normal, op_names

TOLERANCES = {"float64": 1e-10, "float32": 3e-5, "float16": 8e-3, "bfloat16": 6e-2}
DTYPES = st.sampled_from(sorted(TOLERANCES))
SPECIALS = st.sampled_from([None, None, np.nan, np.inf, -np.inf])


@contextlib.contextmanager
def at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grouping, "FEWEST_ELEMENTS", 1)
        patch.setattr(grouping, "FEWEST_IN_ENGINES", 1)
        yield


def array(sd, *shape, special=None):
    """A new variable, in which one element may be `special`."""
    value = normal(*shape, seed=len(sd.variables()))
    if special is not None and value.size:
        value.flat[value.size // 2] = special
    return sd.var(f"v{len(sd.variables())}", value.astype(sd.dtype))


def with_gradients(y):
    sd = y.sd
    weights = [x for x in sd.variables() if x.trainable]
    cotangent = sd.constant(normal(*y.shape, seed=99).astype(y.dtype))
    return [y, *sd.grad((y * cotangent).sum(), weights)]


def assert_close(found, exact, tolerance):
    found, exact = found.astype(float), exact.astype(float)
    size = np.abs(exact[np.isfinite(exact)]).max(initial=1)
    np.testing.assert_allclose(found, exact, tolerance, tolerance * size)


def check(outputs, running=running_kernels, expected=None):
    """Compares, and gives how often each kernel ran."""
    sd = outputs[0].sd
    sd.compiler_options = CompilerOptions(disabled_passes=PASS_NAMES)
    expected = expected or sd.output({}, outputs).values()
    sd.compiler_options = CompilerOptions(disabled_passes=["time_kernels"])
    with at_any_size(), running(cores=1):
        names, found = op_names(outputs), sd.output({}, outputs).values()
    for result, exact in zip(found, expected, strict=True):
        assert_close(result, exact, TOLERANCES[str(sd.dtype)])
    return Counter(name for name in names if name.endswith("_kernel"))
