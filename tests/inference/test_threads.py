"""Contexts in several threads."""

import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from samediff.inference import EngineError, ErrorCode, ErrorRecorder
from tests.inference.support import doubling, refused, xla_compiles


@pytest.fixture(scope="module")
def engine():
    return doubling((1, 4, 8), batch_dim="n")


def in_threads(count, work):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(work, range(count)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("shared", [False, True])
def test_eight_threads_with_mixed_sizes(engine, shared):
    common = engine.create_execution_context(strict=True)

    def work(thread):
        context = common if shared else engine.create_execution_context(strict=True)
        for i in range(1000):
            x = np.arange(1 + (i + thread) % 8, dtype="float32") + 1000 * thread + i
            result = context.execute({"x": x}) if i % 2 else context.enqueue({"x": x}).result()
            assert result["y"].tolist() == (2 * x).tolist()

    in_threads(8, work)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_100_000_requests(engine):
    def resident_after(requests):
        context = engine.create_execution_context(strict=True)
        for i in range(requests):
            context.enqueue({"x": np.ones(1 + i % 8, "float32")}).result()
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before = resident_after(10_000)
    growth = resident_after(100_000) - before
    assert growth < 1 << 20


def test_buffers_on_one_context_are_right_or_refused(engine):
    context = engine.create_execution_context()

    def work(thread):
        served, x = 0, np.full(thread + 1, thread + 1, "float32")
        for _ in range(300):
            y = np.zeros_like(x)
            context.set_binding_dimensions("x", x.shape)
            try:
                served += context.execute_v2([x, y])
            except EngineError as error:
                assert error.code == ErrorCode.INVALID_STATE and not y.any()
            else:
                assert_array_equal(y, 2 * x)
        return served

    assert sum(in_threads(4, work)) > 0


def test_shapes_that_another_thread_changed_are_refused(engine):
    context, y = engine.create_execution_context(), np.zeros(3, "float32")
    context.set_binding_dimensions("x", (3,))
    in_threads(1, lambda _: context.set_binding_dimensions("x", (2,)))
    with refused(ErrorCode.INVALID_STATE, "Another thread has changed the shapes"):
        context.execute_v2([np.ones(3), y])
    context.set_binding_dimensions("x", (3,))
    in_threads(1, lambda _: context.execute_v2([np.ones(3), y]))  # handing over is fine
    assert y.tolist() == [2, 2, 2]


def test_a_new_shape_is_compiled_once():
    engine = doubling()
    with xla_compiles() as compiles:
        results = in_threads(4, lambda i: engine.create_execution_context().execute({"x": [i]}))
    assert [each["y"][0] for each in results] == [0, 2, 4, 6]
    assert sum("engine" in facts["fun_name"] for facts in compiles) == 1


def test_a_request_never_sees_half_a_refit(sd):
    x = sd.placeholder("x", (), "float64")
    y = (x * sd.var("a", 1.0, dtype="float64") - sd.var("b", 1.0, dtype="float64")).rename("y")
    engine = sd.build_engine(y, refittable=True)

    def work(thread):
        context = engine.create_execution_context()
        for i in range(200):
            assert context.execute({"x": 1})["y"] == 0 if thread else engine.refit({"a": i, "b": i})

    in_threads(4, work)


def test_threads_share_a_recorder(engine):
    recorder = ErrorRecorder(capacity=150)

    def work(_):
        context = engine.create_execution_context()
        context.error_recorder = recorder
        assert not any(context.set_optimization_profile(7) for _ in range(50))

    in_threads(4, work)
    assert recorder.num_errors == 150 and recorder.has_overflowed()
