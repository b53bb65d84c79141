"""Exports a language model from torch with its cache, imports it, and generates text.

It needs torch and transformers: `python examples/generate_text.py "Why is the sky blue?"`.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from samediff import Engine, SameDiff
from samediff.inference import ExecutionContext

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK, LONGEST = 32, 512  # the most tokens of a prompt in one run, and in the cache


class Step(torch.nn.Module):
    """New tokens and the cache in; the last token's logits and the longer cache out."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(ids, past_key_values=cache, logits_to_keep=1).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(model: Any, path: Path) -> None:
    """Writes an ONNX file with the inputs "ids" and "past0", "past1" and so on."""
    ids = torch.zeros(1, 3, dtype=torch.int64)
    with torch.no_grad():
        past = [x for each in model(ids).past_key_values.layers for x in (each.keys, each.values)]
        names = [f"past{i}" for i in range(len(past))]
        torch.onnx.export(
            Step(model).eval(),
            (ids[:, :2], *past),
            path,
            input_names=["ids", *names],
            output_names=["logits", *(name.replace("past", "present") for name in names)],
            dynamic_axes={"ids": {1: "new"}} | {name: {2: "past"} for name in names},
            dynamo=False,
        )


def build(path: Path) -> Engine:
    """Two executables: one for a single token, and one for a piece of a prompt."""
    sd = SameDiff.from_onnx(path)
    profile: dict[str, Any] = {"ids": ((1, 1), (1, 1), (1, CHUNK))}
    updates = {}
    while (name := f"past{len(updates)}") in sd:
        _, heads, _, size = sd[name].shape
        profile[name] = [(1, heads, length, size) for length in (0, 0, LONGEST)]
        updates[name] = name.replace("past", "present")
    sizes = {"new": [1, CHUNK], "past": [LONGEST]}
    return sd.build_engine(["logits"], [profile], padded_dims=sizes, updates=updates)


def generate(context: ExecutionContext, prompt: list[int]) -> Iterator[int]:
    """The likeliest next token, again and again. The cache stays in the context."""
    context.reset_state()
    while True:
        for start in range(0, len(prompt), CHUNK):
            logits = context.execute({"ids": np.array([prompt[start : start + CHUNK]])})["logits"]
        prompt = [int(logits.argmax())]
        yield prompt[0]


def main(question: str = "Why is the sky blue?") -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        export(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), path)
        context = build(path).create_execution_context(strict=True)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    for _, token in zip(range(LONGEST - len(prompt)), generate(context, prompt), strict=False):
        if token == tokenizer.eos_token_id:
            break
        print(tokenizer.decode(token), end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
