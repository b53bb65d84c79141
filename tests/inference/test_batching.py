"""Serving any batch size without compiling."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from samediff import Engine, SameDiff, SameDiffError
from samediff.compiler.target import Target
from samediff.inference import ErrorCode
from tests.inference.row_graphs import ACROSS_ROWS, ROW_BY_ROW, Centre
from tests.inference.support import batches, doubling, normal, refused, xla_compiles
from tests.padding import poisoned
from tests.quick_compiles import compile_quickly_under
from tests.targets import T4


def test_all_64_sizes_run_with_no_compile(sd):
    x = sd.placeholder("x", ("batch", 5))
    y = sd.layers.dense(x, 3, activation="relu", name="dense").rename("y")
    with xla_compiles() as compiles:
        engine = sd.build_engine(y, [{x: batches(1, 8, 64, 5)}], batch_dim="batch")
    assert len(compiles) >= 7 and "executables: 7" in str(engine)
    context, kernel = engine.create_execution_context(strict=True), sd["dense/kernel"].value
    with xla_compiles() as compiles:
        for size in range(1, 65):
            rows = normal(size, 5)
            on_device = context.enqueue({"x": jax.device_put(rows)}).result(on_device=True)["y"]
            assert isinstance(on_device, jax.Array)
            for result in (context.execute({"x": rows})["y"], on_device):
                assert_allclose(result, np.maximum(rows @ kernel, 0), atol=1e-5, strict=True)
            assert context.get_binding_dimensions("y") == (size, 3)
    assert compiles == [] and context.compile_count == 0


def test_device_arrays_are_padded_and_cut_on_the_device(sd, monkeypatch):
    if Target.local().is_cpu:
        monkeypatch.setattr(Target, "local", lambda: T4)
    x, n = sd.placeholder("x", (2, "batch")), sd.placeholder("n", ("batch",), "int64")
    scale = sd.placeholder("scale", ())
    outputs = [(x * scale).rename("y"), (n + 2**40).rename("m"), (2 * scale).rename("twice")]
    profile = {x: ((2, 0), (2, 1), (2, 4)), n: batches(0, 1, 4)}
    context = sd.build_engine(outputs, [profile], batch_dim="batch").create_execution_context()
    for size in range(5):
        data = {"x": normal(2, size), "n": np.arange(size), "scale": np.float32(2)}
        with jax.enable_x64(True):
            feeds = jax.device_put(data)
        with xla_compiles() as compiles, jax.transfer_guard("disallow_explicit"):
            results = context.execute(feeds, on_device=True)
        assert compiles == []
        for each in (results, context.execute(feeds | {"n": data["n"]})):
            assert_array_equal(each["y"], 2 * data["x"], strict=True)
            assert_array_equal(each["m"], data["n"] + 2**40, strict=True)
            assert each["twice"] == 4


def test_listed_shapes_are_compiled_and_a_strict_context_refuses_others():
    engine = doubling((1, 2, 9), shapes=[{"x": (5,)}])
    strict, lenient = (engine.create_execution_context(strict=s) for s in (True, False))
    with xla_compiles() as compiles:
        assert [len(strict.execute({"x": np.ones(n)})["y"]) for n in (2, 5)] == [2, 5]
        with refused(ErrorCode.INVALID_CONFIG, r"\(3,\)} are not compiled"):
            strict.execute({"x": np.ones(3)})
    assert compiles == []
    for context in (lenient, lenient, strict):
        context.execute({"x": np.ones(3)})
    assert (lenient.compile_count, strict.compile_count) == (1, 0)


def test_other_dims_may_vary_too(sd):
    x = sd.placeholder("x", ("batch", "time"))
    profile = {x: ((1, 1), (4, 2), (4, 9))}
    engine = sd.build_engine(x.reshape(-1).rename("y"), [profile], batch_dim="batch")
    context = engine.create_execution_context()
    for shape in ((3, 2), (3, 5), (4, 5)):
        assert_array_equal(context.execute({"x": normal(*shape)})["y"], normal(*shape).ravel())
    assert context.compile_count == 1


def test_padding_keeps_indices_valid(sd):
    ids = sd.placeholder("ids", ("batch",), "int32")
    y = sd.array.take(sd.constant([1.0, 2]), ids - 7).rename("y")
    engine = sd.build_engine(y, [{ids: batches(3, 4, 4)}], batch_dim="batch")
    assert engine.create_execution_context().execute({ids: [7, 8, 7]})["y"].tolist() == [1, 2, 1]


UNTRIED = ["user's op", "a tangent through a user's op", "user's op, on some data"]
GRAPHS = ROW_BY_ROW | {
    f"across: {k}": v[0] for k, v in ACROSS_ROWS.items() if k not in (*UNTRIED, "fixed size")
}


def padded_engine(build):
    sd = SameDiff()
    y = build(sd, sd.placeholder("x", ("batch", 3, 4))).rename("y")
    return y, sd.build_engine(y, [{"x": batches(2, 8, 8, 3, 4)}], padded_dims={"batch": [8]})


@pytest.mark.parametrize("name", GRAPHS)
def test_padding_changes_nothing(name, monkeypatch):
    compile_quickly_under(monkeypatch)
    y, engine = padded_engine(GRAPHS[name])
    context = engine.create_execution_context(strict=True)
    for feeds in ({"x": normal(size, 3, 4)} for size in (3, 7)):
        with poisoned():
            assert_allclose(context.execute(feeds)["y"], y.eval(feeds), atol=1e-5, strict=True)


@pytest.mark.parametrize("name", UNTRIED)
def test_a_users_op_that_reads_the_padding_is_refused(name):
    with pytest.raises(SameDiffError, match=r"node .* cannot run on padding: on samples.*shapes="):
        padded_engine(ACROSS_ROWS[name][0])


def test_an_op_with_no_rule_for_the_axis_is_refused_by_name():
    with pytest.raises(SameDiffError, match=r"The sd_fourier node .* cannot run on padding"):
        padded_engine(lambda sd, x: sd.fft.rfft(x.transpose(1, 2, 0)))


@pytest.mark.parametrize("strict", [False, True])
def test_a_size_that_the_graph_cannot_take_names_the_node(strict):
    _, engine = padded_engine(lambda sd, x: x.reshape(8, 12))
    context = engine.create_execution_context(strict=strict)
    with pytest.raises(SameDiffError, match="reshape"):
        context.execute({"x": normal(5, 3, 4)})
    assert context.execute({"x": normal(8, 3, 4)})["y"].shape == (8, 12)


def test_ranges_in_which_nothing_can_run_are_left_out(sd):
    y = sd.layers.conv(sd.placeholder("x", (1, 1, "time")), 2, 5).rename("y")
    engine = sd.build_engine(y, [{"x": [(1, 1, n) for n in (1, 8, 8)]}], padded_dims=["time"])
    assert "executables: 1" in str(engine)
    feeds = {"x": normal(1, 1, 6)}
    assert_allclose(
        engine.create_execution_context(strict=True).execute(feeds)["y"], y.eval(feeds), atol=1e-6
    )


def test_a_file_that_cannot_be_padded_opens_and_is_not_padded(sd, tmp_path, monkeypatch):
    y = Centre.of(sd.placeholder("x", ("batch",)), axis=0).rename("y")
    with monkeypatch.context() as patch:
        patch.setattr(
            "samediff.compiler.padding.trial.tried_labels", lambda op, labels: [[(labels[0][0], 1)]]
        )
        sd.build_engine(y, [{"x": batches(1, 4, 4)}], batch_dim="batch").save(tmp_path / "engine")
    context = Engine.load(tmp_path / "engine").create_execution_context()
    assert context.execute({"x": [1, 2, 3]})["y"].tolist() == [-1, 0, 1]
