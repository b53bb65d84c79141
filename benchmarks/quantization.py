"""What each scheme of `sd.quantize` costs two public models, on Python's language reference.

python -m benchmarks.quantization [--fashion GRAPH DATA]

With a graph that examples/fashion_mnist.py saved, and its data, it measures that instead.
"""

import argparse
import re
import tempfile
import warnings
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import optax
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads.architectures import Called
from samediff import SameDiff, TrainingConfig
from samediff.cli.datasets import load_idx
from samediff.training import Accuracy

ENCODER, WRITER = "all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES = "objects", "execmodel", "naming", "exceptions", "customization", "attribute-access"


def text_of(*names: str) -> str:
    return " ".join(" ".join(topics[name] for name in names).split())


def cosines() -> None:
    path = hf_hub_download(f"Xenova/{ENCODER}", "onnx/model.onnx")
    tokenizer = AutoTokenizer.from_pretrained(f"sentence-transformers/{ENCODER}")
    sentences = [s for s in re.split(r"(?<=\.) ", text_of(*topics)) if 40 < len(s) < 200]
    options: dict[str, Any] = {"padding": "max_length", "truncation": True, "max_length": 48}
    calibration, test = (
        dict(tokenizer(part, return_tensors="np", **options))
        for part in (sentences[:256:2], sentences[1000:1400:4])
    )

    def embeddings(sd: SameDiff) -> Any:
        sums = (sd["last_hidden_state"].eval(test) * test["attention_mask"][..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    exact = embeddings(SameDiff.from_onnx(path))
    for scheme in ("int8", "float8", "int8_weights", "int4_weights"):
        (sd := SameDiff.from_onnx(path)).quantize(scheme, calibration, "last_hidden_state")
        print(f"{ENCODER}, {scheme}: mean cosine {(embeddings(sd) * exact).sum(1).mean():.4f}")


def perplexities(path: str) -> None:
    tokens = AutoTokenizer.from_pretrained(WRITER)(text_of(*PASSAGES))["input_ids"]
    passages = torch.tensor(tokens[:2048]).reshape(8, 1, 256)
    model = AutoModelForCausalLM.from_pretrained(WRITER, dtype=torch.float32)
    module = Called(model, lambda m, x: m(input_ids=x, use_cache=False).logits).eval()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        names: dict[str, Any] = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(module, (passages[0],), path, verbose=False, **names)
    for scheme in ("float32", "int8_weights", "int4_weights"):
        sd = SameDiff.from_onnx(path)
        if scheme != "float32":
            sd.quantize(scheme, outputs="y")
        context = sd.build_engine("y").create_execution_context()
        logits = (torch.tensor(context.execute({"x": x})["y"][0, :-1]) for x in passages)
        losses = map(torch.nn.functional.cross_entropy, logits, passages[:, 0, 1:])
        print(f"{WRITER}, {scheme}: perplexity {np.exp(np.mean(list(losses))):.2f}")


def accuracies(path: str, folder: str) -> None:
    images, labels, *rest = load_idx(folder)
    test = dict(zip(("images", "labels"), rest, strict=True))

    def report(sd: SameDiff, label: str) -> None:
        print(f"{label}: {sd.evaluate(test, Accuracy('logits', 'labels'), 250)['accuracy']:.2%}")

    for scheme in ("float32", "int8", "float8", "int4_weights"):
        sd = SameDiff.load(path)
        if scheme != "float32":
            sd.quantize(scheme, {"images": images[:1000]}, "logits")
        report(sd, scheme)
        if scheme in ("float32", "int4_weights"):  # the first shows what more training gives anyway
            rate = optax.cosine_decay_schedule(1e-4, 80)
            sd.set_training_config(TrainingConfig(optax.adam(rate)), resume=False)
            sd.fit({"images": images[:20_000], "labels": labels[:20_000]}, 1, 250)
            report(sd, f"{scheme}, after 80 steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", nargs=2, metavar=("GRAPH", "DATA"))
    if fashion := parser.parse_args().fashion:
        accuracies(*fashion)
    else:
        cosines()
        with tempfile.TemporaryDirectory() as folder:
            perplexities(f"{folder}/model.onnx")
