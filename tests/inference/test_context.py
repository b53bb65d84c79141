"""Each method of an execution context."""

import gc
import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from samediff import SameDiff, SameDiffError
from samediff.inference import ErrorCode, ErrorRecorder
from tests.inference.support import batches, doubling, normal, refused

ARGUMENT, STATE = ErrorCode.INVALID_ARGUMENT, ErrorCode.INVALID_STATE


@pytest.fixture(scope="module")
def engine():
    """Profile 0 takes the lengths 2 to 4, and profile 1 takes 1 to 8."""
    return doubling((2, 2, 4), (1, 3, 8))


@pytest.fixture
def context(engine):
    return engine.create_execution_context()


@pytest.fixture(scope="module")
def reshaping():
    """Has a dynamic input, a fixed one, a shape input, and an output that is a shape."""
    sd = SameDiff()
    x, bias = sd.placeholder("x", ("batch", 3, 4)), sd.placeholder("bias", (4,))
    y = sd.array.reshape(x + bias, sd.placeholder("dims", (2,), "int32")).rename("y")
    profile = {x: batches(1, 2, 4, 3, 4), "dims": ((1, 1), (6, 4), (48, 48))}
    return sd.build_engine([y, sd.array.shape(y).rename("size")], [profile])


@pytest.fixture(scope="module")
def lookup():
    sd = SameDiff()
    ids = sd.placeholder("ids", (2,), "int32")
    return sd.build_engine(sd.array.take(sd.var("table", [1.0, 2, 3]), ids).rename("found"))


def test_contexts_keep_their_own_profiles_and_results():
    engine = doubling((1, 1, 1), (1, 3, 3))
    a, b = engine.create_execution_context(), engine.create_execution_context()
    b.set_optimization_profile(1)
    results = [a.execute({"x": [1]}), b.execute({"x": [1, 2, 3]}), a.execute({"x": [5]})]
    assert [each["y"].tolist() for each in results] == [[2], [2, 4, 6], [10]]
    assert (a.get_binding_dimensions("y"), b.get_binding_dimensions("y")) == ((1,), (3,))


def test_a_size_outside_the_profile_is_refused_with_its_range(context):
    assert context.execute({"x": [1, 2]})["y"].tolist() == [2, 4]
    for call in (context.execute, context.enqueue):
        with refused(ARGUMENT, r"Axis 0 of the input 'x' is 5, outside the range 2\.\.4"):
            call({"x": np.ones(5)})
    assert context.get_binding_dimensions("x") == (2,)


def test_a_mean_is_not_padded(sd):
    mean = sd.placeholder("x", ("n",)).mean().rename("mean")
    engine = sd.build_engine(mean, [{"x": batches(1, 4, 4)}])
    assert engine.create_execution_context().execute({"x": [2, 4]})["mean"] == 3


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        (None, r"needs a feed for \['x'\]"),
        ({"xx": [1, 2]}, "Did you mean 'x'"),
        ([[1, 2]], "use execute_v2"),
        ({"x": [[1, 2]]}, r"has shape \(1, 2\)"),
        ({"x": ["a", "b"]}, "real numbers"),
    ],
)
def test_bad_feeds(context, feeds, message):
    with refused(ARGUMENT, message):
        context.execute(feeds)


def test_execute_v2_needs_the_dims(context):
    with refused(STATE, "the input 'x' are not set. Call set_binding_dimensions"):
        context.execute_v2([np.ones(2), np.empty(2, "float32")])


def test_execute_v2_fills_the_outputs(context):
    context.set_binding_dimensions(0, (3,))
    y = np.full(4, -1, "float32")
    assert context.execute_v2([[1, 2, 3], y[:3]]) is True
    assert y.tolist() == [2, 4, 6, -1]
    context.execute_v2([np.arange(9), y])  # flat arrays may be larger
    assert y.tolist() == [0, 2, 4, -1]


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ([np.ones(3)], r"one array for each of \['x', 'y'\]"),
        ([np.ones(2), np.ones(3, "float32")], r"'x' has shape \(3,\) in this context"),
        ([np.ones(3), np.ones(2, "float32")], r"'y' has shape \(3,\) in this context"),
        ([np.ones(3), np.ones(3)], "'y' needs a writable .* float32"),
        ([np.ones(3), np.broadcast_to(np.float32(0), 3)], "'y' needs a writable"),
        ([np.ones(3), [0, 0, 0]], "'y' needs a writable"),
    ],
)
def test_bad_bindings(context, bindings, message):
    context.set_binding_dimensions("x", [3])
    with refused(ARGUMENT, message):
        context.execute_v2(bindings)


def test_enqueue_v2_fills_the_outputs_at_result(context):
    context.set_binding_dimensions("x", (2,))
    x, y = np.ones(2, "float32"), np.zeros(2, "float32")
    request = context.enqueue_v2([x, y])
    x[:] = 7
    assert request.result()["y"].tolist() == y.tolist() == [2, 2]


