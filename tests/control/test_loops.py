"""Loops and branches with known answers, and the errors for miswired ones."""

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from samediff import DynamicCustomOp, SameDiffError, TrainingConfig
from tests.compiler.support import executable, normal, op_names


def accumulator(sd, start, step, count=None, going=None):
    loop = sd.add_loop()
    r = loop.add_recurrence(start)
    if count is not None:
        loop.add_trip_limit(count, "count")
    if going is not None:
        loop.add_trip_limit(going(r.output), "while")
    following = step(r.output, loop)
    r.set_next(following)
    return loop, r.output, following


def test_a_counted_sum(sd):
    r = sd.var("r", [[2.7, -4.9, 23.34], [8.9, 10.3, -19.8]])
    b = sd.var("b", [[1.1, 2.2, 3.3], [-5.7, 1.3, 4.6]])
    loop, current, _ = accumulator(sd, r, lambda r, _: r + b, 3)
    last = loop.add_loop_output(current, "last_value")
    assert_allclose(last.eval(), [[6.0, 1.7, 33.24], [-8.2, 14.2, -6.0]], rtol=1e-5)
    assert [np.unique(g.eval()).tolist() for g in sd.grad(last.sum(), [r, b])] == [[1], [3]]


def test_a_count_is_copied_from_its_array(sd):
    count, r, b = np.array([10]), normal(1, 3, 5, 5), normal(1, 3, 5, 5, seed=1)
    limit = sd.constant(count)
    count[:] = 0
    loop, current, _ = accumulator(sd, sd.constant(r), lambda r, _: r + b, limit)
    assert_allclose(loop.add_loop_output(current).eval(), r + 10 * b, atol=1e-5)


def test_the_surplus_of_an_output_is_zeros(sd):
    loop, current, following = accumulator(sd, 1.0, lambda r, _: r + r, 5)
    assert loop.add_loop_output(current).eval() == 32
    assert_array_equal(
        loop.add_loop_output(following, "concatenate", length=6).eval(), [2, 4, 8, 16, 32, 0]
    )
    assert_array_equal(
        loop.add_loop_output(following, "reverse", length=6).eval(), [32, 16, 8, 4, 2, 0]
    )
    with pytest.raises(SameDiffError, match="made 5 trips, more than the length"):
        loop.add_loop_output(following, "concatenate", length=4)


@pytest.mark.parametrize("count", [None, 20])
def test_a_while_limit(sd, count):
    loop, current, following = accumulator(sd, 1.0, lambda r, _: r + 1, count, lambda r: r < 6)
    assert loop.add_loop_output(current).eval() == 6
    for value, kind, expected in (
        (current, "concatenate", [1, 2, 3, 4, 5, 0, 0]),
        (following, "concatenate", [2, 3, 4, 5, 6, 0, 0]),
        (following, "reverse", [6, 5, 4, 3, 2, 0, 0]),
    ):
        assert_array_equal(loop.add_loop_output(value, kind, length=7).eval(), expected)
    with pytest.raises(SameDiffError, match="made 5 trips"):
        loop.add_loop_output(current, "concatenate", length=4).eval()


@pytest.mark.parametrize(
    ("reverse", "kind", "expected"),
    [
        (False, "concatenate", [2, 4, 7]),
        (False, "reverse", [7, 4, 2]),
        (True, "concatenate", [4, 6, 7]),
    ],
)
@pytest.mark.parametrize("going", [None, lambda r: r < 100])
def test_iterators(sd, reverse, kind, expected, going):
    xs = [[1.0, 2, 3, 1000]]  # a reversed iterator starts at count - 1, not at the end
    loop, _, following = accumulator(
        sd, [1.0], lambda r, loop: r + loop.add_iterator(xs, 1, reverse), 3, going
    )
    assert_array_equal(loop.add_loop_output(following, kind, axis=1).eval(), [expected])


