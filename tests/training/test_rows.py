"""Which axis runs over the examples, and data whose meaning a plain cast would lose."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from samediff import SameDiffError, TrainingConfig
from tests.compiler.support import normal


def graph_network(sd, nodes, count=300):
    x = sd.placeholder("x", (nodes, 3))
    y = sd.layers.dense(sd.placeholder("links", (nodes, nodes)) @ x, 1)
    sd.set_loss_variables(((y - x[:, :1]) ** 2).mean())
    sd.set_training_config(TrainingConfig(optax.sgd(0.0)))
    return {"x": normal(count, 3), "links": normal(count, count)}


@pytest.mark.parametrize("nodes, count", [("n", 6), ("n", 300), ("batch", 300), (300, 300)])
def test_an_adjacency_matrix_is_not_shuffled(sd, nodes, count):
    data = graph_network(sd, nodes, count)
    assert sd.fit(data, 3).loss == pytest.approx([sd.evaluate(data)["loss"]] * 3, rel=1e-5)


def test_an_adjacency_matrix_is_not_cut(sd):
    data = graph_network(sd, "n")
    for run in (sd.fit, sd.evaluate):
        with pytest.raises(SameDiffError, match=r"'links'.* has that dim on another axis"):
            run(data, batch_size=100)


@pytest.mark.parametrize("dim", ["batch", None])
@pytest.mark.parametrize("loss", ["mean_squared_error", "sigmoid_cross_entropy", "huber_loss"])
def test_a_target_per_example_does_not_meet_the_features(sd, loss, dim):
    prediction, target = sd.placeholder("p", (dim, 3)), sd.placeholder("t", (dim,))
    with pytest.raises(SameDiffError, match=r"would meet the last dims.*target\[:, None\]"):
        getattr(sd.loss, loss)(prediction, target)
    assert getattr(sd.loss, loss)(prediction, sd.placeholder("each feature", (3,))).shape == ()


@pytest.mark.parametrize(
    ("x_shape", "t_shape"),
    [(("batch", 2), (2,)), ((2, 2), (2,)), ((None, 2), (None,)), (("n", "d"), ("d",))],
)
def test_per_example_splits_only_what_runs_over_the_examples(sd, x_shape, t_shape):
    t, x, w = sd.placeholder("t", t_shape), sd.placeholder("x", x_shape), sd.var("w", [1.0, 1.0])
    labels = sd.placeholder("labels", (2,))
    loss = (((x * w * t).sum(1) - labels) ** 2).mean()
    feeds = {x: [[1, 1], [2, 1]], t: [1, 10], labels: [0, 2]}
    assert sd.gradient.per_example(loss, w).eval(feeds).tolist() == [[22, 220], [40, 200]]


def test_per_example_asks_where_it_cannot_tell(sd):
    x, other, w = sd.placeholder("x", ("batch", 2)), sd.placeholder("other", (2,)), sd.var("w", 1.0)
    with pytest.raises(SameDiffError, match=r"whether the rows of 'other'.*Pass batch="):
        sd.gradient.per_example((w * x).sum() * other.sum(), w)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([np.ma.array([1.0, 9.0], mask=[0, 1])], "masked entries"),
        ([[1.0, np.ma.masked]], "masked entries"),
        (jnp.array([[1.0, 1e6]]), "too large for float16"),
        (jnp.array([[1, 10**6]]), "too large for float16"),
        (np.array([[1, 1e6]], jnp.bfloat16), "too large for float16"),
    ],
    ids=["masked rows", "a masked entry", "JAX floats", "JAX integers", "bfloat16"],
)
def test_a_feed_loses_nothing_in_silence(sd, data, message):
    y = -sd.placeholder("x", (1, 2), "float16")
    with pytest.raises(SameDiffError, match=message):
        y.eval({"x": data})
    assert y.eval({"x": jnp.array([[1, jnp.inf]])}).tolist() == [[-1, -np.inf]]
