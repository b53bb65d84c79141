"""What an imported graph is like: its names, weights, dims and functions."""

import numpy as np
import onnx
import optax
import pytest

from samediff import SameDiff, SameDiffError, TrainingConfig, VariableType
from samediff.onnx import converter
from samediff.onnx.registry import CONVERTERS
from tests.onnx_.kit import assert_imports, load, model, normal, trained


def test_an_initializer_is_a_trainable_weight():
    sd = load("(float[1, 2] x) => (y) {y = MatMul(x, W)}", W=[[5.0], [6.0]])
    assert sd["W"].kind is VariableType.VARIABLE and sd["W"].trainable
    assert sd.grad("y", "W").eval({"x": [[1, 2]]}).tolist() == [[1], [2]]


@pytest.mark.parametrize("three", [3.0, [3.0]])
def test_equal_weights_are_never_merged(three):
    sd = load("() => (y) {y = Mul(w, w)}", w=three)
    assert sd.grad("y", "w").eval() == 6
    sd = load("() => (y) {y = Mul(w, v)}", w=three, v=three)
    assert [g.eval() for g in sd.grad("y", ["w", "v"])] == [3, 3]


def test_weights_that_torch_merged_are_parted():
    proto = model("() => (y) {v = Identity(w) y = Mul(w, v)}", w=[3.0, 3.0])
    assert trained(SameDiff.from_onnx(proto)) == {"w"}
    proto.producer_name = "pytorch"
    sd = SameDiff.from_onnx(proto)
    assert [g.eval().tolist() for g in sd.grad("y", ["w", "v"])] == [[3, 3], [3, 3]]


def test_slice_to_the_largest_integer():
    sd = load("(float[n] x) => (y) {y = Slice(x, start, end)}", start=[1], end=[2**63 - 1])
    assert sd["y"].eval({"x": [0, 1, 2, 3]}).tolist() == [1, 2, 3]


def test_integer_division_rounds_towards_zero():
    sd = load("(int64[2] a, int64[2] b) => (y) {y = Div(a, b)}")
    assert sd["y"].eval({"a": [-7, 7], "b": [2, -2]}).tolist() == [-3, -3]


@pytest.mark.parametrize(("opset", "expected"), [(11, 0.25), (13, 0.5)])
def test_softmax_by_opset(opset, expected):
    sd = load("(float[1, 2, 2] x) => (y) {y = Softmax <axis = 1> (x)}", opset)
    np.testing.assert_array_equal(
        sd["y"].eval({"x": np.zeros((1, 2, 2))}), np.full((1, 2, 2), expected)
    )


def test_shape_arithmetic_keeps_a_named_dim():
    sd = load(
        """(float[batch, 2, 3] x) => (y) {
            batch = Shape <end = 1> (x)  shape = Concat <axis = 0> (batch, rest)
            y = Reshape(x, shape)
        }""",
        rest=[-1],
    )
    assert sd["x"].shape == ("batch", 2, 3) and sd["y"].shape == ("batch", 6)
    assert [sd["y"].eval({"x": normal(n, 2, 3)}).shape for n in (1, 4)] == [(1, 6), (4, 6)]


def test_dims_with_no_real_name_need_not_agree():
    sd = load('(float["?", "?"] x) => (y) {y = Neg(x)}')
    assert sd["y"].eval({"x": normal(2, 3)}).shape == (2, 3)


@pytest.mark.parametrize("mask", ["Add(x, mask)", "Where(keep, x, lowest)"])
def test_a_mask_constant_stays_finite_in_a_float16_engine(mask):
    sd = load(
        f"""(float[2, 2] q) => (y) {{
            x = MatMul(q, w)  scores = {mask}  p = Softmax(scores)  y = MatMul(p, w)
        }}""",
        w=[[1.0, 2.0], [3.0, 4.0]],
        mask=[[0.0, -3.4e38], [-3.4e38, -3.4e38]],
        keep=[[True, False], [False, False]],
        lowest=-3.4e38,
    )
    context = sd.build_engine(["y"], precision="float16").create_execution_context()
    y = context.execute({"q": normal(2, 2)})["y"]
    assert np.isfinite(y).all() and y[0].tolist() == [1, 2]


