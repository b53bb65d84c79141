from pathlib import Path

import numpy as np
import optax
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from samediff import DynamicCustomOp, Engine, SameDiff, SameDiffError, TrainingConfig, VariableType
from samediff.graph import registry
from samediff.graph.types import DTYPES
from samediff.storage.container import FORMAT_VERSION, read_file
from tests.storage.graphs import AVERAGING, CONFIG, X, sample, serving_with_state, with_state


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.samediff"


def reloaded(sd, path):
    sd.save(path)
    return SameDiff.load(path)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_file_of_each_version_still_loads_and_trains(version):
    sd = SameDiff.load(Path(__file__).parent / f"files/version-{version}.samediff")
    w = 1 + 0.5 + 0.75
    assert (sd["w"].value, sd.step_count, sd.epoch_count, sd.seed) == (w, 2, 2, 7)
    found = sd.output({"x": X}, "total", "slope", "controlled")
    assert found == {"total": 3 * w**2, "slope": 6 * w, "controlled": 5 * w}
    np.testing.assert_allclose(sd["norm/mean"].value, 0.19 * X.mean(0), rtol=1e-6)
    assert [v.name for v in sd.variables() if v.trainable] == ["w"]
    sd.set_training_config(CONFIG)
    sd.train_step({"x": X})
    assert sd["w"].value == w + 0.875


@pytest.mark.parametrize("version", [None, *range(2, FORMAT_VERSION + 1)])
def test_rules_given_gradients_and_averages_go_on_from_a_file(version, path):
    file = Path(__file__).parent / f"files/version-{version}-state.samediff"
    sd = SameDiff.load(file) if version else reloaded(with_state(), path)
    sd.set_training_config(AVERAGING)
    sd.train_step({"x": X})
    assert (sd["w"].value, sd["total"].value) == (3, 5 * (1 + 2 + 3))
    with sd.averaged_weights():
        assert sd["w"].value == 1 / 8 + 2 / 4 + 3 / 2


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_an_engine_of_each_version_still_loads_and_serves(version):
    engine = Engine.load(Path(__file__).parent / f"files/version-{version}.engine")
    assert (engine.precision, engine.profiles) == ("float16", [{"x": ((1, 2), (2, 2), (4, 2))}])
    context, x = engine.create_execution_context(strict=True), np.arange(6.0).reshape(3, 2)
    assert context.execute({"x": x})["y"].tolist() == np.maximum(x @ [[1], [-2]] + 4, 0).tolist()
    engine.refit({"head/bias": [9.0]})
    assert context.execute({"x": x})["y"].tolist() == (x @ [[1], [-2]] + 9).tolist()


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_an_engine_with_state_and_padded_dims_still_serves(version):
    loaded = Engine.load(Path(__file__).parent / f"files/version-{version}-state.engine")
    for engine in (loaded, serving_with_state()):
        context = engine.create_execution_context(strict=True)
        assert [context.execute({"x": x})["y"] for x in ([1, -2, 3], [4])] == [4, 8]
        assert (context.get_state("kept").tolist(), context.get_state("runs")) == ([1, 3, 4], 7)


def test_a_loaded_graph_is_the_same_and_saves_the_same(path):
    def listing(sd):
        return [(v.name, v.kind, v.dtype, v.shape, v.location.line) for v in sd.variables()]

    sd, feeds = sample(), {"x": np.tile(X, (20, 1))}
    sd["noisy"].eval(feeds, training=True)
    loaded = reloaded(sd, path)
    first = read_file(path, "graph")
    assert listing(loaded) == listing(sd)
    assert loaded["w"].location.file == "graphs.py"
    loaded.save(path)
    assert read_file(path, "graph").checksum == first.checksum

    results = []
    for each in (sd, loaded):  # names, draws and loops go on from where they were
        more = each.nn.dropout(each["noisy"]) + each.scan(lambda c, r: (c * r, c), X[0], X)[0]
        curvature = each.grad("slope", "w")
        results.append(each.output(feeds, more, curvature, training=True))
    np.testing.assert_equal(*results)


def test_an_unknown_dim_stays_unknown(sd, path):
    (2 * sd.placeholder("x", (2, None, 3))).rename("y").eval({"x": np.ones((2, 1, 3))})
    loaded = reloaded(sd, path)
    assert loaded["y"].shape == (2, None, 3)
    np.testing.assert_array_equal(
        loaded["y"].eval({"x": np.ones((2, 2, 3))}), np.full((2, 2, 3), 2)
    )


def test_every_dtype_and_awkward_name_and_shape(path):
    sd = SameDiff(dtype="float64")
    for dtype in DTYPES:
        sd.var(dtype.name, np.arange(6).reshape(2, 3).T % 2, dtype=dtype)
    for name in ("__metadata__", "#0", "#15", "#entropy", 'ü/"[\n'):
        sd.var(name, len(name) / 7) + 1
    sd.var("empty", np.zeros((0, 3)))
    sd.constant([np.nan, -np.inf, -0.0], "odd")
    loaded = reloaded(sd, path)
    assert loaded.dtype == "float64"
    for v in sd.variables(VariableType.VARIABLE) + sd.variables(VariableType.CONSTANT):
        a, b = v.value, loaded[v.name].value
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def test_an_empty_graph_and_a_very_deep_one(sd, path):
    assert reloaded(sd, path).variables() == []
    x = sd.placeholder("x", ())
    for _ in range(3000):
        x = -x
    assert len(reloaded(sd, path).variables()) == 3001


