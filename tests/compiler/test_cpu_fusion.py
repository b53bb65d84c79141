"""A product with a broadcast operand, and then a sum: some releases of XLA fuse these wrongly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

FILL = 1 / 64


def product(sd, a, b):
    return (a @ b).sum(0)


def product_in_a_loop(sd, a, b):
    return sd.scan(
        lambda total, item: (total + product(sd, a * item, b), None), np.zeros(1000), np.ones(2)
    )[0]


def convolution(sd, x, kernel):
    return sd.cnn.conv(x, kernel).sum(0)


def deconvolution(sd, x, kernel):
    return sd.cnn.deconv(x, kernel).sum(0)


def convolution_gradient(sd, x, kernel):
    return sd.grad(sd.cnn.conv(x, kernel) ** 2 / 2, x).sum(0)


# Each with its operands' shapes, and its value when the first is all ones and the second all FILL.
CASES = [
    (product, (256, 512), (512, 1000), 256 * 512 * FILL),
    (product_in_a_loop, (256, 512), (512, 1000), 2 * 256 * 512 * FILL),
    (convolution, (4, 64, 32, 32), (64, 64, 3, 3), 4 * 64 * 9 * FILL),
    (deconvolution, (4, 256, 32, 32), (256, 256, 1, 1), 4 * 256 * FILL),
    (convolution_gradient, (4, 256, 32, 32), (256, 256, 1, 1), 4 * (256 * FILL) ** 2),
]


@pytest.mark.parametrize(("build", "left", "right", "expected"), CASES)
def test_compiled_by_the_library(sd, build, left, right, expected):
    a = sd.placeholder("a", left)
    y = build(sd, a, sd.array.full(right, FILL))
    assert_allclose(y.eval({a: np.ones(left)}), expected, rtol=1e-4)


@pytest.mark.parametrize(("build", "left", "right", "expected"), CASES)
def test_compiled_by_the_caller(sd, build, left, right, expected):
    a, b = sd.placeholder("a", left), sd.placeholder("b", right)
    function = sd.to_jax([a, b], build(sd, a, b))
    assert_allclose(
        jax.jit(lambda a: function(a, jnp.full(right, FILL)))(jnp.ones(left)), expected, rtol=1e-4
    )


def test_a_sum_that_the_caller_adds(sd):
    a, b = sd.placeholder("a", (256, 512)), sd.placeholder("b", (512, 1000))
    function = sd.to_jax([a, b], a @ b)
    summed = jax.jit(lambda a: function(a, jnp.full(b.shape, FILL)).sum(0))
    assert_allclose(summed(jnp.ones(a.shape)), 256 * 512 * FILL, rtol=1e-4)
