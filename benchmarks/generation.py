"""100 greedy tokens from torch's export of a language model, beside onnxruntime on the CPU.

python -m benchmarks.generation [MODEL ...]
"""

import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import generate_text

MODELS = ("distilbert/distilgpt2", generate_text.MODEL)
PROMPT, TOKENS, TURNS = "The history of the printing press begins, as most people know, in", 100, 7


def with_onnxruntime(session: onnxruntime.InferenceSession, prompt: list[int]) -> Iterator[int]:
    shapes = {
        x.name: [0 if dim == "past" else dim for dim in x.shape] for x in session.get_inputs()
    }
    cache = {name: np.zeros(shape, "float32") for name, shape in shapes.items() if name != "ids"}
    while True:
        logits, *present = session.run(None, {"ids": np.array([prompt])} | cache)
        cache, prompt = dict(zip(cache, present, strict=True)), [int(logits.argmax())]
        yield prompt[0]


def measure(name: str, turns: int = TURNS) -> tuple[bool, float, list[list[float]]]:
    """Whether the tokens agree, the seconds of the build, and those of both sides in each turn."""
    prompt = AutoTokenizer.from_pretrained(name)(PROMPT)["input_ids"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        generate_text.export(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), path)
        session, start = onnxruntime.InferenceSession(path), time.perf_counter()
        context = generate_text.build(path).create_execution_context(strict=True)
    built, texts, times = time.perf_counter() - start, set(), []
    for _ in range(turns):
        times.append([])
        for tokens in (generate_text.generate(context, prompt), with_onnxruntime(session, prompt)):
            time.sleep(0.5)  # until the other side's threads have stopped spinning
            start = time.perf_counter()
            texts.add(tuple(itertools.islice(tokens, TOKENS)))
            times[-1].append(time.perf_counter() - start)
    return len(texts) == 1, built, times


def main() -> int:
    print("| Model | Same tokens | Build, s | Ours, s | onnxruntime, s | Ratio | Its range |")
    print("|---|---|---|---|---|---|---|")
    failures = 0
    for name in sys.argv[1:] or MODELS:
        agree, built, times = measure(name)
        ours, theirs = map(statistics.median, zip(*times, strict=True))
        ratios = [a / b for a, b in times]
        print(
            f"| {name} | {agree} | {built:.0f} | {ours:.2f} | {theirs:.2f} "
            f"| {statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )
        failures += not agree
    return failures


if __name__ == "__main__":
    sys.exit(main())
