"""Each pass fires where it should, and leaves values and gradients as they were."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samediff import CompilerOptions, SameDiff, SameDiffError
from samediff.compiler.options import PASS_NAMES
from samediff.compiler.passes import pointwise
from samediff.compiler.target import Target
from samediff.graph.rules import is_product
from samediff.graph.traversal import nested_ops
from samediff.ops.cnn.windows import PADDING_MODES
from tests.compiler.support import normal, op_names, optimised_ops
from tests.targets import T4, compiling_for, flash_target


@pytest.fixture
def sd():
    return SameDiff(dtype="float64")


@pytest.fixture(autouse=True, scope="module")
def gpu_passes_everywhere():
    """They emit ordinary ops, so any device can check them."""
    local = Target.local()
    with pytest.MonkeyPatch.context() as patch, compiling_for(T4 if local.is_cpu else local):
        patch.setattr(pointwise, "_FEWEST_PIXELS", 0)
        yield


def check_preserved(sd, y, feeds=None, training=False):
    """Compares `y` and its gradients with and without passes, and gives the ops that are left."""
    weights = [v for v in sd.variables() if v.trainable]
    outputs = [y, *sd.grad(sd.math.sin(y), weights)]
    results = []
    for disabled in (PASS_NAMES, ()):
        sd.compiler_options = CompilerOptions(disabled_passes=disabled)
        sd._next_evaluation = lambda: 0
        results.append([*sd.output(feeds, outputs, training=training).values(), y.eval(feeds)])
    for plain, optimised in zip(*results, strict=True):
        np.testing.assert_allclose(optimised, plain, rtol=1e-9, atol=1e-10)
    return op_names([y], feeds)


def weight(sd, *shape):
    number = len(sd.variables())
    return sd.var(f"w{number}", normal(*shape, seed=number) * 0.5)


def batch_norm(sd, x, axis=1):
    name = f"bn{len(sd.variables())}"
    y = sd.layers.batch_norm(x, axis=axis, name=name)
    for i, part in enumerate(("scale", "offset", "mean", "variance")):
        sd[f"{name}/{part}"].value = 0.5 + np.abs(normal(x.shape[axis], seed=i))
    return y


def spelled_layer_norm(sd, x):
    centered = x - x.mean(-1, keepdims=True)
    return centered / sd.math.sqrt((centered**2).mean(-1, keepdims=True) + 1e-5)


def spelled_attention(sd, x):
    q, k, v = (x @ weight(sd, x.shape[-1], x.shape[-1]) + weight(sd, x.shape[-1]) for _ in "qkv")
    return sd.nn.softmax(q @ sd.array.swapaxes(k, -1, -2) / 2 + weight(sd, x.shape[-2])) @ v


def recurrent(sd, x):
    a, b, c = (weight(sd, x.shape[-1], x.shape[-1]) for _ in "abc")
    bias = weight(sd, x.shape[-1])

    def step(h, row):
        h = sd.math.tanh(row @ a + h @ b + bias)
        return h, h @ c

    return sd.scan(step, x[0], x, reverse=x.shape[-1] % 2 == 1)[1]


# Each keeps a value of rank 4.
STEPS = {
    "conv": lambda sd, x: sd.layers.conv(x, 3, 3, padding=1, bias=normal(3)),
    "pointwise": lambda sd, x: sd.layers.conv(x, 3, 1),
    "strided": lambda sd, x: sd.layers.conv(x, 2, 3, stride=2, padding_mode="same_lower"),
    "batch_norm": batch_norm,
    "batch_norm_last": lambda sd, x: batch_norm(sd, x, 3),
    "dense": lambda sd, x: sd.layers.dense(x, 4, bias=normal(4)),
    "relu": lambda sd, x: sd.nn.relu(x),
    "max_pool": lambda sd, x: sd.cnn.max_pool(x, 2, 1, padding_mode="same_upper"),
    "avg_pool": lambda sd, x: sd.cnn.avg_pool(x, 2, padding_mode="same_upper"),
    "residual": lambda sd, x: x + sd.math.sin(x) * sd.math.sin(x),
    "concatenate": lambda sd, x: sd.array.concatenate([x, sd.math.cos(x)], 1),
    "gate": lambda sd, x: x * x.mean((2, 3))[:, :, None, None] - x.sum(1)[:, None],
    "across": lambda sd, x: x + x.max((0, 2), keepdims=True) + x.sum(2)[:, :, None],
    "constant": lambda sd, x: x * sd.math.exp(sd.constant(normal(x.shape[-1])) / 3),
    "gelu": lambda sd, x: x * 0.5 * (1 + sd.math.erf(x / math.sqrt(2))),
    "silu": lambda sd, x: x * sd.nn.sigmoid(x),
    "gated": lambda sd, x: sd.nn.swish(x) * sd.math.cos(x),
    "patches": lambda sd, x: sd.layers.conv(sd.array.tile(x, (2, 2)), 3, 2, stride=2),
    "layer_norm": spelled_layer_norm,
    "attention": spelled_attention,
    "recurrent": recurrent,
    "dropout": lambda sd, x: sd.nn.dropout(x, 0.3),
    "scale_gradient": lambda sd, x: sd.gradient.scale(x, 0.5),
}


@settings(max_examples=max(25, settings.default.max_examples))
@given(st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=5), st.booleans())
def test_random_graphs(steps, training):
    sd = SameDiff(dtype="float64")
    x = sd.placeholder("x", ("batch", 2, 5, 4)) * weight(sd, 2, 5, 4)
    for step in steps:
        x = STEPS[step](sd, x)
    check_preserved(sd, x, {"x": normal(3, 2, 5, 4)}, training)


def test_batch_norm_folds_and_transposes_cancel(sd):
    x = sd.placeholder("x", (2, 3, 6, 6))
    for _ in range(3):
        x = sd.nn.relu(batch_norm(sd, sd.layers.conv(x, 3, 3, padding=1, bias=normal(3))) + x)
    feeds = {"x": normal(2, 3, 6, 6)}
    assert "batch_norm" not in check_preserved(sd, x, feeds)
    transposed = [op.args[0] for op in optimised_ops([x], feeds) if op.op_name == "transpose"]
    assert sum(v.shape[0] == 2 for v in transposed) == 2


def test_batch_norm_stays_where_its_input_is_needed(sd):
    h = sd.layers.conv(weight(sd, 2, 3, 4, 4), 3, 1)
    assert "batch_norm" in check_preserved(sd, batch_norm(sd, h) + h)


def test_constants_fold_and_duplicates_merge(sd):
    w, c = weight(sd, 3), sd.constant([1.0, 2.0, 3.0])
    names = check_preserved(sd, sd.math.tanh(w) * sd.math.tanh(w) * sd.math.exp(c + 1))
    assert names.count("tanh") == 1
    assert "exp" not in names


def test_equal_weights_are_never_merged(sd):
    a, b = sd.var("a", 3.0), sd.var("b", 3.0)
    y = a * a + 2 * b * b
    assert [g.eval() for g in sd.grad(y, [a, b])] == [6, 12]


def test_unread_carries_are_pruned(sd):
    w = weight(sd, 3)
    (y, _), _ = sd.scan(lambda c, _: ((c[0] * w, sd.math.exp(c[1])), c[0]), (w, w), length=3)
    assert "exp" not in check_preserved(sd, y)


def test_sibling_products_merge(sd):
    x = weight(sd, 5, 3)
    a, b, c = (sd.layers.dense(x, n, bias=normal(n)) for n in (2, 2, 1))
    assert check_preserved(sd, a * b * c).count("matmul") == 1


@pytest.mark.parametrize(("target", "count"), [(T4, 1), (Target("cpu"), 2)])
def test_large_sibling_products_merge_only_on_a_gpu(sd, target, count):
    x = weight(sd, 2, 256)
    y = sd.layers.dense(x, 256) * sd.layers.dense(x, 256)
    with compiling_for(target):
        assert check_preserved(sd, y).count("matmul") == count


def test_loops_keep_only_the_products_that_need_the_carry(sd):
    y = recurrent(sd, weight(sd, 6, 2, 4))
    check_preserved(sd, y)
    gradients = sd.grad(y, [v for v in sd.variables() if v.trainable])
    loops = [op for op in optimised_ops([y, *gradients]) if op.op_name == "scan"]
    counts = [sum(is_product(op) for op in nested_ops(s.body.outputs)) for s in loops]
    assert counts == [1, 1]
    assert [loop.unroll for loop in loops] == [6, 6]


def test_a_checkpointed_loop_keeps_its_work(sd):
    w, xs = weight(sd, 3, 3), weight(sd, 5, 3)
    y, _ = sd.scan(lambda h, x: (sd.math.tanh(h + x @ w), None), xs[0], xs, checkpoint=True)
    assert "map" not in check_preserved(sd, y)


@settings(max_examples=max(12, settings.default.max_examples))
@given(st.data())
def test_pooling(data):
    sd, rank = SameDiff(dtype="float64"), data.draw(st.integers(1, 2))
    numbers = lambda low, high: data.draw(st.tuples(*[st.integers(low, high)] * rank))  # noqa: E731
    x = weight(sd, 2, 2, *numbers(3, 7))
    if data.draw(st.booleans()):
        x = sd.nn.relu(sd.layers.conv(x, 2, 1, bias=normal(2)))
    padding = list(zip(numbers(0, 1), numbers(0, 1), strict=True))
    mode = data.draw(st.sampled_from(PADDING_MODES[2:] + PADDING_MODES[:1]))
    y = sd.cnn.max_pool(x, numbers(2, 3), numbers(1, 4), padding, mode)
    y = sd.array.where(sd.math.isfinite(y), y, 0)
    check_preserved(sd, y)
    assert not any(
        op.op_name == "vjp" and op.forward.op_name == "max_pool"
        for op in optimised_ops([sd.grad(y, sd["w0"])])
    )


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_strides_fold(sd, mode):
    y = sd.layers.conv(
        weight(sd, 1, 3, 9, 10), 2, (7, 4), stride=2, padding=(3, 1), padding_mode=mode
    )
    check_preserved(sd, y)
    assert [op.stride for op in optimised_ops([y]) if op.op_name == "conv"] == [(1, 1)]


def test_column_sums_split(sd):
    y = sd.layers.dense(weight(sd, 8, 128, 2), 3, name="layer")
    check_preserved(sd, y)
    assert "fence" in op_names([sd.grad(y * y, sd["layer/bias"])])


def test_an_unknown_pass_is_an_error():
    with pytest.raises(SameDiffError, match="Did you mean 'fuse_gelu'"):
        CompilerOptions(disabled_passes=["fuse_glu"])


@pytest.mark.parametrize(
    ("becomes_a_product", "options"),
    [
        (True, {}),
        (False, {"stride": 2, "padding": 2}),
        (False, {"padding": 1}),
        (False, {"groups": 2}),
    ],
)
def test_pointwise_convolutions(sd, becomes_a_product, options):
    y = sd.layers.conv(weight(sd, 2, 4, 4, 4), 6, 1, bias=normal(6), **options)
    assert ("conv" not in check_preserved(sd, y)) == becomes_a_product


@pytest.mark.parametrize(
    ("becomes_a_product", "size", "options"),
    [(True, 6, {}), (False, 7, {}), (False, 4, {"padding": 1}), (False, 6, {"stride": 1})],
)
def test_patches(sd, becomes_a_product, size, options):
    y = sd.layers.conv(weight(sd, 2, 3, size, 4), 5, (3, 2), **{"stride": (3, 2)} | options)
    assert ("conv" not in check_preserved(sd, y)) == becomes_a_product


@pytest.mark.parametrize(("batch", "products"), [(2, 1), (200, 3)])
def test_a_large_packed_projection_is_three_products(batch, products):
    sd = SameDiff()
    x = sd.placeholder("x", (batch, 6, 8))
    packed = sd.layers.dense(x, 24, bias=normal(24)).reshape(batch, 6, 3, 2, 4)
    q, k, v = sd.array.unstack(packed.transpose(2, 0, 3, 1, 4))
    y, feeds = sd.nn.softmax(q @ k.transpose(0, 1, 3, 2)) @ v, {"x": normal(*x.shape)}
    engine = sd.build_engine([y])
    names = [op.op_name for op in nested_ops(engine._router.variants()[0].compilation.outputs)]
    assert names.count("matmul") + names.count("vector_kernel") == products
    sd.compiler_options = CompilerOptions(disabled_passes=PASS_NAMES)
    found = engine.create_execution_context().execute(feeds)[y.name]
    np.testing.assert_allclose(found, y.eval(feeds), atol=1e-4)


def test_a_model_that_goes_channels_last_and_back_by_itself_is_not_transposed(sd):
    x = h = sd.var("x", normal(2, 4, 5, 5))
    for _ in range(2):
        mixed = sd.layers.dense(sd.layers.conv(h, 4, 3, padding=1).transpose(0, 2, 3, 1), 4)
        h = h + mixed.transpose(0, 3, 1, 2) * sd.constant(normal(4, 1, 1), dtype="float32")
    moved = [op for op in optimised_ops([h]) if op.op_name == "transpose"]
    assert len([op for op in moved if op.args[0].shape[0] == x.shape[0]]) == 2  # in, and out
    found, sd.compiler_options = h.eval(), CompilerOptions(disabled_passes=PASS_NAMES)
    np.testing.assert_allclose(found, h.eval(), 1e-4, 1e-5)


def test_all_sizes_of_an_engine_share_one_copy_of_a_matrix():
    sd = SameDiff(dtype="float16")
    x = sd.placeholder("x", ("rows", 24))
    y = sd.nn.gelu_tanh(sd.layers.dense(x, 16))
    data = [normal(rows, 24).astype("float16") for rows in (1, 300)]
    expected = [y.eval({"x": each}) for each in data]
    with compiling_for(flash_target()):
        engine = sd.build_engine([y], [{"x": [(1, 24), (1, 24), (300, 24)]}], refittable=True)
        found = [engine.create_execution_context().execute({"x": each})[y.name] for each in data]
    assert [
        each.shape for each in engine._router.weights._on_device.values() if each.ndim == 2
    ] == [(16, 24)]
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), atol=5e-3)


def test_a_sequence_that_leaves_its_convolutions_stays_channels_last(sd):
    h = sd.layers.conv(sd.var("x", normal(2, 4, 9)), 6, 3).transpose(0, 2, 1)
    for _ in range(2):
        h = h + sd.layers.dense(sd.nn.layer_norm(h), 6)
    assert {op.axes for op in optimised_ops([h]) if op.op_name == "normalize"} == {(2,)}
