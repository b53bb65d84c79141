"""Serving under load: threads with mixed sizes, memory over many requests, and loading an engine.

python -m benchmarks.serving [--requests 100000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from benchmarks.workloads import normal, resnet
from samediff import Engine, SameDiff
from samediff.inference import Profiler
from samediff.inference.profiler import traced

THREADS, REQUESTS_PER_THREAD, LARGEST = 8, 1000, 64
ROWS, KERNEL = normal(4096, 32), normal(32, 8, scale=0.2)

LOAD = """
import sys, time, jax, numpy as np
from samediff import Engine
jax.local_devices()
start = time.perf_counter()
engine = Engine.load(sys.argv[1])
engine.create_execution_context().execute({"x": np.ones(engine.profiles[0]["x"].opt, "float32")})
print(time.perf_counter() - start)
"""


def small_engine() -> Engine:
    sd = SameDiff()
    y = sd.math.tanh(sd.placeholder("x", ("batch", 32)) @ sd.var("w", KERNEL)).rename("y")
    profile = {"x": ((1, 32), (8, 32), (LARGEST, 32))}
    return sd.build_engine([y], [profile], batch_dim="batch", tf32=False)


def serve(engine: Engine, seed: int, requests: int) -> int:
    """How many answers were wrong. The context is strict, so a compile would be an error."""
    context = engine.create_execution_context(strict=True)
    rng = np.random.default_rng(seed)
    wrong = 0
    for _ in range(requests):
        start = rng.integers(len(ROWS) - LARGEST)
        x = ROWS[start : start + rng.integers(1, LARGEST + 1)]
        wrong += not np.allclose(context.execute({"x": x})["y"], np.tanh(x @ KERNEL), atol=1e-5)
    return wrong


def memory_in_use() -> str:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    on_device = sum(array.nbytes for array in jax.live_arrays())
    resident = pages * os.sysconf("SC_PAGE_SIZE") / 2**20
    return f"{resident:.1f} MB resident, {on_device:,} B of arrays"


def build_and_load() -> None:
    small = jax.default_backend() != "gpu"
    sd, x = resnet.graph(small), resnet.make_images(small, 1)
    start = time.perf_counter()
    engine = sd.build_engine(["logits"], [{"x": (x.shape,) * 3}], "float32" if small else "float16")
    context = engine.create_execution_context()
    context.execute({"x": x})
    built = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SAMEDIFF_CACHE_DIR"] = folder
        engine.save(path := Path(folder) / "resnet.engine")
        loaded = float(subprocess.check_output([sys.executable, "-c", LOAD, path]))
    print(
        f"ResNet to its first answer: {built:.1f} s built, "
        f"{loaded:.1f} s loaded in a second process ({loaded / built:.2f})"
    )
    if not small:
        feeds = {"x": jax.device_put(x).block_until_ready()}
        kernels = sum(ms for *_, ms in traced(lambda: context.execute(feeds, on_device=True))[1])
        context.profiler = Profiler()
        context.execute(feeds)
        print(
            f"Its layers add up to {sum(context.profiler.times.values()):.3f} ms; "
            f"a plain run's kernels, to {kernels:.3f} ms"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    requests = parser.parse_args().requests
    print(jax.local_devices()[0].device_kind)
    build_and_load()
    engine = small_engine()
    with ThreadPoolExecutor(THREADS) as pool:
        wrong = sum(pool.map(lambda seed: serve(engine, seed, REQUESTS_PER_THREAD), range(THREADS)))
    print(
        f"{THREADS} threads with {REQUESTS_PER_THREAD:,} requests each, "
        f"of 1 to {LARGEST} rows: {wrong} wrong"
    )
    for part in range(1, 5):
        wrong += serve(engine, part, requests // 4)
        print(f"After {part * (requests // 4):,} more requests: {memory_in_use()}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
