"""int8 convolutions and products, which engines run in one launch with the work after them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from samediff import CompilerOptions, SameDiff
from samediff.graph.traversal import sorted_ops
from tests.compiler.host_cuda import checking_launches, running_kernels
from tests.compiler.support import normal, relative_error
from tests.targets import T4, compiling_for, flash_target


def served(sd, feeds, *outputs, **options):
    sd.compiler_options = CompilerOptions(disabled_passes=["time_kernels"], tf32=False)
    engine = sd.build_engine(outputs, **options)
    found = engine.create_execution_context().execute(feeds)
    ops = sorted_ops(engine._router.variants()[0].compilation.outputs)
    return found, [op for op in ops if op.op_name == "byte_kernel"], engine.inspect().summary


def steps(*shape):
    return np.random.default_rng(shape).integers(-128, 128, shape).astype("int8")


def check_exactly(shape, maps, window, running=running_kernels, **geometry):
    """All scales are powers of 2, so float32 holds each value, and a tie rounds as NumPy's does."""
    sd, x, kernel = SameDiff(), steps(*shape), steps(maps, shape[1], *window) // 8
    bias, scale = steps(maps, 1, 1).astype("float32"), np.float32(2) ** -(steps(maps, 1, 1) % 3)
    fed = sd.nn.fake_quantize(sd.placeholder("x", shape), 1.0, 0, "int8")
    weights = sd.nn.dequantize(sd.constant(kernel), scale[..., None])
    y = sd.nn.relu(sd.cnn.conv(fed, weights, **geometry) + bias).rename("y")
    (sd.nn.fake_quantize(y - 999, 64.0, 0, "int8") * 1).rename("z")
    wide = SameDiff(dtype="float64")
    sums = wide.cnn.conv(wide.constant(x * 1.0), wide.constant(kernel * 1.0), **geometry).eval()
    with running():
        found, kernels, _ = served(sd, {"x": x.astype("float32")}, "y", "z")
    assert len(kernels) == 1
    assert_array_equal(found["y"], exact := np.maximum(sums * scale + bias, 0))
    assert_array_equal(found["z"], np.clip(np.rint((exact - 999) / 64), -128, 127) * 64)


def test_a_convolution_is_exact():
    check_exactly((2, 16, 7, 6), 80, (3, 2), stride=(2, 1), padding=1)


@pytest.mark.slow
@given(
    st.sampled_from([(2, 16, 9, 8), (1, 64, 13, 12), (3, 48, 5, 5), (1, 320, 5, 7)]),
    st.sampled_from([16, 64, 144]),
    st.sampled_from([(3, 3), (1, 1), (1, 3)]),
    st.sampled_from([1, 2, (1, 3)]),
    st.sampled_from([0, 1, 3]),
    st.sampled_from(["explicit", "same_upper"]),
)
def test_any_geometry(shape, maps, window, stride, padding, mode):
    placing = {"padding": padding} if mode == "explicit" else {"padding_mode": mode}
    check_exactly(shape, maps, window, stride=stride, **placing)


@pytest.mark.slow
def test_no_race_and_no_wrong_address():
    check_exactly((1, 48, 12, 12), 144, (3, 3), lambda: checking_launches(cores=1), padding=1)


@pytest.mark.parametrize("channels", [16, pytest.param(144, marks=pytest.mark.slow)])
def test_a_block_goes_on_to_further_patches(channels):
    """It keeps the weights of few channels, and reads those of many again."""
    check_exactly((5, channels, 8, 8), 144, (3, 2), lambda: running_kernels(cores=1), padding=1)


@pytest.mark.slow
def test_a_deep_sum_takes_wide_patches():
    check_exactly((3, 128, 8, 8), 256, (3, 3), lambda: running_kernels(cores=1), padding=1)


@given(
    st.lists(
        st.sampled_from(["scale", "flip", "bias", "relu", "bytes", "twice", "keep"]), max_size=6
    )
)
def test_merged_scales_round_as_the_graph_does(chain):
    sd, feeds = SameDiff(), {"x": steps(4, 16).astype("float32"), "r": steps(16, 4).T}
    h, kept = sd.placeholder("x", (4, 16)), []
    powers = np.float32(2) ** (np.arange(16, dtype="float32") % 3 - 1)
    restored = sd.placeholder("r", (4, 16), "int8").astype("float32") * 0.5
    moves = {
        "scale": lambda h: h * powers,
        "flip": lambda h: (powers - 1.5) * h,
        "bias": lambda h: h + steps(16).astype("float32"),
        "relu": sd.nn.relu,
        "bytes": lambda h: restored + h,
        "twice": lambda h: h + h,
        "keep": lambda h: kept.append(h * 3) or h,
    }
    for name in chain:
        h = moves[name](h)
    weights = sd.nn.dequantize(sd.constant(steps(16, 16)), 1.0)
    y = sd.nn.fake_quantize(h, 2.0, 0, "int8") @ weights
    feeds = feeds if "bytes" in chain else {"x": feeds["x"]}
    with compiling_for(flash_target()):
        found, *_ = served(sd, feeds, y, *kept)
    assert_array_equal(found[y.name], y.eval(feeds))


