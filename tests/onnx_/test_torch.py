"""Models from both of torch's exporters match torch, in outputs and in gradients."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

from samediff import SameDiff
from tests.onnx_.kit import load, normal, trained

EXPORTERS = ["torchscript", pytest.param("dynamo", marks=pytest.mark.slow)]
FOLDS = [False, pytest.param(True, marks=pytest.mark.slow)]


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut[: 2 * (stride > 1)])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        width = 64
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        for i, (a, b) in enumerate([(1, 1), (1, 2), (2, 4), (4, 8)], 1):
            stage = nn.Sequential(Block(a * width, b * width), Block(b * width, b * width))
            self.add_module(f"layer{i}", stage)
        self.fc = nn.Linear(8 * width, 1000)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


class Decoder(nn.Module):
    """Causal self-attention, and cross-attention to a learned memory."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(11, 16), nn.Embedding(9, 16)
        self.memory = nn.Parameter(torch.randn(1, 3, 16))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(16, 11)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.tokens(ids) + self.places(torch.arange(length))
        mask = torch.full((length, length), -torch.inf).triu(1)
        for layer in self.layers:
            x = layer(x, self.memory.expand(batch, -1, -1), tgt_mask=mask)
        return self.head(x)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 5, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(10, 2)

    def forward(self, x):
        outputs, (_, cells) = self.lstm(x)
        return self.head(outputs) + cells[-1, :, None, :2]


def imported(module, example, exporter, path, dynamic, fold=False):
    """Without `fold`, each parameter is an initializer of its own name."""
    names = {"input_names": ["x"], "output_names": ["y"]}
    if exporter == "dynamo":
        shapes = [dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)]
        options = {"dynamo": True, "optimize": fold, "dynamic_shapes": shapes, "verbose": False}
    else:
        axes = {"x": {axis: f"dim{axis}" for axis in dynamic}}
        options = {"dynamo": False, "do_constant_folding": fold, "dynamic_axes": axes}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.eval(), (torch.tensor(example),), path, **names, **options)
    return SameDiff.from_onnx(path)


def assert_matches(sd, module, x, wrt, tolerance=1e-4):
    """Compares the output, and the gradients of `wrt`, relative to the largest entry of each."""
    given = torch.tensor(x, requires_grad="x" in wrt)
    sources, y = dict(module.named_parameters(), x=given), module(given)
    weights = torch.tensor(normal(*y.shape), dtype=y.dtype)
    y.backward(weights)
    ours = [sd["y"], *(sd.grad(sd["y"] * weights.numpy(), wrt) if wrt else [])]
    found = sd.output({"x": x}, ours).values()
    expected = [y.detach(), *(sources[name].grad for name in wrt)]
    for name, actual, exact in zip(["y", *wrt], found, expected, strict=True):
        allowed = tolerance * max(exact.abs().max().item(), 1e-2)
        np.testing.assert_allclose(actual, exact.numpy(), 0, allowed, err_msg=name, strict=True)
    module.zero_grad()


def all_weights(sd, module):
    names = [name for name, _ in module.named_parameters()]
    assert trained(sd) == set(names)
    return names


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("fold", FOLDS)
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_decoder(exporter, fold, tmp_path):
    module, ids = Decoder(), np.random.default_rng(0).integers(0, 11, (3, 5))
    sd = imported(module, ids[:2], exporter, tmp_path / "m.onnx", [0], fold)
    assert_matches(sd, module, ids, ["tokens.weight"] if fold else all_weights(sd, module))
    assert all(sd[name].value.size > 1 for name in trained(sd))


@pytest.mark.parametrize("fold", FOLDS)
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_lstm(exporter, fold, tmp_path):
    module = Tagger()
    sd = imported(module, normal(2, 4, 3), exporter, tmp_path / "m.onnx", [0], fold)
    assert_matches(sd, module, normal(3, 4, 3), ["x"] if fold else ["x", *all_weights(sd, module)])


def test_new_batch_norm_trains_though_its_weights_equal_its_statistics(tmp_path):
    module, images = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)), normal(2, 3, 4, 4)
    sd = imported(module, images, "torchscript", tmp_path / "m.onnx", [0])
    assert_matches(sd, module, images, all_weights(sd, module))


def test_model_fixed_in_training_mode_warns_and_stays_so():
    text = "(float[1000] x) => (float[1000] y) {y = Dropout(x, rate, on)}"
    with pytest.warns(UserWarning, match="Export it in eval mode"):
        sd = load(text, rate=0.5, on=True)
    assert 0.4 < (sd["y"].eval({"x": np.ones(1000)}) == 0).mean() < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_pretrained_resnet(exporter, tmp_path):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    module, images = ResNet18(), normal(3, 3, 64, 64)
    module.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    sd = imported(module, images[:2], exporter, tmp_path / "folded.onnx", [0], fold=True)
    assert_matches(sd, module, images, [])
    # In float32, rounding puts a few of the many ReLUs on the other side of their kinks.
    module, images = module.double(), images.astype("float64")
    sd = imported(module, images[:2], exporter, tmp_path / "m.onnx", [0])
    assert_matches(sd, module, images, ["x", *all_weights(sd, module)], tolerance=1e-7)
