"""`samediff bench`: throughput and latency."""

import argparse
import contextlib
import json
import math
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from samediff.cli.engines import add_serving_arguments, prepare
from samediff.cli.models import open_engine
from samediff.cli.outputs import print_outputs, save_outputs, target
from samediff.errors import SameDiffError
from samediff.graph.data import to_device
from samediff.graph.types import HostArray
from samediff.inference import Engine, ExecutionContext, Profiler

_WARM_UP_RUNS, _FEWEST_RUNS, _PROFILED_RUNS = 3, 10, 5
_MOST_THREADS = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_serving_arguments(parser)
    parser.add_argument(
        "--duration", type=float, default=3.0, metavar="SECONDS", help="how long to measure"
    )
    parser.add_argument(
        "--iterations",
        type=int,
        default=_FEWEST_RUNS,
        metavar="N",
        help="the fewest requests that a thread sends",
    )
    parser.add_argument(
        "--warm-up-ms",
        type=float,
        default=0.0,
        metavar="MS",
        help="how long to run before measuring",
    )
    parser.add_argument(
        "--save-outputs", metavar="FILE", help="a .npz, .npy or .json file to write"
    )
    parser.add_argument(
        "--on-device", action="store_true", help="leave out the copies to and from the device"
    )
    parser.add_argument(
        "--layers", action="store_true", help="add each layer's time, from separate runs"
    )
    parser.add_argument(
        "--threads", type=int, default=1, help="how many send requests, each with its own context"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead")


def under_load(
    contexts: Sequence[ExecutionContext],
    feeds: Mapping[str, Any],
    seconds: float,
    on_device: bool = False,
    fewest: int = _FEWEST_RUNS,
) -> tuple[HostArray, float]:
    """Each request's milliseconds, and the requests a second, with a thread for each context."""
    for context in list(contexts) * _WARM_UP_RUNS:
        context.execute(feeds, on_device=on_device)
    together, stopped = threading.Barrier(len(contexts)), threading.Event()

    def send(context: ExecutionContext) -> list[float]:
        together.wait()
        stamps = [time.perf_counter()]
        while len(stamps) <= fewest or stamps[-1] - stamps[0] < seconds:
            context.execute(feeds, on_device=on_device)
            stamps.append(time.perf_counter())
            if stopped.is_set():
                break
        return stamps

    with ThreadPoolExecutor(len(contexts)) as pool:
        try:
            series = list(pool.map(send, contexts))
        finally:
            stopped.set()
    times = np.concatenate(list(map(np.diff, series))) * 1e3
    return times, len(times) / (max(each[-1] for each in series) - min(each[0] for each in series))


def bench(options: argparse.Namespace) -> None:
    """Measure a model's throughput and latency."""
    if not 0 <= options.duration < math.inf:
        raise SameDiffError(f"--duration is a number of seconds, not {options.duration}.")
    if not 1 <= options.threads <= _MOST_THREADS:
        raise SameDiffError(f"--threads is from 1 to {_MOST_THREADS:,}, not {options.threads}.")
    if not 0 <= options.warm_up_ms < math.inf:
        raise SameDiffError(f"--warm-up-ms is a number of milliseconds, not {options.warm_up_ms}.")
    if options.iterations < 0:
        raise SameDiffError(f"--iterations is 0 or more, not {options.iterations}.")
    with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
        start = time.perf_counter()
        engine = open_engine(options)
        feed_sets = prepare(engine, options)
        contexts = [engine.create_execution_context() for _ in range(options.threads)]
        for context in contexts:
            context.set_optimization_profile(options.profile)
        results = [contexts[0].execute(feeds) for feeds in feed_sets]
        compile_seconds = time.perf_counter() - start
        for outputs in results if options.print_outputs else ():
            print_outputs(outputs, in_full=True)
    if options.save_outputs:
        save_outputs(target(options.save_outputs, options.model), results[-1])
    reports = [_measure(engine, contexts, feeds, options, compile_seconds) for feeds in feed_sets]
    if options.json:
        print(
            json.dumps(reports[-1] | ({"earlier": reports[:-1]} if reports[1:] else {}), indent=2)
        )


def _measure(
    engine: Engine,
    contexts: Sequence[ExecutionContext],
    feeds: dict[str, Any],
    options: argparse.Namespace,
    compile_seconds: float,
) -> dict[str, Any]:
    """The report for one set of shapes, which is also printed unless JSON is asked for."""
    data = {name: array for name, array in feeds.items() if not engine.binding(name).is_shape_input}
    batch = next((len(array) for array in data.values() if array.ndim), 1)
    if options.on_device:
        feeds |= {name: to_device(array) for name, array in data.items()}
    if options.warm_up_ms:
        under_load(contexts, feeds, options.warm_up_ms / 1e3, options.on_device, fewest=1)
    fewest = max(options.iterations, 1)
    times, rate = under_load(contexts, feeds, options.duration, options.on_device, fewest)
    percentiles = {"min": 0, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
    latency = {
        "mean": times.mean(),
        **{name: np.percentile(times, q) for name, q in percentiles.items()},
    }
    report = {
        "device": jax.local_devices()[0].device_kind,
        "precision": engine.precision,
        "shapes": {name: list(array.shape) for name, array in feeds.items()},
        "threads": len(contexts),
        "compile_seconds": compile_seconds,
        "queries": len(times),
        "queries_per_second": rate,
        "samples_per_second": batch * rate,
        "latency_ms": latency,
    }
    profiler, context = Profiler(), contexts[0]
    if options.layers:
        context.profiler = profiler
        for _ in range(_PROFILED_RUNS):
            context.execute(feeds)
        context.profiler = None
        report["layers_ms"] = profiler.times = {
            name: ms / _PROFILED_RUNS for name, ms in profiler.times.items()
        }
    if not options.json:
        print(f"Device: {report['device']}, {engine.precision}, {report['shapes']}")
        print(f"Load, compile and first run: {compile_seconds:.2f} s")
        threads = f", from {len(contexts)} threads" * (len(contexts) > 1)
        print(f"Throughput: {rate:,.1f} queries/s, {batch * rate:,.1f} samples/s{threads}")
        print("Latency: " + ", ".join(f"{name} {ms:.3f}" for name, ms in latency.items()) + " ms")
        if options.layers:
            print(f"\n{profiler}")
    return report
