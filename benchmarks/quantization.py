"""What each scheme of `sd.quantize` costs two public models, on Python's language reference.

python -m benchmarks.quantization
"""

import re
import tempfile
import warnings
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads.architectures import Called
from samediff import SameDiff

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


if __name__ == "__main__":
    cosines()
    with tempfile.TemporaryDirectory() as folder:
        perplexities(f"{folder}/model.onnx")
