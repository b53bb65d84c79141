"""Values that XLA's default code generator could spoil by fusing a product into a subtraction."""

import numpy as np
import pytest
from numpy.testing import assert_allclose


@pytest.fixture
def quick_compiles():
    """Overrides the folder's fixture, so that programs are compiled in full."""


def test_softmaxes_of_huge_scaled_logits(sd):
    logits = sd.placeholder("x", (1, 1000)) / 169
    feeds = {"x": np.full((1, 1000), 9.475688e9 * 169)}
    assert_allclose(sd.nn.softmax(logits).eval(feeds), 0.001, rtol=1e-6)
    assert_allclose(sd.nn.log_softmax(logits).eval(feeds), np.log(0.001), rtol=1e-6)


def test_logsumexp_of_huge_scaled_logits(sd):
    x = sd.placeholder("x", (1, 1000))
    total = sd.math.logsumexp(x / 169, 1)
    feeds = {"x": np.full((1, 1000), 9.475688e9 * 169)}
    assert_allclose(total.eval(feeds), 9.475688e9, rtol=1e-6)
    assert_allclose(sd.grad(total, x).eval(feeds), 0.001 / 169, rtol=1e-5)
