"""Exported models pass the checker, and give our outputs in onnxruntime."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from samediff import DynamicCustomOp, SameDiff, SameDiffError
from samediff.graph.types import FLOATS
from samediff.ops.cnn.windows import PADDING_MODES
from samediff.testing.arguments import OpArguments
from tests.catalogue.kit import all_cases, few_examples, is_random, sampled
from tests.onnx_.kit import assert_agrees, assert_exports, normal, runtime, trained


def test_a_network_goes_out_and_comes_back(sd):
    x = sd.placeholder("x", ("batch", 1, 6, 6))
    sd.placeholder("labels", ("batch",), "int32")
    h = sd.layers.batch_norm(
        sd.layers.conv(x, 4, 3, padding_mode="same_upper", name="c"), name="bn"
    )
    h = sd.nn.dropout(sd.cnn.max_pool(sd.nn.relu(h), 2)).stop_gradient()
    h = sd.layers.layer_norm(sd.array.flatten(h, 1), name="norm")
    y = sd.nn.softmax(sd.layers.dense(sd.nn.gelu_tanh(h), 3, name="head")).rename("y")
    sd["bn/mean"].value = normal(4)
    feeds = [{"x": normal(n, 1, 6, 6)} for n in (1, 3)]
    proto = assert_exports([y], *feeds)
    assert [x.name for x in proto.graph.input] == ["x"]
    back = SameDiff.from_onnx(proto)
    assert_agrees(back, proto, *feeds)
    assert trained(back) == trained(sd) and back["x"].shape == x.shape


def test_outputs_that_are_inputs_weights_or_equal(sd):
    x, w = sd.placeholder("x", (2,)), sd.var("w", [1.0, 2.0])
    outputs = [
        x,
        w,
        (x * w).rename("a"),
        (x * w).rename("b"),
        (+x).rename("c"),
        sd.constant(3, "d"),
    ]
    assert_exports(outputs, {"x": normal(2)})


def test_gradients_of_what_was_broadcast(sd):
    x, row = sd.placeholder("x", ("batch", None, 3)), sd.placeholder("row", (None, 1))
    weights = [sd.var("bias", normal(3)), sd.var("gain", 2.0), row]
    slopes = sd.grad(sd.math.sin((x + weights[0]) * weights[1] * row), weights)
    assert_exports(slopes, *({"x": normal(2, 4, 3), "row": normal(n, 1)} for n in (1, 4)))


def test_loops_and_branches(sd):
    xs, n = sd.placeholder("xs", ("t", "b", 2)), sd.placeholder("n", (), "int64")
    w, start = sd.var("w", normal(2, 2)), xs.sum(0)

    def step(h, x):
        inner = sd.while_loop(lambda v: abs(v).max() > 1, lambda v: v / 2, h @ w + x)
        return inner, sd.cond(x.sum() > 0, lambda: inner, lambda: -x)

    loop = sd.add_loop()
    total = loop.add_recurrence(start)
    total.set_next(total.output + 1)
    loop.add_trip_limit(total.output.max() < 4, "while")
    unbounded = loop.add_loop_output(total.output, "concatenate", length=20)
    guarded = sd.add_loop()
    row = guarded.add_iterator(xs)
    guarded.add_trip_limit(n, "count")
    guarded.add_trip_limit(row.max() < 1, "while")
    outputs = [
        *sd.scan(step, start, xs),
        *sd.scan(step, start, xs, reverse=True),
        sd.while_loop(lambda v: v.sum() < 9, lambda v: v + 1, start, max_iterations=n),
        unbounded,
        guarded.add_loop_output(2 * row, "reverse"),
    ]
    feeds = [{"xs": normal(t, b, 2), "n": np.int64(t)} for t, b in ((4, 3), (1, 1))]
    assert_exports(outputs, *feeds)


def test_an_exported_loop_imports_again(sd):
    xs = sd.placeholder("xs", ("t", 2))
    outputs = sd.scan(lambda h, x: (sd.math.tanh(h + x), h), xs[0], xs, reverse=True)
    proto = assert_exports(outputs, {"xs": normal(3, 2)})
    assert_agrees(SameDiff.from_onnx(proto), proto, {"xs": normal(5, 2)})


def test_indexing(sd):
    x, i = sd.placeholder("x", ("a", 4, "c", 3)), sd.placeholder("i", (2, 2), "int32")
    n = sd.array.size(x, 2)
    keys = [
        np.s_[-1, ::-2, None, 1:], np.s_[..., 0], np.s_[:, i], np.s_[:, i, i[0]], np.s_[:, i, :, 1],
        np.s_[None, 0, :, i], np.s_[:, :, : n - 1], np.s_[:, i, ..., i, :], np.s_[:, 3:0:-1],
    ]  # fmt: skip
    feeds = {"x": normal(2, 4, 5, 3), "i": np.array([[0, -1], [2, 1]], "int32")}
    assert_exports([x[key] for key in keys], feeds)


@pytest.mark.parametrize("size", [7, "size"])
def test_every_padding_mode(sd, size):
    x, kernel, outputs = sd.placeholder("x", (1, 2, size)), sd.var("k", normal(2, 2, 3)), []
    for mode in PADDING_MODES:
        geometry = {"stride": 3, "padding": [(1, 2)], "padding_mode": mode}
        outputs += [
            sd.cnn.conv(x, kernel, dilation=2, **geometry),
            sd.cnn.deconv(x, kernel, output_padding=2, **geometry),
            sd.cnn.max_pool(x, 3, **geometry),
            sd.cnn.avg_pool(x, 2, **geometry),
            sd.cnn.avg_pool(x, 3, count_padding=True, **geometry),
        ]
    assert_exports(outputs, *({"x": normal(1, 2, n)} for n in ([7] if size == 7 else [6, 8])))


def test_attention_with_groups_and_an_empty_row(sd):
    q, k = sd.placeholder("q", ("b", "t", 4, 2)), sd.placeholder("k", ("b", "t", 2, 2))
    y = sd.nn.dot_product_attention(q, k, -k, np.array([False, True, True]), causal=True)
    assert_exports([y], {"q": normal(2, 3, 4, 2), "k": normal(2, 3, 2, 2)})


def test_random_draws_stay_random(sd):
    x = sd.placeholder("x", ("n",))
    _, rows = sd.scan(lambda c, _: (c, sd.random.normal(3.0, size=sd.array.shape(x))), 0, length=2)
    first, second = runtime(sd.to_onnx([rows.rename("y")]))({"x": normal(2000)})["y"]
    assert abs(first.mean() - 3) < 0.2 and (first != second).any()


def test_all_ops_without_an_onnx_form_are_in_one_error(sd):
    class Private(DynamicCustomOp):
        op_name = "private_to_the_export_test"

        def lower(self, x):
            return x

    x = sd.placeholder("x", (2, 2))
    y = sd.cond(x.sum() > 0, lambda: sd.linalg.inv(x), lambda: Private(sd, x).output_variable())
    with pytest.raises(SameDiffError, match=r"(?s)inv node .*private_to_the_export_test node"):
        sd.to_onnx([y])


def test_an_op_of_the_users_own_is_written_by_its_onnx_name(sd):
    class Leaky(DynamicCustomOp):
        op_name, onnx_name = "leaky_for_the_export_test", "LeakyRelu"
        alpha: float

        def lower(self, x):
            return x * (x > 0) + self.alpha * x * (x < 0)

    y = Leaky(sd, sd.placeholder("x", (5,)), alpha=0.25).output_variable()
    assert_exports([y], {"x": normal(5)})


# onnxruntime has no kernel for these, and a narrower dtype would lose digits.
WITHOUT_ALL_KERNELS = {"float64", "uint64"}
TOLERANCES = {"float16": 2e-2, "bfloat16": 2e-1}


def check_export(case, arguments, floats, integers):
    """Inputs and outputs cross in common dtypes, since onnxruntime's NumPy side lacks bfloat16."""
    sd, rng = SameDiff(), np.random.default_rng(0)
    feeds = arguments.draw(rng)
    if integers and integers.startswith("u"):  # a negative float has no unsigned value
        feeds = {k: np.asarray(abs(v)) for k, v in feeds.items()}
    shapes = dict(zip(feeds, arguments.declared_shapes("mixed", rng), strict=True))
    inputs = [
        sd.placeholder(k, shapes[k], v.dtype).astype(
            floats if v.dtype in FLOATS and floats else integers or v.dtype
        )
        for k, v in feeds.items()
    ]
    try:
        results = arguments.apply(case.function, inputs, sd)
        outputs = [y.astype("float64") if y.dtype in FLOATS else +y for y in results]
        sd.output(feeds, outputs)
    except SameDiffError:
        assert integers, "Only a change to integers may leave the op's domain."
        return
    try:
        onnx.checker.check_model(sd.to_onnx(outputs), full_check=True)
        # onnxruntime mishandles empty tensors in several ops.
        if not is_random(outputs) and all(value.size for value in feeds.values()):
            assert_exports(outputs, feeds, tolerance=TOLERANCES.get(floats, 1e-4))
    except SameDiffError as error:
        assert "no form in ONNX" in str(error)
    except NoKernel:
        assert WITHOUT_ALL_KERNELS & {x.dtype.name for x in inputs}


@pytest.mark.parametrize("name", sampled(16))
def test_the_catalogue_in_each_dtype(name):
    case = all_cases()[name]

    @few_examples
    @given(case.arguments)
    def check(drawn):
        for dtype in ("float32", "float16", "bfloat16", "float64"):
            check_export(case, OpArguments(drawn), dtype, None)
        for dtype in (
            "bool",
            "int8",
            "int16",
            "int32",
            "int64",
            "uint8",
            "uint16",
            "uint32",
            "uint64",
        ):
            check_export(case, OpArguments(drawn), None, dtype)

    check()