def test_inputs_may_be_reused_once_they_are_enqueued(sd):
    x = sd.placeholder("x", (256, 256))
    context = sd.build_engine((x @ x @ x).max().rename("y")).create_execution_context()
    # JAX reads an aligned array in place.
    raw = np.empty(256 * 256 + 16, "float32")
    buffer = raw[-raw.ctypes.data % 64 // 4 :][: 256 * 256].reshape(256, 256)
    requests = []
    for value in range(12):
        buffer[...] = value
        requests.append(context.enqueue({"x": buffer}))
    assert [each.result()["y"] for each in requests] == [256**2 * v**3 for v in range(12)]
    assert all(each.done() for each in requests)


def test_late_errors_surface_at_result(lookup):
    context = lookup.create_execution_context()
    request = context.enqueue({"ids": [0, 5]})
    with refused(ErrorCode.FAILED_EXECUTION, "'found'.*5"):
        request.result()
    assert context.execute({"ids": [0, 2]})["found"].tolist() == [1, 3]


def test_dimensions_and_strides_follow_without_a_run(reshaping):
    context = reshaping.create_execution_context()
    assert context.get_binding_dimensions("x") == (-1, 3, 4)
    assert context.get_binding_dimensions("y") == (-1, -1)
    assert context.get_strides("y") == (-1, 1)
    assert not context.all_input_dimensions_specified
    assert context.set_binding_dimensions("x", (2, 3, 4))
    assert context.all_input_dimensions_specified and not context.all_input_shapes_specified
    assert context.get_strides("x") == (12, 4, 1)
    with refused(STATE, "'dims' are not set. Call set_input_shape_binding"):
        context.get_shape_binding("size")
    assert context.set_input_shape_binding("dims", [8, 3])
    assert context.all_input_shapes_specified
    assert context.get_binding_dimensions("dims") == (2,)
    assert context.get_binding_dimensions(3) == context.get_shape_binding("size") == (8, 3)
    assert context.get_shape_binding("dims") == (8, 3)
    assert context.get_strides("y") == (3, 1)
    assert context.compile_count == 0


def test_shape_inputs_run(reshaping):
    context, x, bias = reshaping.create_execution_context(), normal(2, 3, 4), normal(4)
    outputs = context.execute({"x": x, "bias": bias, "dims": [2, 12]})
    assert_array_equal(outputs["y"], (x + bias).reshape(2, 12))
    assert context.get_shape_binding("dims") == (2, 12)
    context.set_input_shape_binding("dims", [6, 4])
    y, size = np.empty((6, 4), "float32"), np.empty(2, reshaping.binding("size").dtype)
    context.execute_v2([x, bias, None, y, size])
    assert_array_equal(y, (x + bias).reshape(6, 4))
    assert size.tolist() == [6, 4]
    with refused(ARGUMENT, r"Entry 1 of the input 'dims' is 49, outside the range 1\.\.48"):
        context.execute({"x": x, "bias": bias, "dims": [1, 49]})


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_shape_input_of_any_rank(sd, shape):
    y = sd.array.arange(sd.placeholder("n", shape, "int64").reshape(())).rename("y")
    context = sd.build_engine(y, [{"n": (1, 2, 5)}]).create_execution_context()
    assert context.execute({"n": np.full(shape, 3)})["y"].tolist() == [0, 1, 2]
    assert context.get_binding_dimensions("n") == shape


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("set_binding_dimensions", ("y", (6, 4)), "'y' is an output"),
        ("set_binding_dimensions", ("x", (5, 3, 4)), r"outside the range 1\.\.4"),
        ("set_binding_dimensions", ("x", (2, 3)), r"has shape \('batch', 3, 4\)"),
        ("set_binding_dimensions", ("x", (-1, 3, 4)), "A dim of 'x'"),
        ("set_binding_dimensions", ("x", 2), "Expected a shape"),
        ("set_binding_dimensions", ("bias", (5,)), r"has shape \(4,\)"),
        ("set_binding_dimensions", ("dims", 6), "Use set_input_shape_binding"),
        ("set_binding_dimensions", (9, (1,)), "no binding 9"),
        ("set_input_shape_binding", ("x", (2, 3, 4)), "Use set_binding_dimensions"),
        ("set_input_shape_binding", ("dims", (0, 4)), r"outside the range 1\.\.48"),
        ("set_input_shape_binding", ("dims", (2, 3, 4)), "cannot take the values"),
        ("get_shape_binding", ("bias",), "no shape input"),
        ("get_binding_dimensions", ("sise",), "Did you mean 'size'"),
        ("set_optimization_profile", (1,), "no profile 1"),
        ("set_optimization_profile", (-1,), "no profile -1"),
        ("set_device_memory", (-1,), "number of bytes"),
    ],
)
def test_bad_arguments(reshaping, method, arguments, message):
    context = reshaping.create_execution_context()
    with refused(ARGUMENT, message):
        getattr(context, method)(*arguments)
    assert context.get_binding_dimensions("x") == (-1, 3, 4)