def test_while_loops_and_wired_loops(sd, path):
    x = sd.placeholder("x", ())
    sd.grad(sd.while_loop(lambda v: v < 10, lambda v: v * x, 1.0, 8), x).rename("slope")
    sd.while_loop(lambda v: v < 100, lambda v: v * x, 1.0).rename("unbounded")
    loop = sd.add_loop()
    loop.add_trip_limit(3, "count")
    r = loop.add_recurrence(x)
    r.set_next(r.output + r.output)
    loop.add_loop_output(r.output, "concatenate").rename("stack")
    found = reloaded(sd, path).output({"x": 2}, "slope", "unbounded", "stack")
    np.testing.assert_equal(found, {"slope": 32, "unbounded": 128, "stack": [2, 4, 8]})


def test_a_users_op_is_found_by_its_registered_name(sd, path, monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry.registered_ops()))

    class Scaled(DynamicCustomOp):
        op_name = "stored_scaled"
        factors: np.ndarray
        extras: tuple

        def lower(self, x):
            return x**2 * self.factors

    extras = (1, 1.0, True, None, "a", (float("inf"), -0.0), np.dtype("int8"), 2**70)
    x = sd.var("x", [1.0, 2.0])
    y = Scaled(sd, x, factors=np.array([3, 4], "float32"), extras=extras, name="y").outputs[0]
    sd.grad(y, x).rename("slope")
    loaded = reloaded(sd, path)
    assert loaded["slope"].eval().tolist() == [6, 16]
    assert repr(loaded["y"].op.extras) == repr(extras)

    class Changed(Scaled):
        op_name = "stored_scaled"

        def lower(self, x):
            return x.sum()

    with pytest.raises(SameDiffError, match=r"gave float32\[2\] when it was saved"):
        SameDiff.load(path)
    del registry._OPS["stored_scaled"]
    with pytest.raises(SameDiffError, match=r"No op is registered as 'stored_scaled'.*import"):
        SameDiff.load(path)

    Scaled(sd, x, factors=np.ones(2, "float32"), extras=(np.array(["text"]),), name="z")
    with pytest.raises(SameDiffError, match="Cannot save the stored_scaled node 'z'"):
        sd.save(path)


@pytest.mark.slow
def test_a_variable_of_more_than_two_gigabytes(sd, path):
    value = np.ones(540_000_000, "float32")
    value[-1] = 7
    sd.var("w", value)
    del value
    found = reloaded(sd, path)["w"].value
    path.unlink()
    assert (found.shape, found[-1], found[:-1].all()) == ((540_000_000,), 7, True)


def test_weights_go_to_and_from_plain_safetensors(sd, path):
    a, b = sd.var("layer/a", [1.0, 2.0]), sd.var("b", [[3.0]], dtype="bfloat16")
    sd.save_weights(path)
    found = safetensors.torch.load_file(path)
    assert {name: (x.dtype, x.tolist()) for name, x in found.items()} == {
        "layer/a": (torch.float32, [1, 2]),
        "b": (torch.bfloat16, [[3]]),
    }
    safetensors.torch.save_file({name: (2 * x).bfloat16() for name, x in found.items()}, path)
    assert sd.load_weights(path) == ["layer/a", "b"]
    assert (a.value.dtype, a.value.tolist(), b.value) == ("float32", [2, 4], 6)

    sd.save(path)
    a.value = [0, 0]
    sd.load_weights(path)
    assert a.value.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"a": 1}, "Only in the graph: 'b'. Only in the file: none"),
        ({"a": 1, "b": 1, "c": 1}, "Only in the file: 'c'.*strict=False"),
        ({"a": 1, "b": 2}, r"'b' .* has shape \(2,\)"),
        ({"model.a": 1}, "No tensor .* has the name of a variable"),
    ],
)
def test_weights_that_do_not_match_change_nothing(sd, path, shapes, message):
    a, _ = sd.var("a", [0.0]), sd.var("b", [0.0])
    safetensors.numpy.save_file({name: np.ones(size) for name, size in shapes.items()}, path)
    with pytest.raises(SameDiffError, match=message):
        sd.load_weights(path)
    assert a.value == 0
    if "Only" in message:
        assert "a" in sd.load_weights(path, strict=False)
        assert a.value == 1


def test_version_1_goes_on_accumulating():
    sd = SameDiff.load(Path(__file__).parent / "files/version-1-accumulating.samediff")
    sd.set_training_config(TrainingConfig(optax.sgd(1.0), accumulate_steps=2))
    sd.train_step({"x": [4.0, 4.0, 4.0]})  # after a step on [8]
    assert (sd["a"].value, sd["b"].value) == (-5, -10)


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_narrow_dtypes_of_each_version_still_load(version):
    sd = SameDiff.load(Path(__file__).parent / f"files/version-{version}-narrow.samediff")
    assert sd["y"].eval().tolist() == [-4 + 448, 0.5 + 0.0625, 3.5 - 2]
