"""Times each layer from a real trace of the device."""

import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax

from samediff.errors import first_line
from samediff.inference.errors import EngineError, ErrorCode
from samediff.inference.inspector import Layer, instruction_of
from samediff.runtime.device import on_gpu
from samediff.tables import Table

T = TypeVar("T")

PROGRAM_NAME = "engine"
_tracing = threading.Lock()  # a process can take one trace at a time


class Profiler:
    """Adds up the times that a context reports. Any object with `report_layer_time` will do too.

    Attributes:
        times: Milliseconds by layer, over all runs so far.
    """

    def __init__(self) -> None:
        self.times: dict[str, float] = {}

    def report_layer_time(self, name: str, ms: float) -> None:
        """Takes one layer's time in one run."""
        self.times[name] = self.times.get(name, 0.0) + ms

    def _table(self) -> Table:
        total = sum(self.times.values())
        slowest_first = sorted(self.times.items(), key=lambda item: -item[1])
        rows = [(name, f"{ms:.4f}", f"{ms / (total or 1):.1%}") for name, ms in slowest_first]
        return Table(("Layer", "ms", "Share"), rows, f"{total:.4f} ms in all")

    def __repr__(self) -> str:
        return str(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


def traced(run: Callable[[], T]) -> tuple[T, list[tuple[dict[str, Any], str, float]]]:
    """The result of `run`, awaited, and each piece of device work: its facts, name and ms."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with _tracing, tempfile.TemporaryDirectory() as folder:
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError as error:
            message = f"Cannot profile while another trace is running: {first_line(error)}"
            raise EngineError(message, ErrorCode.INVALID_STATE) from None
        try:
            result = jax.block_until_ready(run())
        finally:
            jax.profiler.stop_trace()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        return result, list(_device_events(data))


def _device_events(data: Any) -> Iterator[tuple[dict[str, Any], str, float]]:
    for plane in data.planes:
        for line in plane.lines:
            if not on_gpu():
                works = (each for each in line.events if not each.name.startswith("end: "))
                yield from ((dict(each.stats), each.name, each.duration_ns / 1e6) for each in works)
            elif "GPU" in plane.name and "Stream" in line.name:
                yield from _in_turn(line.events)


def _in_turn(kernels: Iterable[Any]) -> Iterator[tuple[dict[str, Any], str, float]]:
    """Hopper starts a kernel while the one before it still runs. That wait is not its own time."""
    free_ns = 0.0
    for kernel in sorted(kernels, key=lambda each: each.start_ns):
        start_ns, free_ns = max(kernel.start_ns, free_ns), max(kernel.end_ns, free_ns)
        yield dict(kernel.stats), kernel.name, (free_ns - start_ns) / 1e6


def layer_times(run: Callable[[], T], layers: Sequence[Layer]) -> tuple[T, list[tuple[str, float]]]:
    """The result of `run`, and the milliseconds of each layer that ran, in order."""
    result, events = traced(run)
    spent: Counter[str] = Counter()
    for facts, _, ms in events:
        if facts.get("hlo_module") == f"jit_{PROGRAM_NAME}":
            spent[facts.get("hlo_op", "")] += ms  # type: ignore[assignment]
    return result, [
        (each.name, spent[key]) for each in layers if (key := instruction_of(each)) in spent
    ]
