"""Log-softmax that is spelled out."""

import numpy as np
import pytest
import scipy.special

from samediff import SameDiff
from samediff.compiler.fusions.softmax import fuse_log_softmax

SCORES = np.float32([[0, -20, -30], [1, 2, 3], [5, 5, -1]])


def spelled(peak_axis=1, keepdims=True):
    sd = SameDiff()
    x = sd.var("x", SCORES)
    shifted = x - x.max(peak_axis, keepdims=True)
    return x, shifted - sd.math.log(sd.math.exp(shifted).sum(1, keepdims=keepdims))


def test_it_keeps_a_small_logarithm_and_the_gradient():
    x, y = spelled()
    (fused,) = fuse_log_softmax([y])
    assert fused.op.op_name == "log_softmax"
    np.testing.assert_allclose(y.eval(), scipy.special.log_softmax(SCORES.astype(float), 1), 1e-5)
    np.testing.assert_allclose(x.sd.grad(fused, x).eval(), x.sd.grad(y, x).eval(), atol=1e-6)


@pytest.mark.parametrize("change", [{"peak_axis": 0}, {"keepdims": False}])
def test_near_misses_stay(change):
    _, y = spelled(**change)
    assert fuse_log_softmax([y])[0] is y
