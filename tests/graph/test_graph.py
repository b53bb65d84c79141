"""Variables, names, types, feeds and the executable cache."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from samediff import CompilerOptions, SameDiff, SameDiffError, VariableType
from tests.compiler.support import executable


def test_the_four_kinds(sd):
    made = [sd.var("w", 1.0), sd.constant(2.0), sd.placeholder("x", ()), sd["w"] + 1]
    assert [v.kind for v in made] == list(VariableType)
    assert [len(sd.variables(kind)) for kind in VariableType] == [1, 1, 1, 1]


def test_variables_and_constants_convert(sd):
    c = sd.constant([1.0, 2.0], name="c")
    y = sd.math.exp(c * 0) * c
    assert_array_equal(y.eval(), [1, 2])
    with pytest.raises(SameDiffError, match="convert_to_variable"):
        c.value = [0, 0]
    c.convert_to_variable().value = [3, 4]
    assert c.trainable
    assert_array_equal(y.eval(), [3, 4])
    assert not c.convert_to_constant().trainable
    assert_array_equal(y.eval(), [3, 4])


def test_data_is_copied_in_and_out(sd):
    data = np.ones(300, np.float32)
    c, w = sd.constant(data), sd.var("w", data)
    data[:] = 0
    w.value[:] = 5
    w.eval()[:] = 7
    assert (c + w).eval().sum() == 600
    w.value -= 1
    assert (c + w).eval().sum() == 300


def test_scopes_nest_and_share(sd):
    x = sd.placeholder("x", (1, 2))
    with sd.name_scope("a"), sd.name_scope("b"):
        first = sd.layers.dense(x, 2, name="d")
        assert (x + 1).rename("y").name == "a/b/y"
    with sd.name_scope("a/b", reuse=True):
        second = sd.layers.dense(x, 2, name="d")
        with pytest.raises(SameDiffError, match="Cannot reuse"):
            sd.layers.dense(x, 3, name="d")
    assert [v.name for v in sd.variables(VariableType.VARIABLE)] == ["a/b/d/kernel", "a/b/d/bias"]
    assert not (first - second).eval({x: [[1, 2]]}).any()


def test_a_failed_call_leaves_no_trace(sd):
    x = sd.placeholder("x", (1, 2))
    before = sd.summary()
    with pytest.raises(SameDiffError, match="Did you mean 'relu'"):
        sd.layers.dense(x, 3, activation="rellu", name="d")
    with pytest.raises(ZeroDivisionError):
        sd.scan(lambda c, _: (sd.layers.dense(c, 2).rename("inner"), 1 / 0), x, length=2)
    assert sd.summary() == before
    assert sd.layers.dense(x, 3, name="d").shape == (1, 3)


def test_renaming_a_result_never_renames_an_operand(sd):
    x = sd.placeholder("x", (2,))
    x.astype("float32").rename("same")
    sd.array.shape(x).rename("dims")
    assert x.name == "x"
    assert sd.output({x: [1, 2]}, "dims", "same").keys() == {"dims", "same"}


def test_graphs_do_not_mix(sd):
    x, foreign = sd.var("x", 1.0), SameDiff().var("x", 1.0)
    for call in (lambda: x + foreign, lambda: sd.math.exp(foreign), lambda: sd.grad(x, foreign)):
        with pytest.raises(SameDiffError, match="another SameDiff"):
            call()


def test_a_variable_is_no_array(sd):
    x = sd.placeholder("x", (None,))
    assert len({x, x}) == 1
    for misuse, hint in ((bool, "sd.cond"), (np.asarray, "eval"), (list, "sd.scan")):
        with pytest.raises(SameDiffError, match=hint):
            misuse(x)
    assert (np.ones(2) + x).dtype == np.float32


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("float16", 1.5, "float16"),
        ("int8", 1, "int8"),
        ("int32", 1.5, "float32"),
        ("float64", [0.1], "float64"),
        ("bool", 1, "int64"),
        ("int64", "float16", "float16"),
        ("bfloat16", "float16", "float32"),
        ("uint8", "int8", "int16"),
    ],
)
def test_promotion(sd, a, b, result):
    other = sd.constant([1], dtype=b) if isinstance(b, str) else b
    y = sd.constant([1], dtype=a) + other
    assert y.dtype == y.eval().dtype == result


def test_64_bits_are_real_and_jax_is_left_alone():
    sd = SameDiff(dtype="float64")
    x, n = sd.placeholder("x", ()), sd.placeholder("n", (), "int64")
    w = sd.var("w", 1e-12)
    for result in (lambda f: f(), lambda f: ThreadPoolExecutor().submit(f).result()):
        assert result(lambda: (x + w).eval({x: 1})) == 1 + 1e-12
        assert result(lambda: (n + 1).eval({n: 2**53})) == 2**53 + 1
    assert not jax.config.jax_enable_x64


def test_named_dims_follow_through_ops(sd):
    x = sd.placeholder("x", ("batch", "time", 6))
    assert x.reshape("batch", -1, 2, 3).shape == ("batch", "time", 2, 3)
    assert x.reshape(-1, 6).shape == (None, 6)
    assert sd.array.zeros(("time", 2)).shape == ("time", 2)
    dims = sd.array.shape(x)
    halves = x.reshape(dims[0], dims[1] * 2, 3)
    assert halves.shape == ("batch", None, 3)
    assert halves.eval({x: np.zeros((2, 5, 6))}).shape == (2, 10, 3)


def test_a_fed_size_is_part_of_the_compile_key(sd):
    n = sd.placeholder("n", (), "int32")
    y = sd.array.arange(n).sum()
    assert [y.eval({n: k}) for k in (3, 5, 3)] == [3, 10, 3]
    zeros = sd.array.zeros([(w := sd.var("w", 2.0)).astype("int32")])
    assert zeros.eval().shape == (2,)
    w.value = 3
    assert zeros.eval().shape == (3,)


FEEDS = {
    "list": [[1, 2], [3, 4]],
    "pandas": pd.DataFrame({"a": [1, 3], "b": pd.array([2, 4], "Int64")}),
    "torch": torch.tensor([[1.0, 2], [3, 4]], requires_grad=True),
    "torch bfloat16": torch.tensor([[1, 3], [2, 4]], dtype=torch.bfloat16).T,
    "big-endian": np.array([[1, 2], [3, 4]], ">f4"),
    "strided": np.array([[4, 3], [2, 1]], np.float32)[::-1, ::-1],
    "jax": lambda: jax.numpy.array([[1, 2], [3, 4]]),
}


@pytest.mark.parametrize("kind", FEEDS)
def test_feeds(sd, kind):
    data = FEEDS[kind]() if callable(FEEDS[kind]) else FEEDS[kind]
    assert_array_equal((sd.placeholder("x", (2, 2)) * 2).eval({"x": data}), [[2, 4], [6, 8]])


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"images": [1.0]}, "need a feed for 'labels'"),
        ({"image": [1.0], "labels": [1]}, "Did you mean 'images'"),
        ({"images": [1.0], "labels": [1.5]}, "1.5, which int8 cannot represent"),
        ({"images": [1.0], "labels": [300]}, "300, which int8 cannot represent"),
        ({"images": [1e300], "labels": [1]}, "too large for float32"),
        ({"images": [1.0, 2], "labels": [1]}, "'n' is 2 .* but 1"),
        (
            {"images": [[1.0]], "labels": [1]},
            r"has shape \('n',\), but its feed has shape \(1, 1\)",
        ),
        ({"images": ["a"], "labels": [1]}, "real numbers"),
        ({"images": [[1], [1, 2]], "labels": [1]}, "not an array of numbers"),
        ([[1.0], [1]], "Feeds are a dict"),
    ],
)
def test_bad_feeds(sd, feeds, message):
    y = sd.placeholder("images", ("n",)) + sd.placeholder("labels", ("n",), "int8")
    with pytest.raises(SameDiffError, match=message):
        y.eval(feeds)
    assert y.eval({"images": [1], "labels": [2.0]}) == 3


def test_only_needed_placeholders_are_fed(sd):
    x, _ = sd.placeholder("x", ()), sd.placeholder("unused", ())
    assert (x + 1).eval({x: 1}) == (x + 1).eval({x: 1, "unused": 0}) == 2


def test_blocked_and_integer_gradients(sd):
    w, n = sd.var("w", [1.0, 2.0]), sd.placeholder("n", (), "int32")
    assert_array_equal(sd.grad(sd.var("other", 1.0) * 2, w).eval(), [0, 0])
    with pytest.raises(SameDiffError, match="not a float"):
        sd.grad(w * n, n)


def test_several_losses_add_up(sd):
    w = sd.var("w", 2.0)
    sd.set_loss_variables(w * w, 3 * w)
    listed = len(sd.variables())
    assert sd.calculate_gradients({}) == {"w": 7}
    assert len(sd.variables()) == listed


def test_a_deep_chain_needs_no_recursion(sd):
    y = x = sd.placeholder("x", ())
    for _ in range(5000):
        y = -y
    assert sd.grad(y, x).shape == ()
    assert "10,00" in sd.summary()


def test_the_cache_is_bounded(sd):
    sd.compiler_options = CompilerOptions(cache_size=2)
    y = sd.placeholder("x", (None,)).sum()
    assert [y.eval({"x": np.ones(n)}) for n in (1, 2, 1, 3, 1)] == [1, 2, 1, 3, 1]
    assert (len(sd._runner.executables), sd._runner.executables.misses) == (2, 3)


def test_threads_share_one_compile(sd):
    y, start = sd.placeholder("x", ()) * 2, threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda i: (start.wait(), y.eval({"x": i}))[1], range(4))
    assert list(results) == [0, 2, 4, 6]
    assert sd._runner.executables.misses == 1


def test_nodes_are_scopes_in_the_program(sd):
    y = sd.math.tanh(sd.placeholder("x", (2,))).rename("squashed")
    assert "squashed" in executable([y], {"x": [1, 2]}).as_text()


def test_a_dropped_graph_frees_its_arrays():
    sd = SameDiff()
    w = sd.var("w", np.ones(1000))
    sd.grad(w * w, w).eval()
    array = weakref.ref(w._on_device())
    del sd, w
    gc.collect()
    assert array() is None


def test_initialisers(sd):
    for init, variance in {"xavier": 2 / 500, "he_uniform": 2 / 200, "lecun": 1 / 200}.items():
        assert_allclose(sd.var(init, shape=(200, 300), init=init).value.var(), variance, rtol=0.03)
    q = sd.var("q", shape=(5, 3), init="orthogonal").value
    assert_allclose(q.T @ q, np.eye(3), atol=1e-6)
    same, other = (SameDiff(seed).var("he", shape=(3,), init="he").value for seed in (0, 1))
    assert_array_equal(sd.var("he", shape=(3,), init="he").value, same)
    assert (same != other).all()


def test_random_nodes_draw_once_per_evaluation(sd):
    a, b = sd.random.normal(size=(8,)), sd.random.normal(size=(8,))
    first, second = (sd.output({}, a, b, (a - a).rename(f"zero{i}")) for i in range(2))
    assert not first["zero0"].any()
    assert len({x.tobytes() for x in (first[a.name], first[b.name], second[a.name])}) == 3


def test_freezing(sd):
    h = sd.layers.dense(sd.placeholder("x", (1, 2)), 2, name="body")
    sd.layers.dense(h, 2, name="body2")

    def trainable():
        return [v.name for v in sd.variables() if v.trainable]

    sd.freeze("body", "body2/bias")
    assert trainable() == ["body2/kernel"]
    sd.unfreeze()
    sd.freeze(before=h)
    assert trainable() == ["body2/kernel", "body2/bias"]
    with pytest.raises(SameDiffError, match="neither a VARIABLE nor a scope"):
        sd.freeze("bod")
