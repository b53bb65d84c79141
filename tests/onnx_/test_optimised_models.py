"""Whole models after onnxruntime's optimisers: they import, fuse, and give its results."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers

from samediff import SameDiff
from tests.onnx_.kit import assert_agrees, assert_exports, runtime, trained
from tests.onnx_.test_minilm import path, tokens  # noqa: F401  (a fixture)
from tests.padding import poisoned
from tests.targets import compiling_for, flash_target

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def by_the_transformers_optimiser(source, target, model_type, heads, width):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), model_type, heads, width).save_model_to_file(str(target))
    return target


def by_a_session(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(str(source), options, providers=["CPUExecutionProvider"])
    return target


def check(file, feed_sets, written, layers):
    """The file has the ops `written`, and our engines fuse the attention of all its `layers`."""
    counts = Counter(node.op_type for node in onnx.load(file).graph.node)
    assert counts >= Counter(written)
    sd, reference = SameDiff.from_onnx(file), runtime(str(file))
    assert_agrees(sd, str(file), *feed_sets, tolerance=1e-4)
    expected = reference(feed_sets[0])
    profile = {name: (x.shape,) * 3 for name, x in feed_sets[0].items()}
    engine = sd.build_engine(list(expected), [profile])
    ops = {op for layer in engine.inspect().layers for op in layer.ops}
    assert ops >= {"attention", "normalize"} and not ops & {"softmax", "erf", "sqrt", "tanh"}
    for name, actual in engine.create_execution_context().execute(feed_sets[0]).items():
        np.testing.assert_allclose(actual, expected[name], atol=1e-4)
    with compiling_for(flash_target()):
        summary = sd.build_engine(list(expected), [profile], precision="float16").inspect().summary
    assert f"{layers} × attention runs on" in summary
    return sd


def for_inputs_of(file, feeds):
    """The optimiser narrows some inputs to int32."""
    kinds = {x.name: x.type.tensor_type.elem_type for x in onnx.load(file).graph.input}
    return {k: v.astype(onnx.helper.tensor_dtype_to_np_dtype(kinds[k])) for k, v in feeds.items()}


def test_minilm_from_the_transformers_optimiser(path, tmp_path):  # noqa: F811
    file = by_the_transformers_optimiser(path, tmp_path / "model.onnx", "bert", 12, 384)
    feeds = [for_inputs_of(file, tokens(*shape)) for shape in ((2, 16), (3, 37))]
    written = {"Attention": 6, "BiasGelu": 6, "SkipLayerNormalization": 12}
    sd = check(file, feeds, written | {"EmbedLayerNormalization": 1}, 6)
    plain = SameDiff.from_onnx(path)
    sizes = [sum(graph[name].value.size for name in trained(graph)) for graph in (sd, plain)]
    assert sizes[0] == sizes[1]
    assert_exports([sd["last_hidden_state"]], feeds[1], tolerance=1e-4)

    profile = dict.fromkeys(feeds[0], ((1, 1), (2, 16), (4, 40)))
    engine = sd.build_engine(
        ["last_hidden_state"], [profile], padded_dims=["batch_size", "sequence_length"]
    )
    context = engine.create_execution_context(strict=True)
    with poisoned():
        (actual,) = context.execute(feeds[1]).values()
    np.testing.assert_allclose(actual, sd["last_hidden_state"].eval(feeds[1]), atol=1e-4)


def test_minilm_from_a_session(path, tmp_path):  # noqa: F811
    file = by_a_session(path, tmp_path / "model.onnx")
    check(file, [tokens(2, 16), tokens(3, 37)], {"BiasGelu": 6, "LayerNormalization": 1}, 6)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval()

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits


def prompts(batch, length):
    feeds = tokens(batch, length)
    return {"input_ids": feeds["input_ids"] % 100, "attention_mask": feeds["attention_mask"]}


def exported(config, file):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    feeds = prompts(2, 7)
    torch.onnx.export(
        Logits(model).eval(),
        tuple(map(torch.from_numpy, feeds.values())),
        file,
        input_names=list(feeds),
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: "length"} for name in feeds},
        opset_version=17,
        dynamo=False,
    )
    return file


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    config = transformers.GPT2Config(
        vocab_size=100, n_embd=64, n_layer=2, n_head=4, initializer_range=0.2
    )
    return exported(config, tmp_path_factory.mktemp("gpt2") / "model.onnx")


def test_gpt2_from_the_transformers_optimiser(gpt2, tmp_path):
    file = by_the_transformers_optimiser(gpt2, tmp_path / "model.onnx", "gpt2", 4, 64)
    check(file, [prompts(2, 16), prompts(3, 5)], {"FastGelu": 2, "SkipLayerNormalization": 4}, 2)


def test_gpt2_from_a_session(gpt2, tmp_path):
    file = by_a_session(gpt2, tmp_path / "model.onnx")
    check(file, [prompts(2, 16), prompts(3, 5)], {"FusedMatMul": 2}, 2)


def test_llama_from_a_session(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, **sizes, **heads, initializer_range=0.2)
    file = by_a_session(exported(config, tmp_path / "plain.onnx"), tmp_path / "model.onnx")
    written = {"QuickGelu": 2, "SimplifiedLayerNormalization": 1}
    check(file, [prompts(2, 16), prompts(3, 5)], written, 2)


def test_a_convolutional_network_from_a_session(tmp_path):
    nn, x = torch.nn, torch.randn(2, 3, 8, 8)
    layers = [nn.Conv2d(3, 4, 3), nn.ReLU6(), nn.Conv2d(4, 4, 3), nn.Hardswish(), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(64, 8), nn.LeakyReLU(0.2), nn.Linear(8, 2))
    torch.onnx.export(network, (x,), tmp_path / "plain.onnx", input_names=["x"], dynamo=False)
    file = by_a_session(tmp_path / "plain.onnx", tmp_path / "model.onnx")
    assert {node.op_type for node in onnx.load(file).graph.node} >= {"FusedConv", "FusedGemm"}
    assert_agrees(SameDiff.from_onnx(file), str(file), {"x": x.numpy()})
