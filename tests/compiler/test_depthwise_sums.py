"""Depthwise convolution on a CPU, as a sum of slices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samediff import SameDiff
from samediff.compiler.target import Target
from samediff.ops.cnn.windows import PADDING_MODES
from tests.compiler.support import check_against_no_passes, executable, normal

pytestmark = pytest.mark.skipif(not Target.local().is_cpu, reason="the pass is for CPUs")


@given(st.data(), st.integers(1, 3), st.integers(1, 2), st.sampled_from(PADDING_MODES))
def test_any_geometry(data, rank, multiplier, mode):
    def each_axis(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    sd, window = SameDiff(dtype="float64"), each_axis(1, 3 if rank < 3 else 2)
    x = sd.var("x", normal(2, 3, *each_axis(5, 7)))
    padding = [*zip(each_axis(0, 2), each_axis(0, 2), strict=True)] if "same" not in mode else 0
    kernel = sd.var("kernel", normal(3 * multiplier, 1, *window))
    y = sd.cnn.conv(x, kernel, None, each_axis(1, 3), each_axis(1, 2), 3, padding, mode)
    check_against_no_passes(y, {})


def test_no_convolution_is_left_and_a_nan_stays_in_its_channel():
    sd, image = SameDiff(), normal(1, 3, 4, 4).astype("float32")
    image[:, 1] = np.nan
    x, kernel = sd.var("x", image), sd.var("kernel", normal(3, 1, 3, 3).astype("float32"))
    y = sd.cnn.depthwise_conv(x, kernel)
    assert " convolution(" not in executable([y, *sd.grad(y, [x, kernel])]).as_text()
    assert np.isnan(y.eval()).any((0, 2, 3)).tolist() == [False, True, False]