@pytest.mark.parametrize(("count", "going"), [("fed", False), ("fed", True), (None, True)])
def test_running_past_an_iterator_is_an_error(sd, count, going):
    n, xs = sd.placeholder("n", (), "int32"), sd.placeholder("xs", (None,))
    limit = (lambda r: r < n.astype("float32")) if going else None
    loop, current, _ = accumulator(
        sd, 0.0, lambda r, loop: r + loop.add_iterator(xs), count and n, limit
    )
    last = loop.add_loop_output(current)
    assert last.eval({n: 2, xs: [1, 1]}) == 2
    with pytest.raises(SameDiffError, match=r"past its end|out of range"):
        last.eval({n: 3, xs: [1, 1]})


def test_a_fed_count(sd):
    n, w = sd.placeholder("n", (), "int32"), sd.var("w", 2.0)
    loop, current, _ = accumulator(sd, 1.0, lambda r, _: r * w, n)
    last = loop.add_loop_output(current)
    outputs = [last, sd.grad(last, w)]
    results = [list(sd.output({n: k}, outputs).values()) for k in (3, 0, -2)]
    assert results == [[8, 12], [1, 0], [1, 0]]


def test_a_count_from_an_outer_loop(sd):
    def triangle(total, n):
        return sd.while_loop(lambda _: True, lambda t: t + 1, total, max_iterations=n), None

    assert sd.scan(triangle, 0, np.arange(5))[0].eval() == 10


def test_while_loop_tests_before_each_trip(sd):
    x = sd.placeholder("x", (None,))
    y, trips = sd.while_loop(lambda c: c[0].sum() < 10, lambda c: (c[0] + 1, c[1] + 1), (x, 0))
    assert_allclose(y.eval({x: [2.2, 3.3]}), [5.2, 6.3], rtol=1e-6)
    assert_array_equal(y.eval({x: [6, 6]}), [6, 6])
    assert [trips.eval({x: start}) for start in ([2.2, 3.3], [6, 6])] == [3, 0]
    with pytest.raises(SameDiffError, match="max_iterations"):
        sd.grad(y, x)


def value_and_gradient(sd, y, x):
    return [value.tolist() for value in sd.output({}, y, sd.grad(y, x)).values()]


def test_a_bounded_while_has_a_gradient(sd):
    x = sd.var("x", 2.0)
    assert value_and_gradient(sd, sd.while_loop(lambda v: v < 10, lambda v: v * x, 1.0, 8), x) == [
        16,
        32,
    ]


def test_idle_trips_make_no_nan(sd):
    c = sd.var("c", 1.0)
    y = sd.while_loop(lambda c: c > 0, lambda c: sd.math.sqrt(c) - 2, c, max_iterations=3)
    assert value_and_gradient(sd, y, c) == [-1, 0.5]


def test_stop_gradient_in_a_body(sd):
    w = sd.var("w", 2.0)
    y, _ = sd.scan(lambda h, _: (h.stop_gradient() * w, None), 1.0, length=3)
    assert value_and_gradient(sd, y, w) == [8, 4]


def test_a_carry_that_gets_no_gradient_makes_no_nan(sd):
    w = sd.var("w", 0.0)
    (_, y), _ = sd.scan(lambda c, _: ((sd.math.sqrt(c[0]), c[1] + w), None), (w, w), length=2)
    assert value_and_gradient(sd, y, w) == [0, 3]


def test_stopping_early_over_a_sequence(sd):
    xs, loop = sd.var("xs", [1, 2, 3, 4]), sd.add_loop()
    total, going, x = loop.add_recurrence(0.0), loop.add_recurrence(True), loop.add_iterator(xs)
    total.set_next(total.output + x * x)
    going.set_next(x < 2)
    loop.add_trip_limit(4, "count")
    loop.add_trip_limit(going.output, "while")
    assert value_and_gradient(sd, loop.add_loop_output(total.output), xs) == [5, [2, 4, 0, 0]]


def test_the_untaken_branch_makes_no_nan(sd):
    x = sd.var("x", -1.0)
    assert value_and_gradient(sd, sd.cond(x > 0, lambda: sd.math.sqrt(x), lambda: 0), x) == [0, 0]


