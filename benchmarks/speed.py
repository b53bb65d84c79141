"""Times every workload beside plain JAX and PyTorch, after checking that their results agree.

python -m benchmarks.speed [WORKLOAD ...] [--sides SIDE ...] [--jobs N] [--turns N] [--json FILE]
"""

import argparse
import importlib
import json
import multiprocessing
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import worker

Workloads = dict[str, tuple[str, dict[str, Any]]]

PUBLIC_MODELS: Workloads = {
    f"{model}-{batch}": ("public", {"model": model, "batch": batch})
    for model, batches in {
        "vit": (1, 64),
        "convnext": (64,),
        "efficientnet": (1, 64),
        "swin": (32,),
        "deeplab": (8,),
        "bert384": (1, 32),
        "gpt2": (8,),
        "llama": (4,),
        "whisper": (8,),
    }.items()
    for batch in batches
}
PUBLIC_TRAINING: Workloads = {
    f"{model}-train": ("public", {"model": model, "batch": batch, "train": True})
    for model, batch in {"vit": 64, "convnext": 64, "bert384": 16}.items()
} | {"gpt2-train": ("gpt", {})}
OWN: Workloads = {
    "mlp": ("mlp", {}),
    "loop": ("loop", {}),
    "lstm": ("lstm", {}),
    "resnet50-1": ("resnet", {"batch": 1}),
    "resnet50-64": ("resnet", {"batch": 64}),
    "resnet50-1-numpy": ("resnet", {"batch": 1, "from_host": True}),
    "bert-1": ("bert", {"batch": 1}),
    "bert-64": ("bert", {"batch": 64}),
    "resnet50-train": ("resnet", {"batch": 128, "train": True}),
    "bert-train": ("bert", {"batch": 32, "train": True}),
}
RESEARCH: Workloads = {
    "bert-train-ema": ("bert_averaged", {"batch": 32}),
    "laplacian": ("derivatives", {"job": "laplacian"}),
    "clipped-sum": ("derivatives", {"job": "clipped_sum"}),
}
LOOPS: Workloads = {
    **{name: ("recurrences", {"name": name}) for name in ("elementwise", "rnn", "lorenz")},
    "gru": ("gru", {"name": "gru"}),
}
DECODING: Workloads = {
    f"token-{size}{suffix}": ("decoding", {"size": size, "tokens": tokens})
    for size in ("135m", "1b")
    for suffix, tokens in {"": 1, "-scan": 32}.items()
}
LARGE: Workloads = {"resnet50-256": ("resnet", {"batch": 256})}
WORKLOADS = PUBLIC_MODELS | PUBLIC_TRAINING | OWN | RESEARCH | LOOPS | DECODING | LARGE
# In the group "quantised", each scheme is one more side.
SCHEMES = {
    "bert-64": ["float8"],
    "llama-4": ["float8"],
    "resnet50-256": ["int8"],
    "token-1b-scan": ["int8_weights", "int4_weights"],
}
GROUPS = {
    "public": [*PUBLIC_MODELS, *PUBLIC_TRAINING],
    "own": [*OWN],
    "research": [*RESEARCH],
    "loops": [*LOOPS],
    "decoding": [*DECODING],
    "quantised": [*SCHEMES],
}
SIDES = ("samediff", "jax", "torch")
TOLERANCE = 2e-2  # of the result's norm; the sides round 16-bit values at different points

Measured = dict[tuple[str, str], dict[str, Any]]


