"""Requests a second from several threads, as a multiple of one thread's, with and without merging.

python -m benchmarks.threads [--seconds 2]
"""

import argparse
import statistics

import jax

from benchmarks.workloads import normal, resnet
from samediff import SameDiff
from samediff.cli.bench import under_load

THREADS, TURNS = (1, 4, 8), 3


def small_model() -> SameDiff:
    sd = SameDiff()
    hidden = sd.layers.dense(sd.placeholder("x", ("batch", 32)), 64, activation="tanh")
    sd.layers.dense(hidden, 8).rename("logits")
    return sd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    seconds, small = parser.parse_args().seconds, jax.default_backend() != "gpu"
    models = {
        "two layers": (small_model(), normal(1, 32), "float32"),
        "ResNet": (
            resnet.graph(small),
            resnet.make_images(small, 1),
            "float32" if small else "float16",
        ),
    }
    print(f"{jax.local_devices()[0].device_kind}\n")
    print(
        "| Model | Merged | Requests/s, 1 thread | 4 threads | 8 threads |\n|---|---|---|---|---|"
    )
    for name, (sd, x, precision) in models.items():
        profile = {"x": (x.shape, x.shape, (max(THREADS), *x.shape[1:]))}
        for merges in (False, True):
            options = {"padded_dims": sd["x"].shape[:1], "merge_requests": True} if merges else {}
            engine = sd.build_engine("logits", [profile], precision, **options)
            contexts = [engine.create_execution_context(strict=True) for _ in range(max(THREADS))]
            turns = [
                [under_load(contexts[:n], {"x": x}, seconds)[1] for n in THREADS]
                for _ in range(TURNS)
            ]
            one, *more = map(statistics.median, zip(*turns, strict=True))
            ratios = " | ".join(f"{rate / one:.2f}×" for rate in more)
            print(f"| {name} | {'yes' if merges else 'no'} | {one:,.0f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
