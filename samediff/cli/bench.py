"""`samediff bench`: throughput and latency."""

import argparse
import json
import math
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from samediff.cli.models import add_input_arguments, add_model_arguments, make_feeds, open_engine
from samediff.errors import SameDiffError
from samediff.graph.data import to_device
from samediff.graph.types import HostArray
from samediff.inference import ExecutionContext, Profiler

_WARM_UP_RUNS, _FEWEST_RUNS, _PROFILED_RUNS = 3, 10, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_input_arguments(parser)
    parser.add_argument(
        "--duration", type=float, default=3.0, metavar="SECONDS", help="how long to measure"
    )
    parser.add_argument(
        "--on-device", action="store_true", help="leave out the copies to and from the device"
    )
    parser.add_argument(
        "--layers", action="store_true", help="add each layer's time, from separate runs"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead")


def latencies(
    context: ExecutionContext, feeds: Mapping[str, Any], seconds: float, on_device: bool = False
) -> HostArray:
    """The milliseconds of each of many requests, sent one after another."""
    for _ in range(_WARM_UP_RUNS):
        context.execute(feeds, on_device=on_device)
    stamps = [time.perf_counter()]
    while len(stamps) <= _FEWEST_RUNS or stamps[-1] - stamps[0] < seconds:
        context.execute(feeds, on_device=on_device)
        stamps.append(time.perf_counter())
    return np.diff(stamps) * 1e3


def bench(options: argparse.Namespace) -> None:
    """Measure a model's throughput and latency."""
    if not 0 <= options.duration < math.inf:
        raise SameDiffError(f"--duration is a number of seconds, not {options.duration}.")
    start = time.perf_counter()
    engine = open_engine(options)
    feeds: dict[str, Any] = make_feeds(engine, options)
    context = engine.create_execution_context()
    context.set_optimization_profile(options.profile)
    context.execute(feeds)
    compile_seconds = time.perf_counter() - start
    data = {name: array for name, array in feeds.items() if not engine.binding(name).is_shape_input}
    batch = next((len(array) for array in data.values() if array.ndim), 1)
    if options.on_device:
        feeds |= {name: to_device(array) for name, array in data.items()}
    times = latencies(context, feeds, options.duration, options.on_device)
    percentiles = {"min": 0, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
    latency = {
        "mean": times.mean(),
        **{name: np.percentile(times, q) for name, q in percentiles.items()},
    }
    rate = 1e3 / times.mean()
    report = {
        "device": jax.local_devices()[0].device_kind,
        "precision": engine.precision,
        "shapes": {name: list(array.shape) for name, array in feeds.items()},
        "compile_seconds": compile_seconds,
        "queries": len(times),
        "queries_per_second": rate,
        "samples_per_second": batch * rate,
        "latency_ms": latency,
    }
    profiler = Profiler()
    if options.layers:
        context.profiler = profiler
        for _ in range(_PROFILED_RUNS):
            context.execute(feeds)
        report["layers_ms"] = profiler.times = {
            name: ms / _PROFILED_RUNS for name, ms in profiler.times.items()
        }
    if options.json:
        print(json.dumps(report, indent=2))
        return
    print(f"Device: {report['device']}, {engine.precision}, {report['shapes']}")
    print(f"Load, compile and first run: {compile_seconds:.2f} s")
    print(f"Throughput: {rate:,.1f} queries/s, {batch * rate:,.1f} samples/s")
    print("Latency: " + ", ".join(f"{name} {ms:.3f}" for name, ms in latency.items()) + " ms")
    if options.layers:
        print(f"\n{profiler}")