def test_a_branch_may_guard_a_shape(sd):
    x = sd.placeholder("x", (None,))
    y = sd.cond(sd.array.size(x) > 2, lambda: x[2], lambda: -1.0)
    assert [y.eval({x: np.arange(n)}) for n in (1, 3)] == [-1, 2]


def test_miswired_loops(sd):
    loop = sd.add_loop()
    r = loop.add_recurrence(np.ones((3, 1)))
    with pytest.raises(SameDiffError, match="add_trip_limit"):
        loop.add_loop_output(r.output)
    with pytest.raises(SameDiffError, match="must not be negative"):
        loop.add_trip_limit(-1, "count")
    with pytest.raises(SameDiffError, match="one boolean"):
        loop.add_trip_limit(r.output > 0, "while")
    with pytest.raises(SameDiffError, match="computed inside the loop"):
        loop.add_iterator(r.output * 2)
    loop.add_trip_limit(2, "COUNT")
    with pytest.raises(SameDiffError, match="one of each kind"):
        loop.add_trip_limit(3, "count")
    with pytest.raises(SameDiffError, match="set_next"):
        loop.add_loop_output(r.output)
    with pytest.raises(SameDiffError, match=r"\(3, 1\).*\(3, 2\)"):
        r.set_next(r.output + np.ones(2))
    r.set_next(inner := r.output + 1)
    with pytest.raises(SameDiffError, match="recurrences"):
        loop.add_loop_output(inner, "last_value")
    with pytest.raises(SameDiffError, match=r"used outside.*add_loop_output"):
        (inner * 2).eval()
    assert_array_equal(loop.add_loop_output(r.output).eval(), [[3]] * 3)


def test_miswired_functions(sd):
    x = sd.var("x", [1.0, 2.0])
    for call, message in (
        (lambda: sd.cond(True, lambda: x, lambda: x[:, None]), r"\(2,\).*\(2, 1\)"),
        (lambda: sd.cond(True, lambda: x, lambda: x.astype("int32")), "dtype"),
        (lambda: sd.cond(True, lambda: x, lambda: (x, x)), "same structure"),
        (lambda: sd.cond(True, x, x), "two functions"),
        (lambda: sd.scan(lambda c, _: c, x, length=2), r"\(carry, output\)"),
        (lambda: sd.scan(lambda c, _: (c, None), x), "or a length"),
        (lambda: sd.scan(lambda c, _: (c, None), x, (x, np.ones(3))), "has length 2"),
        (lambda: sd.scan(lambda c, _: (c[:1], None), x, x), r"\(2,\).*\(1,\)"),
    ):
        with pytest.raises(SameDiffError, match=message):
            call()
    assert len(sd.variables()) == 1


def test_scan_over_nested_values_of_unknown_length(sd):
    xs = sd.placeholder("xs", ("time", None))

    def body(carry, item):
        total = carry["total"] + item["x"].reshape(sd.array.shape(carry["total"]))
        return {"total": total, "steps": carry["steps"] + 1}, [total * carry["steps"], None]

    start = {"total": sd.array.zeros_like(xs.sum(0)), "steps": 0}
    final, (stacked, nothing) = sd.scan(body, start, {"x": xs}, reverse=True)
    assert (stacked.shape, nothing, final["steps"].dtype) == (("time", None), None, "int64")
    gradient = sd.grad(stacked, xs)
    assert_array_equal(stacked.eval({xs: [[1], [2], [3]]}), [[12], [5], [0]])
    assert_array_equal(gradient.eval({xs: [[1], [2], [3]]}), [[2], [3], [3]])
    assert gradient.eval({xs: np.ones((0, 2))}).shape == (0, 2)


def test_a_users_rule_counts_inside_bodies(sd):
    class Lying(DynamicCustomOp):
        op_name = "loops_lying"

        def lower(self, x):
            return x

        def do_diff(self, gradients):
            return [gradients[0] * 10]

    w = sd.var("w", 1.0)

    def body(c, _):
        return sd.cond(c > 0, lambda: Lying(sd, c).output_variable(), lambda: c), None

    assert sd.grad(sd.scan(body, w, length=2)[0], w).eval() == 100