def test_only_weights_are_trained():
    sd = load(
        """(float[n, 1, 2, 2] x) => (y) {
            a = Mul(x, half)  b = Pow(a, exponent)  c = Add(b, epsilon)  d = Sqrt(c)
            e = Add(d, mask)  f = Clip(e, low, high)  doubled = Add(scales, scales)
            g = Resize(f, , doubled)  h = Mul(g, gain)  i = Add(h, bias)  y = ArgMax(i)
        }""",
        half=0.5, exponent=[2.0], epsilon=[1e-5], mask=[0.0, -np.inf], low=[0.0], high=[6.0],
        scales=[0.5, 0.5, 1.0, 1.0], gain=[1.0, 2.0, 3.0, 4.0], bias=[0.0],
    )  # fmt: skip
    assert trained(sd) == {"gain", "bias"}
    assert sd["g"].shape == ("n", 1, 4, 4)


def test_batch_norm_fine_tunes_like_the_layer():
    sd = load(
        "(float[n, 2] x) => (y) {y = BatchNormalization <momentum = 0.75> (x, s, b, m, v)}",
        s=[1.0, 1.0], b=[0.0, 0.0], m=[0.0, 0.0], v=[1.0, 1.0],
    )  # fmt: skip
    assert trained(sd) == {"s", "b"}
    feeds = {"x": [[0, 4], [2, 8]]}
    np.testing.assert_allclose(sd["y"].eval(feeds), feeds["x"], 1e-4)
    np.testing.assert_allclose(sd["y"].eval(feeds, training=True), [[-1, -1], [1, 1]], 1e-4)
    sd.set_loss_variables(sd["y"].sum())
    sd.set_training_config(TrainingConfig(optimizer=optax.sgd(0.1)))
    sd.train_step(feeds)
    np.testing.assert_allclose([sd["m"].value, sd["v"].value], [[0.25, 1.5], [1.25, 2.75]])
    sd.freeze(before="y")
    np.testing.assert_array_equal(sd["y"].eval(feeds, training=True), sd["y"].eval(feeds))


def test_dropout_drops_in_training_only():
    sd = load("(float[1000] x) => (y, mask) {y, mask = Dropout <ratio = 0.5> (x)}", 10)
    feeds = {"x": np.ones(1000)}
    assert all(value.all() for value in sd.output(feeds, "y", "mask").values())
    found = sd.output(feeds, "y", "mask", training=True)
    np.testing.assert_array_equal(found["y"], 2 * found["mask"])
    assert 400 < found["mask"].sum() < 600


def test_every_tensor_keeps_its_name_through_saving(tmp_path):
    sd = load(
        """(float[n, 4] x) => (y, x) {
            c = Constant <value_floats = [1.0, 2.0]> ()  same = Identity(x)
            a, b = Split <axis = 1> (same)  "dense/out:0" = Mul(a, c)  y = Add("dense/out:0", b)
        }"""
    )
    sd.save(tmp_path / "model")
    names, feeds = ["x", "c", "same", "a", "b", "dense/out:0", "y"], {"x": [[1, 2, 3, 4]]}
    found = SameDiff.load(tmp_path / "model").output(feeds, names)
    assert list(found) == names and found["y"].tolist() == [[4, 8]]


def test_local_functions_with_attributes_and_defaults():
    proto = model(
        """(float[n] x) => (float[n] a, float[n] b) {a = my.Twice <slope = 0.5> (x)  b = my.Leak(x)}
        <domain: "my", opset_import: ["" : 17]>
        Leak <slope: float = 0.25> (x, high) => (y) {
            leaky = LeakyRelu <alpha: float = @slope> (x)  y = Clip(leaky, , high)
        }
        <domain: "my", opset_import: ["" : 17, "my" : 1]>
        Twice <slope> (x) => (y) {
            high = Constant <value_float = 1.0> ()
            once = my.Leak <slope: float = @slope> (x, high)
            y = my.Leak <slope: float = @slope> (once)
        }""",
        domains=["my"],
    )
    found = SameDiff.from_onnx(proto).output({"x": [-4, 2]}, "a", "b")
    assert found["a"].tolist() == [-1, 1] and found["b"].tolist() == [-1, 2]