def spawn(target: Any, *arguments: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    context.Process(target=target, args=(far, *arguments)).start()
    far.close()
    return near


def receive(pipe: Any) -> dict[str, Any]:
    try:
        return dict(pipe.recv())
    except EOFError:
        return {"error": "the process died"}


def measure(jobs: list[tuple[str, str]], small: bool, turns: int) -> Measured:
    """The jobs compile side by side; then each in turn is timed while the others wait."""
    pipes = {}
    for name, side in jobs:
        module, arguments = WORKLOADS[name]
        runner, scheme = (side, {}) if side in SIDES else ("samediff", {"scheme": side})
        arguments = {"small": small, **arguments, **scheme}
        pipes[name, side] = spawn(worker.work, module, runner, arguments, turns)
    measured = {job: receive(pipe) for job, pipe in pipes.items()}
    times: dict[tuple[str, str], list[float]] = {job: [] for job in jobs}
    for job in jobs * turns:
        row = measured[job]
        if "error" not in row:
            pipes[job].send("go")
            row |= receive(pipes[job])
        if "error" not in row:
            times[job].append(row["ms"])
            row["ms"] = statistics.median(times[job])
    return measured


def check_agreement(measured: Measured) -> None:
    """Compares each result with that of its workload's first side."""
    first: dict[str, Any] = {}
    for (name, side), row in measured.items():
        if (result := row.pop("result", None)) is not None:
            reference = first.setdefault(name, result)
            row["difference"] = float(
                np.linalg.norm(result - reference) / np.linalg.norm(reference)
            )
            if side in SIDES and not row["difference"] < TOLERANCE:
                row["error"] = f"its result differs by {row['difference']:.1e}"


def print_table(measured: Measured, small: bool, rate: float) -> None:
    print(
        "| Workload | Side | ms | samediff's speed-up | Difference "
        "| First result, s | Peak MB | Of matrix rate |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for (name, side), row in measured.items():
        if "error" in row:
            print(f"| {name} | {side} | failed |")
            print(f"{name}, {side}: {row['error']}", file=sys.stderr)
            continue
        module, arguments = WORKLOADS[name]
        work = importlib.import_module(f"benchmarks.workloads.{module}").operations(
            small, **arguments
        )
        ours = measured.get((name, "samediff"), {}).get("ms")
        cells = (
            f"{row['ms']:.3f}",
            f"{row['ms'] / ours:.2f}" if ours and side != "samediff" else "",
            f"{row['difference']:.0e}" if row["difference"] else "",
            f"{row['first_result_s']:.1f}",
            f"{row['peak_mb']:,.0f}",
            f"{work / row['ms'] * 1e3 / rate:.0%}" if work else "",
        )
        print(f"| {name} | {side} | {' | '.join(cells)} |")
    times = [
        [measured.get((n, s), {}).get("ms") for s in ("torch", "samediff")] for n in PUBLIC_MODELS
    ]
    if ratios := [theirs / ours for theirs, ours in times if theirs and ours]:
        mean = statistics.geometric_mean(ratios)
        print(f"\nOver PyTorch, the geometric mean of {len(ratios)} public models is {mean:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=", ".join([*GROUPS, *WORKLOADS])
    )
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument(
        "--jobs", type=int, default=1, help="how many compile at once, which slows first results"
    )
    parser.add_argument(
        "--turns", type=int, default=1, help="how often those are timed in turn, on a noisy machine"
    )
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    asked = options.workloads or [*GROUPS][:-1]
    names = dict.fromkeys(name for each in asked for name in GROUPS.get(each, [each]))
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"no workload {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")
    device, on_gpu, rate = spawn(worker.matrix_rate).recv()
    print(f"{device}: {rate / 1e12:.3g} TFLOP/s in a large matrix product\n", flush=True)
    jobs = [
        (name, side)
        for name in names
        for side in options.sides
        if hasattr(
            importlib.import_module(f"benchmarks.workloads.{WORKLOADS[name][0]}"), f"with_{side}"
        )
    ]
    if "quantised" in options.workloads:
        jobs += [(name, scheme) for name, schemes in SCHEMES.items() for scheme in schemes]
    measured: Measured = {}
    for start in range(0, len(jobs), options.jobs):
        measured |= measure(jobs[start : start + options.jobs], not on_gpu, options.turns)
    check_agreement(measured)
    print_table(measured, not on_gpu, rate)
    if options.json:
        rows = [{"workload": name, "side": side, **row} for (name, side), row in measured.items()]
        options.json.write_text(
            json.dumps({"device": device, "matrix_rate": rate, "rows": rows}, indent=1)
        )
    return any("error" in row for row in measured.values())


if __name__ == "__main__":
    sys.exit(main())
