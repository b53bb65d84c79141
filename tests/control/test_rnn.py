"""The recurrent layers against PyTorch's, on the same weights."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from samediff import SameDiff, SameDiffError
from tests.compiler.support import executable, normal

TIME, BATCH, FEATURES, UNITS = 5, 3, 2, 4


@pytest.mark.parametrize("kind", ["lstm", "gru", "rnn"])
@pytest.mark.parametrize(
    ("layers", "both_ways", "lengths"), [(1, False, None), (2, True, [2, 5, 1])]
)
def test_values_and_gradients(kind, layers, both_ways, lengths):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind.upper())(
        FEATURES, UNITS, layers, bidirectional=both_ways
    ).double()
    data = normal(TIME, BATCH, FEATURES)
    start = normal(2, layers * (1 + both_ways), BATCH, UNITS)
    xs = torch.tensor(data, requires_grad=True)
    state = tuple(torch.tensor(start)) if kind == "lstm" else torch.tensor(start[0])
    packed = torch.nn.utils.rnn.pack_padded_sequence(
        xs, lengths or [TIME] * BATCH, enforce_sorted=False
    )
    ys, last = theirs(packed, state)
    ys = torch.nn.utils.rnn.pad_packed_sequence(ys)[0]
    last = torch.stack(last, 1) if kind == "lstm" else last
    ((ys**2).sum() + last.sin().sum()).backward()

    sd = SameDiff(dtype="float64")
    x = sd.placeholder("x", ("time", "batch", FEATURES))
    initial = list(zip(*start, strict=True)) if kind == "lstm" else list(start[0])
    y, finals = getattr(sd.layers, kind)(
        x,
        UNITS,
        layers=layers,
        bidirectional=both_ways,
        lengths=lengths,
        initial=initial,
        name="net",
    )
    final = sd.array.stack([sd.array.stack(each) if kind == "lstm" else each for each in finals])
    expected = {"x": xs.grad}
    for name, parameter in theirs.named_parameters():
        role, layer = name.split("_l")
        part = {"weight_ih": "kernel", "weight_hh": "recurrent_kernel", "bias_ih": "bias"}.get(
            role, "recurrent_bias"
        )
        if f"net/{layer}/{part}" in sd:
            sd[f"net/{layer}/{part}"].value = parameter.detach().t()
            expected[f"net/{layer}/{part}"] = parameter.grad.t()
        else:  # where PyTorch's two biases only ever appear as a sum, there is one
            sd[f"net/{layer}/bias"].value += parameter.detach().numpy()
    sd.set_loss_variables(y**2, sd.math.sin(final))
    if lengths:
        data = np.where(np.arange(TIME)[:, None, None] < np.c_[lengths], data, np.nan)
    for ours, exact in zip(sd.output({x: data}, y, final).values(), (ys, last), strict=True):
        assert_allclose(ours, exact.detach(), atol=1e-12)
    for name, gradient in sd.calculate_gradients({x: data}, list(expected)).items():
        assert_allclose(gradient, expected[name], atol=1e-11, err_msg=name)


def test_a_length_beyond_the_sequence_is_an_error(sd):
    y, _ = sd.layers.gru(np.ones((2, 1, 1)), 1, lengths=sd.placeholder("n", (1,), "int32"))
    with pytest.raises(SameDiffError, match="a length of 3"):
        y.eval({"n": [3]})


def test_checkpointing_halves_scratch_memory():
    def scratch(checkpoint):
        sd = SameDiff()
        y, _ = sd.layers.lstm(sd.placeholder("x", (200, 8, 32)), 32, checkpoint=checkpoint)
        gradients = sd.grad(y * y, [v for v in sd.variables() if v.trainable])
        return (
            executable(gradients, {"x": np.zeros((200, 8, 32))})
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert scratch(True) <= scratch(False) / 2
