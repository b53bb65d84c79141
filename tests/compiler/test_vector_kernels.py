"""Products with few rows, which engines run in one launch with their neighbours."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samediff import CompilerOptions, SameDiff
from samediff.compiler.options import PASS_NAMES
from samediff.graph.traversal import nested_ops
from tests.compiler.host_cuda import checking_launches, running_kernels
from tests.compiler.own_kernels import DTYPES, SPECIALS, TOLERANCES, array, assert_close
from tests.compiler.support import normal


def check(y, x, running=running_kernels):
    """Compares, and gives the names of the nodes that depend on the feed."""
    sd = y.sd
    sd.compiler_options = CompilerOptions(disabled_passes=PASS_NAMES)
    exact = y.eval({"x": x})
    sd.compiler_options = CompilerOptions(disabled_passes=["time_kernels"])
    with running():
        engine = sd.build_engine([y])
        (found,) = engine.create_execution_context().execute({"x": x}).values()
    assert_close(found, exact, TOLERANCES[str(sd.dtype)])
    return [op.op_name for op in nested_ops(engine._router.variants()[0].compilation.outputs)]


def gated_block(dtype, shape, hidden, special=None):
    sd, width = SameDiff(dtype=dtype), shape[-1]
    x, data = sd.placeholder("x", shape), normal(*shape).astype(sd.dtype)
    if special:
        data.flat[:1] = special
    normed = sd.nn.layer_norm(x, array(sd, width), array(sd, width))
    gate, up = (sd.layers.dense(normed, hidden, bias=False) for _ in range(2))
    return x + (sd.nn.swish(gate) * up) @ (array(sd, hidden, width) / hidden) + array(
        sd, width
    ), data


def test_a_gated_block_is_two_launches():
    names = check(*gated_block("float16", (1, 1, 40), 24))
    assert names.count("vector_kernel") == 2
    assert not {"normalize", "matmul", "gated", "split", "add"} & {*names}


@pytest.mark.slow
@given(
    DTYPES,
    st.sampled_from([(1,), (), (1, 1), (3,), (2, 2), (0,)]),
    st.sampled_from([3, 8, 1, 100, 2056]),
    st.sampled_from([4, 9, 1, 130]),
    SPECIALS,
)
def test_any_size_and_any_number(dtype, leading, width, hidden, special):
    names = check(*gated_block(dtype, (*leading, width), hidden, special))
    assert "vector_kernel" in names or 0 in leading or min(width, hidden) == 1


@pytest.mark.slow
def test_no_race_and_no_wrong_address():
    check(*gated_block("float32", (2, 2600), 5), running=checking_launches)


def test_the_sum_of_two_products_joins_only_one_of_them(sd):
    x = sd.placeholder("x", (1, 6))
    y = sd.math.tanh(x @ array(sd, 6, 6) + sd.nn.softmax(x) @ array(sd, 6, 6))
    assert check(y, normal(1, 6).astype("float32")).count("vector_kernel") == 2


def test_a_sum_over_the_rows_stays_outside(sd):
    x, bias = sd.placeholder("x", (3, 6)), array(sd, 6)
    y = (x * sd.grad(sd.math.sin(x + bias), bias)) @ array(sd, 6, 4)
    assert {"vector_kernel", "sum_to"} <= {*check(y, normal(3, 6).astype("float32"))}


def test_many_rows_and_fed_weights_stay_on_cublas(sd):
    x = sd.placeholder("x", (300, 6))
    y = (x @ array(sd, 6, 6))[:1] @ x.T
    assert "vector_kernel" not in check(y, np.ones((300, 6), "float32"))