def test_a_converter_of_the_users_own():
    proto = model("(float[2] x) => (y) {y = my.Scale <by = 3.0> (x)}", domains=["my"])
    with pytest.raises(SameDiffError, match=r"the op my\.Scale"):
        SameDiff.from_onnx(proto)

    @converter("Scale", domain="my")
    def scale(node, x, *, by):
        return node.sd.math.multiply(x, by)

    try:
        assert SameDiff.from_onnx(proto).grad("y", "x").eval({"x": [1, 2]}).tolist() == [3, 3]
    finally:
        del CONVERTERS["my", "Scale"]


IMAGE = "float[n, 2, h, w] x"
FORMS = {
    "attributes at opset 9": (
        9,
        """a = Slice <starts = [1], ends = [-1], axes = [2]> (x)  b = Clip <min = -1.0> (a)
        c = Pad <pads = [0, 0, 1, -1, 0, 0, 2, 0], value = 2.0> (b)  d = Unsqueeze <axes = [0]> (c)
        e, f = Split <axis = 2, split = [1, 1]> (d)  g = Squeeze <axes = [2]> (f)
        h, i = TopK <k = 2> (g)  y = ReduceL2 <axes = [0, -1]> (h)""",
    ),
    "upsample": (9, "y = Upsample(x, up)"),
    "early linear resize": (10, 'y = Resize <mode = "linear"> (x, up)'),
    "early nearest resize": (10, "y = Resize(x, down)"),
    "resize to computed sizes": (
        18,
        """shape = Shape(x)  sizes = Add(shape, more)
        y = Resize <mode = "cubic",
                    coordinate_transformation_mode = "align_corners"> (x, , , sizes)""",
    ),
    "antialias": (18, 'y = Resize <mode = "linear", antialias = 1> (x, , down)'),
    "early softmaxes": (11, "a = LogSoftmax <axis = 2> (x)  b = Hardmax(a)  y = Add(a, b)"),
    "zeros in a new shape": (13, "y = Reshape(x, keep)"),
    "expand both ways": (
        13,
        """a = ReduceMax <axes = [2]> (x)  b = Transpose <perm = [0, 1, 3, 2]> (a)
        s = Shape(b)  y = Expand(a, s)""",
    ),
    "backward slice": (13, "y = Slice(x, minus, lowest, two, minus)"),
    "sequences": (
        17,
        """parts = SplitToSequence <axis = 1, keepdims = 0> (x)  n = SequenceLength(parts)
        last = SequenceAt(parts, back)  more_parts = SequenceInsert(parts, last, n)
        fewer = SequenceErase(more_parts, back)  other = Neg(last)
        all = SequenceInsert(fewer, other, back)
        sums = SequenceMap(all, last) <body = f (float[n, h, w] a, float[n, h, w] b)
                                       => (float[n, h, w] c) {c = Add(a, b)}>
        y = ConcatFromSequence <axis = -1, new_axis = 1> (sums)""",
    ),
    "uneven split": (18, "a, y = Split <axis = 2, num_outputs = 2> (x)"),
    "pool that rounds up": (
        17,
        """y = MaxPool <kernel_shape = [2, 2], strides = [2, 3], pads = [1, 0, 1, 1],
                        ceil_mode = 1> (x)""",
    ),
    "same convolution": (11, 'y = Conv <auto_pad = "SAME_LOWER", strides = [2, 1]> (x, kernel)'),
    "grid sample": (
        16,
        """grid = Transpose <perm = [0, 2, 3, 1]> (x)
        y = GridSample <padding_mode = "reflection", mode = "bicubic"> (x, grid)""",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_with_dynamic_dims(form):
    opset, nodes = FORMS[form]
    proto = model(
        f"({IMAGE}) => (y) {{{nodes}}}", opset, up=[1.0, 1.0, 2.0, 1.5], down=[1.0, 1.0, 0.6, 0.5],
        more=[0, 0, 3, -1], keep=[0, -1, 0], minus=[-1], lowest=[-(2**63)], two=[2], back=-1,
        kernel=normal(3, 2, 2, 3),
    )  # fmt: skip
    assert_imports(proto, {"x": normal(1, 2, 5, 6)}, {"x": normal(2, 2, 4, 7)})


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LSTM", 'direction = "bidirectional", clip = 0.8'),
        ("LSTM", 'direction = "reverse", input_forget = 1'),
        ("GRU", 'direction = "bidirectional"'),
        ("GRU", 'linear_before_reset = 1, activations = ["HardSigmoid", "LeakyRelu"], '
                "activation_alpha = [0.3, 0.1], activation_beta = [0.4]"),
        ("RNN", 'direction = "reverse", activations = ["Relu"]'),
    ],
)  # fmt: skip
def test_recurrent_layers_with_lengths(op, attributes):
    gates, d = {"RNN": 1, "GRU": 3, "LSTM": 4}[op], 1 + ("bidirectional" in attributes)
    more, cell = (", c0, P", ", c") if op == "LSTM" else ("", "")
    proto = model(
        f"""(float[t, 3, 2] x, int32[3] lengths) => (y, h{cell}) {{
            y, h{cell} = {op} <hidden_size = 4, {attributes}> (x, W, R, B, lengths, h0{more})
        }}""",
        W=normal(d, 4 * gates, 2), R=normal(d, 4 * gates, 4) / 2, B=normal(d, 8 * gates),
        h0=normal(d, 3, 4), c0=normal(d, 3, 4, seed=1), P=normal(d, 12),
    )  # fmt: skip
    assert_imports(proto, {"x": normal(5, 3, 2), "lengths": np.array([5, 1, 3], "int32")})


