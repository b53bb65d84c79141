import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from samediff import SameDiffError


def test_jit_vmap_and_grad_honour_gradient_control(sd):
    x, w = sd.placeholder("x", (None,)), sd.var("w", 2.0)
    h, _ = sd.scan(lambda h, item: (sd.math.sin(h.stop_gradient() * item + h * w), None), 1.0, x)
    function = sd.to_jax([w, x], sd.gradient.scale(h, 3.0))

    def reference(w, x):
        h = 1.0
        for item in x:
            h = jnp.sin(jax.lax.stop_gradient(h) * item + h * w)
        return h

    xs = jnp.array([[0.1, 0.5, -0.3], [1.0, 0.2, 0.4]])
    for transform, factor in (
        (lambda f: f, 1),
        (jax.grad, 3),
        (lambda f: jax.grad(jax.grad(f)), 3),
    ):
        ours, theirs = (jax.jit(jax.vmap(transform(f), (None, 0))) for f in (function, reference))
        assert_allclose(ours(0.7, xs), factor * theirs(0.7, xs), rtol=1e-4)


def test_any_part_of_a_graph(sd):
    w = sd.var("w", [[1.0, 2.0]])
    hidden = sd.math.exp(sd.placeholder("x", ("batch", 1)))
    labels = sd.placeholder("labels", ("batch",), "int32")
    loss = sd.loss.softmax_cross_entropy(hidden @ w, labels)
    function = sd.to_jax([hidden, "labels"], [loss, sd.math.argmax(hidden @ w, 1)])
    w.value = [[0.0, 0.0]]
    value, best = jax.jit(function)(jnp.ones((1, 1)), jnp.array([1]))
    assert_allclose(value, np.log1p(np.exp(-1)), rtol=1e-6)
    assert best.tolist() == [1]
    gradient = jax.jit(jax.grad(lambda h: function(h, jnp.array([1]))[0]))(jnp.ones((1, 1)))
    assert_allclose(gradient, [[-1 / (1 + np.e)]], rtol=1e-5)
    with pytest.raises(SameDiffError, match=r"need \['labels'\]"):
        sd.to_jax([hidden], loss)


def test_random_draws_take_a_key(sd):
    x = sd.placeholder("x", (64,))
    function, ones = sd.to_jax([x], sd.nn.dropout(x), training=True), jnp.ones(64)
    with pytest.raises(SameDiffError, match="key="):
        function(ones)
    y, other = (function(ones, key=jax.random.key(seed)) for seed in range(2))
    assert (y != other).any()
    assert_allclose(jax.grad(lambda x: function(x, key=jax.random.key(0)).sum())(ones), y)


def test_sizes_are_static_arguments(sd):
    n, x = sd.placeholder("n", (), "int32"), sd.placeholder("x", ())
    function = sd.to_jax([x, n], sd.scan(lambda c, _: (c * x, None), 1.0, length=n)[0])
    assert jax.jit(jax.grad(function), static_argnums=1)(2.0, 3) == 12
    with pytest.raises(SameDiffError, match="static argument"):
        jax.jit(function)(2.0, 3)


def test_64_bit_types_inside_a_32_bit_jit(sd):
    x = sd.placeholder("x", (3,))
    order = sd.math.cumsum(sd.array.argsort(x)) + sd.math.argmin(x)
    assert jax.jit(sd.to_jax([x], order))(jnp.array([3.0, 1.0, 2.0])).tolist() == [2, 4, 4]
    with pytest.raises(SameDiffError, match="enable_x64"):
        sd.to_jax([x], x.astype("float64"))(jnp.ones(3))
