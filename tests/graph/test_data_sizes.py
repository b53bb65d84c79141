"""Sizes that the data decides, in `eval`, in gradients and in engines."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from samediff import Engine, SameDiff, SameDiffError, TrainingConfig
from tests.inference.support import batches, normal
from tests.padding import poisoned
from tests.quick_compiles import compile_quickly_under


def counts(x):
    """Integers from 0 to about 5, for NumPy arrays and for variables."""
    return (abs(x[:, 0]) * 2).astype("int64")


def predicted(sd, x):
    return (abs(x).sum() * sd.var("w", np.float32(2))).astype("int64")


def halvings(sd, x):
    loop = sd.add_loop()
    value = loop.add_recurrence(abs(x).sum())
    value.set_next(value.output / 2)
    loop.add_trip_limit(value.output > 1, "while")
    return loop.add_loop_output(value.output, "concatenate")


def halved(a):
    total = abs(a).sum()
    return total / 2 ** np.arange(np.ceil(np.log2(max(total, 1))))


def confusion(a):
    n = counts(a).max(initial=-1) + 1
    return np.diag(np.bincount(counts(a), minlength=n))


CASES = {
    "a mask": (lambda sd, x: x[x > 0], lambda a: a[a > 0]),
    "a mask of rows": (lambda sd, x: x[x[:, 0] > 0, ::-1], lambda a: a[a[:, 0] > 0, ::-1]),
    "two masks": (lambda sd, x: (y := x[x > 0])[y < 1][-2:], lambda a: a[(a > 0) & (a < 1)][-2:]),
    "two equal counts": (lambda sd, x: x[x > 0] * x[-x < 0], lambda a: a[a > 0] ** 2),
    "a logarithm": (lambda sd, x: sd.math.log(x[x > 0]).sum(), lambda a: np.log(a[a > 0]).sum()),
    "its gradient": (
        lambda sd, x: sd.grad(sd.math.log(x[x > 0]), x),
        lambda a: np.where(a > 0, 1 / a, 0),
    ),
    "its second gradient": (
        lambda sd, x: sd.grad(sd.grad(x[x > 0] ** 3, x), x),
        lambda a: np.maximum(6 * a, 0),
    ),
    "a tangent": (lambda sd, x: sd.gradient.jvp(x[x > 0] ** 2, x, x), lambda a: 2 * a[a > 0] ** 2),
    "argwhere": (lambda sd, x: sd.array.argwhere(x > 0), lambda a: np.argwhere(a > 0)),
    "unique": (lambda sd, x: sd.array.unique(sd.math.floor(x)), lambda a: np.unique(np.floor(a))),
    "setdiff1d": (
        lambda sd, x: sd.array.setdiff1d(counts(x), [1]),
        lambda a: np.setdiff1d(counts(a), [1]),
    ),
    "a partition": (
        lambda sd, x: sd.array.dynamic_partition(x, counts(x) % 2, 2)[1],
        lambda a: a[counts(a) % 2 == 1],
    ),
    "repeat": (lambda sd, x: sd.array.repeat(x, counts(x), 0), lambda a: a.repeat(counts(a), 0)),
    "the gradient of repeat": (
        lambda sd, x: sd.grad(sd.array.repeat(x, counts(x), 0) ** 2, x),
        lambda a: 2 * a * counts(a)[:, None],
    ),
    "segments": (
        lambda sd, x: sd.math.segment_sum(x[:, 1], counts(x)),
        lambda a: np.bincount(counts(a), a[:, 1]),
    ),
    "a confusion matrix": (lambda sd, x: sd.math.confusion_matrix(counts(x), counts(x)), confusion),
    "a mask of lengths": (
        lambda sd, x: sd.array.sequence_mask(counts(x)),
        lambda a: np.arange(counts(a).max(initial=0)) < counts(a)[:, None],
    ),
    "a predicted length": (
        lambda sd, x: sd.array.arange(predicted(sd, x))[::-1],
        lambda a: np.arange(int(abs(a).sum() * 2))[::-1],
    ),
    "a length from a selection": (
        lambda sd, x: sd.array.ones([(x[x > 0].sum() * 2).astype("int64")]).sum() + x[x > 0],
        lambda a: int(a[a > 0].sum() * 2) + a[a > 0],
    ),
    "an op that cannot be padded": (
        lambda sd, x: sd.fft.rfft(sd.array.concatenate([[1.0], x[x > 0]]))[:, 0],
        lambda a: np.fft.rfft(np.r_[1, a[a > 0]]).real,
    ),
    "in a branch": (
        lambda sd, x: sd.cond(
            x.sum() > 0, lambda: x[x > 0].sum(), lambda: sd.array.ones([predicted(sd, x)]).sum()
        ),
        lambda a: a[a > 0].sum() if a.sum() > 0 else int(abs(a).sum() * 2),
    ),
    "in a map": (
        lambda sd, x: sd.vmap(lambda row: sd.math.exp(row[row > 0]).sum())(x),
        lambda a: (np.exp(a) * (a > 0)).sum(1),
    ),
    "a length from the feed": (
        lambda sd, x: x[: (x[:, 0] > 0).sum()],
        lambda a: a[: (a[:, 0] > 0).sum()],
    ),
    "a gradient through a loop": (
        lambda sd, x: sd.grad(
            sd.scan(lambda c, r: (c + sd.math.log(r[r > 0]).sum(), None), 0.0, x)[0], x
        ),
        lambda a: np.where(a > 0, 1 / a, 0),
    ),
    "a gradient through a bounded while loop": (
        lambda sd, x: sd.grad(
            sd.while_loop(
                lambda c: c.sum() < 1e9, lambda c: c + (c[c > 0] ** 2).sum(), x, max_iterations=1
            ),
            x,
        ),
        lambda a: 1 + 2 * np.maximum(a, 0) * a.size,
    ),
    "a loop's trips": (halvings, halved),
    "their gradient": (
        lambda sd, x: sd.grad(halvings(sd, x), x),
        lambda a: np.sign(a) * (2 - 2.0 ** (1 - len(halved(a)))),
    ),
}


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    compile_quickly_under(monkeypatch)


@pytest.mark.parametrize("name", CASES)
def test_results_have_their_true_size(name, sd):
    build, reference = CASES[name]
    y = sd.array.identity(build(sd, sd.placeholder("x", ("n", 3)))).rename("y")
    context = sd.build_engine(
        y, [{"x": batches(0, 7, 7, 3)}], padded_dims={"n": []}
    ).create_execution_context()
    for a in (normal(4, 3), -normal(4, 3), normal(0, 3), normal(7, 3)):
        expected = np.asarray(reference(a)).astype(y.dtype)
        with poisoned():
            for result in (y.eval({"x": a}), context.execute({"x": a})["y"]):
                assert_allclose(result, expected, 1e-5, 1e-5, strict=True)


def test_a_size_with_a_bound_takes_one_executable_and_one_without_a_few(sd):
    x = sd.placeholder("x", (40, 3))
    kept, steps = x[x > 0], sd.array.arange(predicted(sd, x))
    for seed in range(5):
        kept.eval({x: normal(40, 3, seed=seed)})
    assert len(sd._runner.executables) == 1
    for n in range(65, 97):
        assert len(steps.eval({x: np.full((40, 3), (n + 0.5) / 240)})) == n
    assert len(sd._runner.executables) == 3


def test_a_large_feed_that_decides_a_size_is_no_part_of_the_compile_key(sd):
    mask = sd.placeholder("mask", ("batch", 9), "int64")
    y = mask[:, : mask.sum(1).max()].rename("y")
    context = sd.build_engine(y, [{mask: batches(1, 1, 2, 9)}]).create_execution_context()
    for n in range(1, 9):
        feeds = {"mask": [np.arange(9) < n]}
        assert y.eval(feeds).shape == context.execute(feeds)["y"].shape == (1, n)
    assert (len(sd._runner.executables), context.compile_count) == (2, 1)


def test_a_draw_is_the_same_in_every_phase(sd):
    draw = sd.random.uniform(1, 50, ())
    results = sd.output(
        {}, [(+draw).rename("draw"), sd.array.arange(draw.astype("int64")).rename("y")]
    )
    assert len(results["y"]) == int(results["draw"])


def test_an_engine_in_phases(sd, tmp_path):
    y = sd.array.arange(predicted(sd, sd.placeholder("x", (1,)))).rename("y")
    sd.build_engine(y).save(tmp_path / "engine")
    engine = Engine.load(tmp_path / "engine")
    strict, lenient = (engine.create_execution_context(strict=s) for s in (True, False))
    with pytest.raises(SameDiffError, match="The data decides a size"):
        strict.execute({"x": [5]})
    assert len(lenient.enqueue({"x": [5]}).result(on_device=True)["y"]) == 10
    assert len(strict.execute({"x": [6]})["y"]) == 12 and lenient.compile_count == 1
    assert lenient.get_binding_dimensions("y") == (-1,)
    assert engine.compare({"x": [2]})["y"].max_abs == 0
    with pytest.raises(SameDiffError, match="Use execute or enqueue"):
        lenient.execute_v2([np.ones(1, "float32"), np.zeros(9, "int64")])


def test_sizes_that_do_not_fit_are_errors(sd):
    x = sd.placeholder("x", (None,))
    with pytest.raises(SameDiffError, match="do not broadcast"):
        (x[x > 0] + x[x < 0]).eval({x: [1, 2, -1, -2, -3]})
    with pytest.raises(SameDiffError, match="a mask of length 2 does not fit"):
        x[x[1:] > 0].eval({x: [1, 2, 3]})
    with pytest.raises(SameDiffError, match="index 2 is out of range"):
        sd.array.take(x[x > 0], sd.math.argmin(x)).eval({x: [1, 2, -1]})
    with pytest.raises(SameDiffError, match="negative"):
        sd.array.ones([-predicted(sd, x[:, None])]).eval({x: [1]})
    with pytest.raises(SameDiffError, match=r"stacks values whose size the data decides"):
        sd.vmap(lambda row: row[row > 0])(x[None]).eval({x: [1, -1]})


def test_to_jax_takes_a_size_with_a_bound(sd):
    x, a = sd.placeholder("x", (None,)), np.float32([4, -1, 9])
    total = sd.to_jax([x], sd.math.sqrt(x[x > 0]).sum())
    assert total(a) == 5
    assert_allclose(jax.grad(total)(a), [1 / 4, 0, 1 / 6], 1e-6)
    with pytest.raises(SameDiffError, match="only eval and engines"):
        jax.jit(sd.to_jax([x], x[x > 0]))(a)
    with pytest.raises(SameDiffError, match="needs a bound"):
        jax.jit(sd.to_jax([x], sd.array.sequence_mask(x.astype("int32")).sum()))(a)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
def test_training_on_a_selection(precision, tolerance):
    def trained(loss):
        sd = SameDiff()
        x, w = sd.placeholder("x", (None, 3)), sd.var("w", np.ones(3))
        sd.set_loss_variables(loss(sd, x * w, x[:, 0] > 0))
        sd.set_training_config(TrainingConfig(optax.sgd(0.1), precision=precision))
        return sd.fit({"x": normal(16, 3)}, epochs=2, batch_size=8, shuffle=False).loss, w.value

    selected = trained(lambda sd, h, kept: sd.math.log(h[kept][:, 0]).mean())
    masked = trained(
        lambda sd, h, kept: sd.math.log(sd.array.where(kept, h[:, 0], 1)).sum() / kept.sum()
    )
    for a, b in zip(selected, masked, strict=True):
        assert_allclose(a, b, tolerance)