def test_random_draws():
    sd = load(
        """(float[1, 2] logits) => (a, b, c) {
            a = RandomNormal <shape = [2000], mean = 3.0, scale = 0.5> ()
            b = RandomUniformLike <low = -2.0, high = 0.0> (a)
            c = Multinomial <sample_size = 2000> (logits)
        }"""
    )
    a, b, c = sd.output({"logits": np.log([[0.2, 0.8]])}, "a", "b", "c").values()
    np.testing.assert_allclose(
        [a.mean(), a.std(), b.mean(), c.mean()], [3, 0.5, -1, 0.8], atol=0.05
    )


def test_masks_that_are_constant():
    proto = model(
        "(float[3] x) => (a, b) {a = NonZero(mask)  b = Compress(x, mask)}",
        mask=[True, False, True],
    )
    assert_imports(proto, {"x": normal(3)})


def test_outputs_checks_and_builds_only_what_they_need():
    make = onnx.helper.make_node
    inner = [onnx.helper.make_tensor_value_info("inner", 1, ())]
    side = onnx.helper.make_graph([make("Add", ["h", "w"], ["inner"])], "side", [], inner)
    nodes = [
        make("Neg", ["x"], ["h"]),
        make("If", ["flag"], ["y"], then_branch=side, else_branch=side),
        make("Mystery", ["y", "words"], ["z"], domain="own"),
    ]
    declared = {"x": 1, "flag": 9, "words": 8, "z": 1}
    *inputs, z = (onnx.helper.make_tensor_value_info(k, v, ()) for k, v in declared.items())
    w = onnx.numpy_helper.from_array(np.array(5, "float32"), "w")
    whole = onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", inputs, [z], [w]))
    assert SameDiff.from_onnx(whole, outputs=["y"])["y"].eval({"x": 2, "flag": True}) == 3
    with pytest.raises(SameDiffError, match="no tensor 'yy'"):
        SameDiff.from_onnx(whole, outputs="yy")
