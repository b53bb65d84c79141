"""Depthwise convolution and its gradients as kernels of our own."""

import numpy as np
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samediff import SameDiff, TrainingConfig
from samediff.graph.traversal import nested_ops
from samediff.ops.cnn.windows import PADDING_MODES
from tests.compiler.host_cuda import checking_launches
from tests.compiler.own_kernels import DTYPES, SPECIALS, array, check, with_gradients
from tests.compiler.support import compilation, normal, op_names
from tests.targets import H100, compiling_for


def by_torch(y):
    """Tap by tap. On a CPU, XLA's convolution lets a NaN into other channels."""
    x, weights = (torch.tensor(each.value.astype(float), requires_grad=True) for each in y.op.args)
    widths = [each.widths for each in y.op.placements(x.shape, weights.shape[2:])]
    padded, total = torch.nn.functional.pad(x, sum(widths[::-1], ())), 0
    for tap in np.ndindex(*weights.shape[2:]):
        triples = zip(tap, y.shape[2:], y.op.stride, strict=True)
        part = padded[..., *(slice(start, start + n * step, step) for start, n, step in triples)]
        total = total + part * weights[:, 0, *tap].reshape(-1, *[1] * len(tap))
    total.backward(torch.tensor(normal(*y.shape, seed=99).astype(y.dtype).astype(float)))
    return [each.detach().numpy() for each in (total, x.grad, weights.grad)]


def channel_by_channel(x, weights, bias, **geometry):
    parts = (slice(c, c + 1) for c in range(x.shape[1]))
    maps = [x.sd.cnn.conv(x[:, c], weights[c], bias[c], **geometry) for c in parts]
    return x.sd.array.concatenate(maps, 1)


def block(sd, shape, window, special=None, convolve=None, **geometry):
    batch, channels, *sides = shape
    x = sd.nn.swish(sd.array.moveaxis(array(sd, batch, *sides, channels, special=special), -1, 1))
    weights, bias = array(sd, channels, 1, *window), array(sd, channels)
    y = sd.nn.swish((convolve or sd.cnn.depthwise_conv)(x, weights, bias, **geometry))
    return [y, y.mean(range(2, len(shape)))]


def test_activations_and_the_mean_join_the_convolution():
    outputs = block(SameDiff(dtype="float16"), (2, 12, 11, 9), (3, 3), stride=2, padding=1)
    assert check(outputs) == {"depthwise_kernel": 1}
    with compiling_for(H100):
        assert not {"silu", "mean"} & {*op_names(outputs)}


def test_gradients():
    sd = SameDiff(dtype="float64")
    y = sd.cnn.depthwise_conv(array(sd, 2, 3, 9, 8), array(sd, 3, 1, 7, 4), padding=(3, (0, 2)))
    assert check(with_gradients(y)) == {"depthwise_kernel": 2, "depthwise_gradient_kernel": 1}


@pytest.mark.slow
@given(st.data(), DTYPES, SPECIALS, st.sampled_from(PADDING_MODES))
def test_any_geometry_and_any_number(data, dtype, special, mode):
    def each_axis(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    rank = data.draw(st.integers(1, 2))
    window, stride = each_axis(1, 7), each_axis(1, 3)
    sides = [n + more for n, more in zip(window, each_axis(0, 11), strict=True)]
    shape = data.draw(st.sampled_from([1, 3, 2, 0])), data.draw(st.sampled_from([2, 5, 8])), *sides
    padding = list(zip(each_axis(0, 3), each_axis(0, 3), strict=True))
    geometry = {"stride": stride, "padding": padding, "padding_mode": mode}
    fused, apart = (
        block(SameDiff(dtype=dtype), shape, window, special, convolve, **geometry)
        for convolve in (None, channel_by_channel)
    )
    assert bool(check(fused, expected=[y.eval() for y in apart])) == all(shape)

    sd = SameDiff(dtype=dtype)
    x, weights = array(sd, *shape, special=special), array(sd, shape[1], 1, *window)
    y = sd.cnn.depthwise_conv(x, weights, **geometry)
    kernels = check(with_gradients(y), expected=by_torch(y))
    assert kernels["depthwise_gradient_kernel"] == all(shape)


@pytest.mark.slow
def test_no_race_and_no_wrong_address(sd):
    y, mean = block(sd, (2, 6, 11, 13), (5, 3), stride=(1, 2), padding=2)
    check([y, mean], running=checking_launches)
    check(with_gradients(y), running=checking_launches)


def test_two_in_a_row_do_not_both_take_the_activation_between_them(sd):
    y = array(sd, 1, 4, 6, 6)
    for _ in range(2):
        y = sd.math.tanh(sd.cnn.depthwise_conv(y, array(sd, 4, 1, 2, 2)))
    assert check([y]) == {"depthwise_kernel": 2}


@pytest.mark.parametrize(("window", "dilation"), [((9, 9), 1), ((3, 3), 2)])
def test_others_stay_on_cudnn_and_say_why(sd, window, dilation):
    y = sd.cnn.depthwise_conv(array(sd, 1, 4, 9, 9), array(sd, 4, 1, *window), dilation=dilation)
    expected = y.eval()
    with compiling_for(H100):
        compiled = compilation([y])
        (found,) = compiled.compile().run(compiled.arguments([])).outputs
    (choice,) = compiled.job.choices
    assert choice.implementation == "XLA" and "49 taps" in choice.refusals[0]
    np.testing.assert_allclose(found, expected, 1e-5, 1e-5)


def train_block(**settings):
    """Three losses of a block like ConvNeXt's, and the kernels of its step."""
    sd, data = SameDiff(seed=0), normal(4, 6, 5, 5).astype("float32")
    x = sd.placeholder("x", ("batch", 6, 5, 5))
    h = sd.cnn.depthwise_conv(x, array(sd, 6, 1, 3, 3), array(sd, 6), padding=1)
    h = sd.nn.layer_norm(h.transpose(0, 2, 3, 1), array(sd, 6), array(sd, 6))
    sd.set_loss_variables(((sd.layers.dense(h, 6).transpose(0, 3, 1, 2) - x) ** 2).mean())
    sd.set_training_config(TrainingConfig(optax.sgd(0.1), **settings))
    losses = [float(sd.train_step({"x": data})) for _ in range(3)]
    step = sd._trainer.program_for(sd._trainer.objective(), [data])
    names = {op.op_name for op in nested_ops(step.compilation.outputs)}
    return losses, sorted(name for name in names if name.endswith("_kernel"))
