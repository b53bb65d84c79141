"""Models in which the data decides a size, or an If a shape, against onnxruntime."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from samediff import SameDiff, SameDiffError
from tests.onnx_.kit import assert_agrees, assert_exports, assert_imports, model, normal, runtime
from tests.padding import poisoned

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_serves(sd, proto, profile, padded_dims, *feed_sets, strict=True, tolerance=1e-5):
    reference = runtime(proto)
    engine = sd.build_engine(list(reference(feed_sets[0])), [profile], padded_dims=padded_dims)
    context = engine.create_execution_context(strict=strict)
    for feeds in feed_sets:
        with poisoned():
            results = context.execute(feeds)
        for name, expected in reference(feeds).items():
            assert_allclose(
                results[name], expected, tolerance, tolerance, err_msg=name, strict=True
            )


def exported(module, inputs, folder, **axes):
    path = str(folder / "model.onnx")
    torch.onnx.export(module, inputs, path, input_names=list(axes), dynamic_axes=axes, dynamo=False)
    return path


@pytest.mark.parametrize(
    "nodes",
    [
        "(a) {a = NonZero(r)}",
        "(a) {c = Gather <axis=1> (x, zero) m = Greater(c, level) a = Compress <axis=0> (x, m)}",
        "(a, b, c, d) {a, b, c, d = Unique(r)}",
        "(a, b, c, d) {a, b, c, d = Unique <sorted = 0> (r)}",
        "(a, b, c, d) {a, b, c, d = Unique <axis = 0> (r)}",
        "(a, b, c, d) {a, b, c, d = Unique <axis = -1, sorted = 0> (r)}",
    ],
)
def test_selections(nodes):
    text = "(float[n, 2] x) => " + nodes.replace("{", "{s = Relu(x)  r = Round(s)  ", 1)
    proto, feeds = model(text, zero=0, level=0.0), [{"x": normal(n, 2)} for n in (1, 4, 9)]
    sd = assert_imports(proto, *feeds)
    assert_serves(sd, proto, {"x": [(1, 2), (9, 2), (9, 2)]}, {"n": []}, *feeds)
    if "Unique" not in nodes:
        assert_exports([sd["a"]], *feeds)


def test_a_merged_decoder_whose_branches_differ_in_shape():
    proto = model(
        """(bool[1] use_cache_branch, float[p] past, float[t] x) => (float[s] present, float[t] y) {
            present, y = If(use_cache_branch) <
                then_branch = a () => (float[u] all, float[t] r) {
                    all = Concat <axis = 0> (past, x)  m = ReduceMean(all)  r = Mul(x, m)},
                else_branch = b () => (float[t] all, float[t] r) {all = Identity(x)  r = Neg(x)}>
        }"""
    )
    cases = [(False, 0, 3), (False, 2, 3), (True, 3, 1), (True, 0, 2)]
    feeds = [
        {"use_cache_branch": [c], "past": normal(p), "x": normal(t, seed=1)} for c, p, t in cases
    ]
    sd = assert_imports(proto, *feeds)
    profile = {"past": [(0,), (0,), (8,)], "x": [(1,), (4,), (4,)]}
    assert_serves(sd, proto, profile, {"p": [], "t": []}, *feeds)
    slope = sd.grad("y", "past").eval(feeds[2])
    assert_allclose(slope, np.full(3, feeds[2]["x"].sum() / 4), 1e-6)


class Squeezing(torch.nn.Module):
    def __init__(self, rest):
        super().__init__()
        self.rest, self.dense = rest, torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.rest(self, self.dense(x).squeeze(1))


AFTER_A_SQUEEZE = {
    "an output": lambda m, h: h,
    "more layers": lambda m, h: (h.relu() @ m.dense.weight + h).tanh(),
    "one rank again": lambda m, h: h.reshape(h.shape[0], -1).sum(1),
}


@pytest.mark.parametrize("name", AFTER_A_SQUEEZE)
def test_torchs_squeeze_of_a_dim_that_varies(name, tmp_path):
    module = Squeezing(AFTER_A_SQUEEZE[name])
    path = exported(module, (torch.zeros(1, 1, 4),), tmp_path, x={0: "n", 1: "t"})
    feeds = [{"x": normal(n, t, 4)} for n, t in [(1, 1), (2, 1), (1, 3), (3, 2)]]
    SameDiff.from_onnx(path).save(tmp_path / "graph")
    assert_agrees(sd := SameDiff.load(tmp_path / "graph"), path, *feeds)
    assert_serves(sd, path, {"x": [(1, 1, 4), (1, 1, 4), (4, 4, 4)]}, {"n": [1], "t": [1]}, *feeds)
    assert_serves(
        sd, path, {"x": [(1, 1, 4), (4, 4, 4), (4, 4, 4)]}, {"n": [], "t": []}, *feeds, strict=False
    )


def test_a_rank_that_a_later_node_cannot_take_is_an_error_of_that_run(tmp_path):
    module = Squeezing(lambda m, h: h.permute(1, 0))
    path = exported(module, (torch.zeros(2, 1, 4),), tmp_path, x={1: "t"})
    assert_agrees(sd := SameDiff.from_onnx(path), path, {"x": normal(2, 1, 4)})
    with pytest.raises(SameDiffError, match="an If gave the rank 3"):
        sd.output({"x": normal(2, 3, 4)}, list(runtime(path)({"x": normal(2, 1, 4)})))


class Suppress(torch.autograd.Function):
    """Stands for ONNX's op while torch traces, as in YOLO's end-to-end exports."""

    @staticmethod
    def forward(context, boxes, scores, *limits):
        return torch.zeros(2, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, *inputs):
        return graph.op("NonMaxSuppression", *inputs, center_point_box_i=1)


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Conv2d(3, 8, 3, 2, 1), torch.nn.SiLU(), torch.nn.Conv2d(8, 7, 3, 2, 1)
        self.net = torch.nn.Sequential(*layers)

    def forward(self, images):
        cells = self.net(images).flatten(2) * 8
        boxes, scores = cells[:, :4].sigmoid().transpose(1, 2), cells[:, 4:].sigmoid()
        limits = torch.tensor([20]), torch.tensor([0.3]), torch.tensor([0.7])
        image, kind, box = Suppress.apply(boxes, scores, *limits).unbind(1)
        return boxes[image, box], scores[image, kind, box], image, kind


def test_a_detector_that_ends_in_non_max_suppression(tmp_path):
    torch.manual_seed(0)
    axes = {0: "batch", 2: "height", 3: "width"}
    path = exported(Detector(), (torch.zeros(1, 3, 16, 16),), tmp_path, images=axes)
    feeds = [
        {"images": x} for x in (normal(2, 3, 31, 40), normal(1, 3, 9, 20), 0 * normal(1, 3, 8, 8))
    ]
    assert [len(next(iter(runtime(path)(each).values()))) > 3 for each in feeds] == [
        True,
        True,
        False,
    ]
    assert_agrees(sd := SameDiff.from_onnx(path), path, *feeds)
    profile = {"images": [(1, 3, 8, 8), (2, 3, 40, 40), (2, 3, 40, 40)]}
    assert_serves(sd, path, profile, {name: [] for name in axes.values()}, *feeds)


@pytest.mark.slow
def test_pipers_voice():
    from huggingface_hub import hf_hub_download

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = hf_hub_download("rhasspy/piper-voices", name)
    feeds = [
        {
            "input": np.random.default_rng(n).integers(1, 100, (1, n)),
            "input_lengths": [n],
            "scales": np.float32([0, 1, 0]),  # the first and the last scale the noise
        }
        for n in (20, 3, 41)
    ]
    assert_agrees(sd := SameDiff.from_onnx(path), path, feeds[0], tolerance=1e-4)
    profile = {"input": [(1, 1), (1, 64), (1, 64)], "input_lengths": [(1,)] * 3}
    assert_serves(sd, path, profile, {"phonemes": []}, *feeds, strict=False, tolerance=1e-4)
