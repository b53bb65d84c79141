"""Small inputs on which similar libraries have gone wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from samediff import SameDiffError


def test_stop_gradient_holds_one_factor_still(sd):
    x = sd.var("x", 3.0)
    y = x * x.stop_gradient()
    assert (y.eval(), sd.grad(y, x).eval()) == (9, 3)


def test_nothing_is_built_behind_a_stop(sd):
    x = sd.var("x", 0.0)
    assert sd.grad(sd.gradient.stop(sd.math.sqrt(x)) + x, x).eval() == 1


@pytest.mark.parametrize("fed", [False, True])
def test_gradients_of_gradients(sd, fed):
    x, feeds = (sd.placeholder("x", ()), {"x": 2}) if fed else (sd.var("x", 2.0), {})
    g = sd.grad(x**3, x)
    assert [v.eval(feeds) for v in (g, sd.grad(g, x), sd.grad(g**2, x))] == [12, 12, 288]


def test_an_unknown_dim_may_broadcast(sd):
    b = sd.placeholder("b", (None, 1))
    db = sd.grad((sd.constant([[1.0, 2, 3], [4, 5, 6]]) * b).sum(), b)
    assert_array_equal(db.eval({b: np.ones((1, 1))}), [[21]])
    assert_array_equal(db.eval({b: np.ones((2, 1))}), [[6], [15]])


def test_a_target_that_is_no_scalar_is_summed(sd):
    a = sd.var("a", [1, 2, 3])
    assert_array_equal(sd.grad(a * [4, 5, 6], a).eval(), [4, 5, 6])


def test_a_loss_honours_its_incoming_gradient(sd):
    w = sd.var("w", [1, 2])
    loss = 3 * sd.loss.mean_squared_error(w, 0)
    sd.set_loss_variables(loss)
    assert loss.eval() == 7.5
    assert_array_equal(sd.calculate_gradients({}, "w")["w"], [3, 6])


def test_powers_and_products_at_zero(sd):
    x, factors = sd.var("x", [-3, 0]), sd.var("factors", [0, 2, 3])
    assert_array_equal(sd.grad(x**2, x).eval(), [-6, 0])
    assert_array_equal(sd.grad(x ** sd.var("two", 2.0), x).eval(), [-6, 0])
    assert_array_equal(sd.grad(sd.math.prod(factors), factors).eval(), [6, 0, 0])


def test_log_softmax_keeps_small_terms(sd):
    first = sd.nn.log_softmax(sd.constant([0.0, -18, -18])).eval()[0]
    assert_allclose(first, -2 * np.exp(-18), rtol=1e-5)


def test_shapes_are_known_and_checked_at_once(sd):
    x = sd.placeholder("x", (None, 3))
    assert (x @ np.ones((3, 4))).shape == (None, 4)
    with pytest.raises(SameDiffError, match=r"test_known_answers.py:\d+.*\(None, 3\).*\(5, 4\)"):
        x @ np.ones((5, 4))


def test_a_taken_name_leaves_the_graph_unchanged(sd):
    x = sd.placeholder("x", (2,))
    with pytest.raises(SameDiffError, match="'x' is taken"):
        sd.placeholder("x", (3,))
    assert sd["x"] is x
    assert len(sd.variables()) == 1


def test_an_index_out_of_range_names_the_node(sd):
    with pytest.raises(SameDiffError, match=r"'take'.*index 5"):
        sd.array.take([1, 2, 3], 5)
    picked = sd.array.take([1, 2, 3], sd.placeholder("i", (), "int32")).rename("picked")
    with pytest.raises(SameDiffError, match=r"take node 'picked'.*index 5"):
        picked.eval({"i": 5})
    assert picked.eval({"i": -1}) == 3


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("explicit_round_down", [321, 543]),
        ("explicit_round_up", [321, 543, 65]),
        ("same_upper", [321, 543, 65]),
        ("same_lower", [210, 432, 654]),
    ],
)
def test_padding_modes(sd, mode, expected):
    y = sd.cnn.conv([[[1, 2, 3, 4, 5, 6]]], [[[1, 10, 100]]], stride=2, padding_mode=mode)
    assert_array_equal(y.eval()[0, 0], expected)