def test_nothing_to_specify_counts_as_specified(lookup):
    context = lookup.create_execution_context()
    assert context.all_input_dimensions_specified and context.all_input_shapes_specified
    assert context.get_binding_dimensions("found") == (2,)


@pytest.mark.parametrize("method", ["set_optimization_profile", "set_optimization_profile_async"])
def test_switching_profiles_forgets_the_shapes(context, method):
    assert context.optimization_profile == 0
    request = context.enqueue({"x": [1, 2]})
    assert getattr(context, method)(0) and context.get_binding_dimensions("x") == (2,)
    assert getattr(context, method)(1) and context.get_binding_dimensions("x") == (-1,)
    assert context.optimization_profile == 1
    assert request.result()["y"].tolist() == [2, 4]


def test_exclusive_profiles():
    engine = doubling((1, 1, 2), (1, 1, 2), exclusive_profiles=True)
    first, second = engine.create_execution_context(), engine.create_execution_context()
    assert (first.optimization_profile, second.optimization_profile) == (0, -1)
    with refused(STATE, "has no profile"):
        second.execute({"x": [1]})
    with refused(STATE, "Another context holds profile 0"):
        second.set_optimization_profile(0)
    second.set_optimization_profile(1)
    first.close()
    assert second.set_optimization_profile(0)
    assert engine.compare({"x": [1]})["y"].max_abs == 0  # which needs no free profile
    del second
    gc.collect()
    assert engine.create_execution_context().optimization_profile == 0


def test_errors_go_to_a_recorder(lookup):
    context = lookup.create_execution_context()
    context.error_recorder = recorder = ErrorRecorder(capacity=3)
    assert context.set_binding_dimensions("found", (2,)) is False
    assert context.enqueue({"ids": [0, 5]}).result() is None
    context.close()
    assert context.execute({"ids": [0, 1]}) is None
    assert [recorder.get_error_code(i) for i in range(recorder.num_errors)] == [3, 7, 9]
    assert "is closed" in recorder.get_error_desc(2) and not recorder.has_overflowed()
    assert context.execute_v2([]) is False
    assert recorder.has_overflowed() and len(recorder.errors) == 3
    recorder.clear()
    assert recorder.num_errors == 0 and not recorder.has_overflowed()
    with pytest.raises(SameDiffError, match="no error 0"):
        recorder.get_error_desc(0)


def test_contexts_inherit_the_engines_recorder():
    engine = doubling()
    engine.error_recorder = recorder = ErrorRecorder()
    assert engine.create_execution_context(strict=True).execute({"x": [1]}) is None
    assert engine.refit({}) is False
    assert [error.code for error in recorder.errors] == [4, 4]


def test_debug_sync_logs_each_node(sd, caplog):
    h = sd.math.tanh(sd.placeholder("x", (2,))).rename("hidden")
    total, _ = sd.scan(lambda c, x: (c + x, None), 0.0, h * sd.var("w", [2.0, 3]))
    context = sd.build_engine(total.rename("total")).create_execution_context()
    context.debug_sync = True
    with caplog.at_level(logging.INFO, "samediff"):
        result = context.execute({"x": [1, 2]})["total"]
    assert_allclose(result, np.tanh([1, 2]) @ [2, 3], 1e-6)
    assert caplog.messages[0] == "ran hidden (tanh): float32[2]" and len(caplog.messages) > 2


def test_debug_sync_checks_indices(lookup):
    context = lookup.create_execution_context()
    context.debug_sync = True
    with refused(ErrorCode.FAILED_EXECUTION, "'found'"):
        context.execute({"ids": [0, 5]})


def test_device_memory_is_a_budget(sd):
    x = sd.placeholder("x", ("batch", 64))
    y = sd.layers.dense(sd.layers.dense(x, 256, activation="tanh"), 2).rename("y")
    engine = sd.build_engine(y, [{x: batches(1, 2, 512, 64)}])
    context, feeds = engine.create_execution_context(), {"x": normal(512, 64)}
    assert engine.device_memory_size >= 512 * 256 * 4
    context.set_device_memory(1000)
    with refused(ErrorCode.FAILED_ALLOCATION, "over the budget of 1,000"):
        context.execute(feeds)
    context.set_device_memory(engine.device_memory_size)
    assert context.execute(feeds)["y"].shape == (512, 2)


def test_name_engine_and_closing(engine):
    with engine.create_execution_context() as context:
        context.name = "worker"
        assert context.engine is engine
        assert repr(context) == "<ExecutionContext 'worker', profile 0>"
        request = context.enqueue({"x": [1, 2]})
    context.close()
    assert request.result()["y"].tolist() == [2, 4]
    for method, *arguments in (
        ("execute", {"x": [1, 2]}),
        ("enqueue_v2", []),
        ("get_strides", 0),
        ("set_binding_dimensions", 0, (2,)),
        ("set_optimization_profile", 0),
        ("set_device_memory", 0),
        ("report_to_profiler",),
    ):
        with refused(STATE, "is closed"):
            getattr(context, method)(*arguments)
