"""Moving the keys that a fed mask shows to the front."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samediff import CompilerOptions, SameDiff
from samediff.compiler.kernels.front_keys import to_front
from tests.compiler.host_cuda import checking_launches, running_kernels
from tests.compiler.support import normal, relative_error
from tests.compiler.test_kernels import MASKS, padding


def check(seen, width, zeroed):
    k, v = (normal(*seen.shape, 1, width, seed=i).astype("float16") for i in range(2))
    k[~seen], k[:, 0, 0, 0], v[:, -1] = np.nan, 0, np.inf
    k[..., 1] = np.arange(seen.shape[1])[:, None]
    moved = jax.jit(to_front, static_argnums=3)(k, v, seen, zeroed)
    for row, shown in enumerate(seen):
        found = [np.asarray(x[row]) for x in moved]
        order = np.argsort(found[0][: shown.sum(), 0, 1])
        for x, given_, is_zeroed in zip(found, (k, v), zeroed, strict=True):
            np.testing.assert_array_equal(x[order], given_[row, shown])
            if not shown.any():
                np.testing.assert_array_equal(x, 0 if is_zeroed else given_[row])


@pytest.mark.slow
@given(st.integers(1, 40), st.sampled_from([8, 24, 520]), st.tuples(st.booleans(), st.booleans()))
def test_each_key_that_is_seen_comes_once_with_its_value(length, width, zeroed):
    with running_kernels():
        check(padding(length), width, zeroed)


@pytest.mark.slow
def test_no_race_and_no_wrong_address():
    with checking_launches():
        check(padding(7), 16, (True, False))


@pytest.mark.gpu
@pytest.mark.parametrize("mask", ["fed", "fed, least"])
def test_an_engine_leaves_keys_that_others_read_as_they_are(mask):
    def run(dtype):
        sd = SameDiff(dtype=dtype)
        sd.compiler_options = CompilerOptions(disabled_passes=["short_attention"])
        x, fed = sd.placeholder("x", data.shape), sd.placeholder("fed", (5, 1, 1, 33), bool)
        y = sd.nn.dot_product_attention(x, x, x, MASKS[mask][0](sd, fed, 33)) + x
        engine = sd.build_engine([y])
        feeds = {"x": data.astype(dtype), "fed": padding(33)[:, None, None]}
        code = engine._router.variants()[0].executable.xla.as_text()
        assert ("samediff_front_keys" in code) == (dtype == "float16")
        return engine.create_execution_context().execute(feeds)[y.name]

    data = normal(5, 33, 2, 32).astype("float16")
    assert relative_error(run("float16"), run("float32")) < 5e-3