def test_a_product_takes_operands_of_any_role(sd):
    a, b, cells, rows = steps(3, 50, 80), steps(80, 32), steps(3, 50, 32), steps(3, 50, 1)
    x, c, r = (
        sd.placeholder(k, v.shape, "int8") for k, v in zip("xcr", (a, cells, rows), strict=True)
    )
    factor = sd.placeholder("f", rows.shape)
    sums = sd.nn.dequantize(x, 1.0) @ sd.nn.dequantize(sd.constant(b), 0.5)
    (factor * (c.astype("float32") + sums) + r.astype("float32")).rename("y")
    with running_kernels():
        feeds = {"x": a, "c": cells, "r": rows, "f": np.sign(rows).astype("float32")}
        found, (kernel,), _ = served(sd, feeds, "y")
    assert_array_equal(found["y"], np.sign(rows) * (cells + a.astype(int) @ b / 2) + rows)
    assert {(3, 50, 32), (3, 50, 1)} <= {each.shape for each in kernel.args}


def residual_network(width):
    sd = SameDiff(seed=0)
    loudness = np.geomspace(0.1, 9, width, dtype="float32")[:, None, None]
    h = sd.layers.conv(sd.placeholder("x", (2, 3, 6, 6)), width, 1) * loudness
    for i in range(3):
        y = sd.nn.relu(sd.layers.conv(h, 16, 3, padding=1))
        y = sd.layers.conv(y, width, 1)
        h = sd.nn.relu(h + y if i else y + h)
    h.mean((2, 3)).rename("y")
    feeds = {"x": normal(2, 3, 6, 6).astype("float32")}
    exact = sd["y"].eval(feeds)
    assert "evened out" in sd.quantize("int8", feeds, "y")
    assert relative_error(sd["y"].eval(feeds), exact) < 0.02
    return sd, feeds


def test_a_residual_network_stays_in_8_bits():
    sd, feeds = residual_network(32)
    with compiling_for(flash_target()):
        found, kernels, _ = served(sd, feeds, "y", precision="float16")
    passed = [x for op in kernels for x in (*op.args, *op.outputs) if x.shape[:3] == (2, 6, 6)]
    assert [str(x.dtype) for x in passed[:-1]] == ["int8"] * 14
    assert [op.op_name for op in kernels[0].body.ops[1:]] == ["multiply", "add", "relu", "rounded"]
    assert relative_error(found["y"], sd["y"].eval(feeds)) < 5e-3


@pytest.mark.slow
def test_a_residual_network_on_the_real_code():
    sd, feeds = residual_network(32)
    with running_kernels():
        found, kernels, _ = served(sd, feeds, "y")
    assert len(kernels) == 6 and relative_error(found["y"], sd["y"].eval(feeds)) < 1e-3


def test_two_products_that_need_each_other_do_not_wait(sd):
    x = sd.nn.fake_quantize(sd.placeholder("x", (2000, 16)), 0.05, 0, "int8")
    a, b = (x @ sd.nn.dequantize(sd.constant(steps(16, n)[:, :16]), 0.01) for n in (16, 17))
    ((a + b) * sd.nn.softmax(b - a) + a).rename("y")
    feeds = {"x": normal(2000, 16).astype("float32")}
    with compiling_for(flash_target()):
        found, kernels, _ = served(sd, feeds, "y")
    assert len(kernels) == 2 and relative_error(found["y"], sd["y"].eval(feeds)) < 1e-3


@pytest.mark.parametrize(
    ("size", "window", "stride", "padding"),
    [((4, 4), 3, 1, 0), ((9, 3), 3, 1, 0), ((2, 2), 3, 1, 1), ((1, 1), 3, 1, 3), ((9, 8), 3, 2, 1)],
)
def test_the_libraries_take_a_small_image(sd, size, window, stride, padding):
    x, kernel = steps(5, 6, *size), steps(10, 6, window, window) // 8
    operands = sd.placeholder("x", x.shape, "int8"), sd.constant(kernel)
    y = sd.cnn.conv(*(sd.nn.dequantize(v, 1.0) for v in operands), stride=stride, padding=padding)
    with compiling_for(flash_target()):
        found, kernels, summary = served(sd, {"x": x}, y)
    fits = stride == 2
    assert not kernels and ("int8 matrix units" in summary) == fits
    assert ("window is larger than its input or its result" in summary) != fits
    exact = torch.conv2d(torch.tensor(x * 1.0), torch.tensor(kernel * 1.0), None, stride, padding)
    assert_allclose(found[y.name], exact, atol=0.05)


@pytest.mark.parametrize(("width", "cause"), [(24, "multiples of 16"), (32, "capability 8.0")])
def test_what_it_refuses_runs_on_the_libraries(width, cause):
    sd, feeds = residual_network(width)
    with compiling_for(T4 if width == 32 else flash_target()):
        found, kernels, summary = served(sd, feeds, "y")
    assert not kernels and cause in summary
    assert relative_error(found["y"], sd["y"].eval(feeds)) < 5e-3
