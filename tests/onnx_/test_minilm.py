"""A published sentence encoder: imported, fine-tuned, served and written out again."""

import numpy as np
import optax
import pytest

from samediff import SameDiff, TrainingConfig
from tests.onnx_.kit import assert_agrees, assert_exports, runtime, trained
from tests.padding import poisoned

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def path():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def tokens(batch, length):
    rng = np.random.default_rng([batch, length])
    lengths = rng.integers(1, length + 1, (batch, 1))
    return {
        "input_ids": rng.integers(1000, 30000, (batch, length)),
        "attention_mask": (np.arange(length) < lengths).astype("int64"),
        "token_type_ids": rng.integers(0, 2, (batch, length)),
    }


def test_it_matches_onnxruntime(path):
    sd = SameDiff.from_onnx(path)
    assert sd["input_ids"].shape == ("batch_size", "sequence_length")
    feeds = [tokens(*shape) for shape in ((1, 1), (1, 17), (3, 64), (8, 9), (2, 512))]
    assert_agrees(sd, path, *feeds, tolerance=1e-4)


def test_its_engine_fuses_attention_gelu_and_layer_norm(path):
    feeds = tokens(2, 16)
    profile = dict.fromkeys(feeds, ((1, 1), (2, 16), (8, 64)))
    engine = SameDiff.from_onnx(path).build_engine(["last_hidden_state"], profiles=[profile])
    ops = {op for layer in engine.inspect().layers for op in layer.ops}
    assert ops >= {"attention", "gelu_erf", "normalize"} and not ops & {"softmax", "erf", "sqrt"}
    (actual,) = engine.create_execution_context().execute(feeds).values()
    np.testing.assert_allclose(actual, runtime(path)(feeds)["last_hidden_state"], atol=1e-4)


def test_it_fine_tunes_with_its_lower_layers_frozen(path):
    sd = SameDiff.from_onnx(path)
    before = {name: sd[name].value for name in trained(sd)}
    sd.freeze(before="/encoder/layer.3/output/LayerNorm/Add_1_output_0")
    upper = trained(sd)
    assert len(upper) == 2 * 16
    logits = sd.layers.dense(sd["last_hidden_state"][:, 0], 2, name="head")
    labels = sd.placeholder("labels", ("batch_size",), "int32")
    sd.set_loss_variables(sd.loss.softmax_cross_entropy(logits, labels))
    sd.set_training_config(TrainingConfig(optimizer=optax.adam(1e-4)))
    history = sd.fit(tokens(16, 8) | {"labels": np.arange(16) % 2}, epochs=15, batch_size=16)
    assert history.loss[-1] < history.loss[0] / 5
    changed = {name for name, value in before.items() if (sd[name].value != value).any()}
    assert changed <= upper and len(changed) >= len(upper) - 2  # a key's bias has no gradient
    assert_exports([logits], tokens(2, 5), tolerance=1e-4)


def test_a_strict_context_serves_every_batch_and_length(path):
    profile = dict.fromkeys(tokens(1, 1), ((1, 1), (4, 64), (16, 256)))
    engine = SameDiff.from_onnx(path).build_engine(
        ["last_hidden_state"], [profile], padded_dims=["batch_size", "sequence_length"]
    )
    context, reference = engine.create_execution_context(strict=True), runtime(path)
    for length in range(1, 257):
        feeds = tokens(1 + length * 7 % 16 if length < 256 else 16, length)
        with poisoned():
            (actual,) = context.execute(feeds).values()
        np.testing.assert_allclose(
            actual, reference(feeds)["last_hidden_state"], atol=1e-4, strict=True
        )