def test_the_forward_loop_runs_once(sd):
    w, xs = sd.var("w", normal(3, 3)), sd.placeholder("xs", (40, 3))
    loop, current, following = accumulator(
        sd, xs[0], lambda h, loop: sd.math.tanh(h @ w + loop.add_iterator(xs)), 40
    )
    stack = loop.add_loop_output(following * sd.var("gain", 2.0), "concatenate")
    loss = loop.add_loop_output(current).sum() + (stack**2).sum()
    first = sd.grad(loss, w)
    second = sd.grad((first**2).sum(), w)
    sd.compiler_options = type(sd.compiler_options)(disabled_passes=["unroll_loops", "loop_kernel"])
    for outputs, loops in (([loss], 1), ([loss, first], 2), ([loss, first, second], 4)):
        assert executable(outputs, {xs: normal(40, 3)}).as_text().count(" while(") == loops


def test_nested_forward_loops_run_once(sd):
    w = sd.var("w", 0.5)

    def inner(c):
        return sd.while_loop(lambda v: v < 9, lambda v: sd.math.exp(v * w), c, max_iterations=4)

    y, _ = sd.scan(lambda c, _: (sd.cond(c > 0, lambda: inner(c), lambda: c), None), w, length=3)
    assert op_names([y, sd.grad(y, w)]).count("scan") == 4


@pytest.mark.parametrize("checkpoint", [False, True])
def test_each_iteration_draws_anew_and_the_gradient_sees_the_same_draws(sd, checkpoint):
    x = sd.var("x", np.ones(64))

    def row(c, _):
        return sd.scan(lambda c, _: (c, sd.nn.dropout(x)), c, length=2, checkpoint=checkpoint)

    _, masks = sd.scan(row, 0.0, length=2, checkpoint=checkpoint)
    values, gradient = sd.output({}, masks, sd.grad(masks, x), training=True).values()
    assert len(np.unique(values.reshape(4, 64), axis=0)) == 4
    assert_array_equal(gradient, values.sum((0, 1)))


@pytest.mark.parametrize("count", [None, 9])
def test_draws_in_while_loops_and_outside_them(sd, count):
    before = sd.random.normal()
    loop, *_ = accumulator(sd, 0, lambda r, _: r + 1, count, lambda r: r < 3)
    inside = sd.random.normal()
    same, new = (loop.add_loop_output(v, "concatenate", length=3).eval() for v in (before, inside))
    assert (len(set(same)), len(set(new))) == (1, 3)


@pytest.mark.parametrize("how", ["scan", "checkpointed scan", "checkpoint", "cond"])
def test_running_statistics_move_once_per_use(sd, how):
    x = sd.placeholder("x", (2, 1))

    def layer(x):
        return sd.layers.batch_norm(x, decay=0.5, name="bn") ** 3

    if how == "cond":
        y = sd.cond(x.sum() > 0, lambda: layer(x), lambda: x)
    elif how == "checkpoint":
        y = sd.gradient.checkpoint(layer, x)
    else:
        y, _ = sd.scan(lambda c, _: (c + layer(x), None), x, length=3, checkpoint=how != "scan")
    sd.set_loss_variables(y.sum())
    sd.set_training_config(TrainingConfig(optax.sgd(0.1)))
    sd.train_step({x: [[7], [9]]})
    assert sd["bn/mean"].value == (7 if "scan" in how else 4)


def test_a_check_inside_a_loop_names_its_node(sd):
    ids = sd.placeholder("ids", (None,), "int32")
    total, _ = sd.scan(
        lambda c, i: (c + sd.array.take([1.0, 2.0], i).rename("pick"), None), 0.0, ids
    )
    assert total.eval({ids: [0, 1]}) == 3
    with pytest.raises(SameDiffError, match=r"'pick'.*index 7"):
        total.eval({ids: [0, 7, 9]})
