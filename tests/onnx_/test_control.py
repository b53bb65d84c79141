"""If, Loop and Scan."""

import numpy as np
import pytest

from tests.onnx_.kit import assert_imports, load, model, normal, trained

POWER = """(int64 n, bool go, float v0) => (float v) {
    v = Loop(COUNT, go, v0) <body = step (int64 i, bool c, float old) => (bool more, float new) {
        new = Mul(old, x)  ten = Constant <value_float = 10.0> ()  more = Less(new, ten)
    }>
}"""


def feeds(n=8, go=True):
    return {"n": np.int64(n), "go": np.bool_(go), "v0": np.float32(1)}


@pytest.mark.parametrize("count", ["n", '""', "endless"])
def test_loop_with_a_condition(count):
    proto = model(POWER.replace("COUNT", count), x=2.0, endless=2**63 - 1)
    assert_imports(proto, feeds(), feeds(n=2), feeds(go=False))


def test_the_bodys_condition_counts_without_an_initial_one():
    proto = model(POWER.replace("COUNT, go", "n, "), x=2.0)
    assert_imports(proto, feeds(), feeds(n=2))


def test_a_bounded_loop_has_a_gradient():
    assert load(POWER.replace("COUNT", "n"), x=2.0).grad("v", "x").eval(feeds()) == 32


def test_loop_that_slices_and_stacks():
    proto = model(
        """(float[t, 2] xs, float[1, 2] h0) => (float[1, 2] h, float[t, 1, 2] all) {
            shape = Shape(xs)  n = Gather(shape, zero)
            h, all = Loop(n, , h0) <body = step (int64 i, bool c, float[1, 2] old)
                => (bool more, float[1, 2] new, float[1, 2] out) <float[2] w = {0.5, 2.0}> {
                more = Identity(c)  start = Unsqueeze(i, first)  end = Add(start, one)
                x = Slice(xs, start, end)  scaled = Mul(old, w)
                new = Add(scaled, x)  out = Tanh(new)
            }>
        }""",
        zero=0, first=[0], one=[1],
    )  # fmt: skip
    sd = assert_imports(proto, *({"xs": normal(t, 2), "h0": normal(1, 2)} for t in (1, 4)))
    assert trained(sd) == {"w"}


@pytest.mark.parametrize("count", ["n", '""', "six", "endless"])
def test_stacking_until_a_condition(count):
    text = POWER.replace("COUNT", count).replace("v = Loop", "v, all = Loop")
    text = text.replace("float new)", "float new, float out)").replace(
        "(float v)", "(float v, float[t] all)"
    )
    proto = model(text.replace("ten)", "ten)  out = Neg(new)"), x=2.0, six=6, endless=2**63 - 1)
    sd = assert_imports(proto, feeds(), feeds(n=2), feeds(go=False))
    assert sd.grad("all", "x").eval(feeds()) == -(1 + 4 + 12 + 32)


def test_scan_with_axes_and_directions():
    proto = model(
        """(float[2] s0, float[2, t] xs) => (float[2] s, float[2, t] all) {
            s, all = Scan(s0, xs) <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = step (float[2] old, float[2] x) => (float[2] new, float[2] out) {
                    new = Add(old, x)  out = Mul(new, x)
                }>
        }"""
    )
    assert_imports(proto, {"s0": normal(2), "xs": normal(2, 3)})


def test_only_the_branch_taken_gives_a_gradient():
    sd = load(
        """(float x) => (y) {
            positive = Greater(x, zero)
            y = If(positive) <then_branch = a () => (r) {r = Sqrt(x)},
                              else_branch = b () => (r) {r = Neg(x)}>
        }""",
        zero=0.0,
    )
    assert [sd.grad("y", "x").eval({"x": x}) for x in (4, -1)] == [0.25, -1]


SQUEEZE = """(float[n, DIM] x) => (y) {
    dim = Shape <start = 1> (x)  is_one = Equal(dim, one)
    y = If(is_one) <then_branch = a () => (r) {r = Squeeze(x, one)},
                    else_branch = b () => (r) {r = Identity(x)}>
}"""


def test_a_condition_on_known_dims_picks_its_branch():
    shapes = [load(SQUEEZE.replace("DIM", dim), one=[1])["y"].shape for dim in "13"]
    assert shapes == [("n",), ("n", 3)]


def test_a_condition_on_dynamic_dims_may_guard_a_shape():
    proto = model(
        """(float[n] x) => (float[m] y) {
            n = Shape(x)  is_long = Greater(n, two)
            y = If(is_long) <
                then_branch = a () => (float[p] r) {r, i = TopK(x, two)},
                else_branch = b () => (float[q] s) {s = Identity(x)}>
        }""",
        two=[2],
    )
    assert_imports(proto, {"x": normal(1)}, {"x": normal(5)})
