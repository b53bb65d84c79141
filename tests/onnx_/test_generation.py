"""Text from torch's exports of language models, with the cache as an engine's state."""

import itertools

import onnxruntime
import pytest
import torch
import transformers

from benchmarks import generation
from examples import generate_text
from tests.inference.support import xla_compiles

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_small_llama_with_a_prompt_in_pieces(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.5)
    generate_text.export(transformers.LlamaForCausalLM(config), path := tmp_path / "model.onnx")
    context, prompt = generate_text.build(path).create_execution_context(strict=True), [*range(45)]
    expected = generation.with_onnxruntime(onnxruntime.InferenceSession(path), prompt)
    with xla_compiles() as compiles:
        tokens = list(itertools.islice(generate_text.generate(context, prompt), 100))
    assert tokens == list(itertools.islice(expected, 100)) and len(set(tokens)) > 9
    assert compiles == []


@pytest.mark.slow
@pytest.mark.parametrize("name", generation.MODELS)
def test_a_published_model_gives_onnxruntimes_tokens(name):
    assert generation.measure(name, turns=1)[0]


@pytest.mark.slow
def test_the_example(capsys):
    generate_text.main("What is the capital of France?")
    assert "Paris" in capsys.readouterr().out
