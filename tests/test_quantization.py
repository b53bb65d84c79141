"""The narrow dtypes, the ops that round to them, and `sd.quantize`."""

import numpy as np
import optax
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from samediff import SameDiff, SameDiffError, TrainingConfig
from samediff.cli import main
from samediff.graph.types import NARROW
from tests.compiler.support import normal, relative_error

SCHEMES = {"int8": 0.04, "float8": 0.1, "int8_weights": 0.02, "int4_weights": 0.25}
DATA = {"x": normal(40, 8, 4, 4).astype("float32")}


def network():
    sd = SameDiff(seed=0)
    h = sd.nn.relu(sd.layers.conv(sd.placeholder("x", ("batch", 8, 4, 4)), 16, 3, name="stem"))
    h = sd.layers.dense(sd.array.flatten(h, 1), 32, name="body")
    mixer = sd.var("mixer", shape=(32, 32))
    h, _ = sd.scan(lambda h, _: (sd.math.tanh(h @ mixer), None), h, length=2)
    sd.layers.dense(h, 5, name="head").rename("y")
    return sd


@pytest.mark.parametrize("dtype", sorted(map(str, NARROW)))
def test_a_narrow_dtype_is_stored_but_not_computed_on(sd, tmp_path, dtype):
    x = sd.constant([[0, 1, 7]] * 3, "x", dtype)
    sd.nn.dequantize(x.T[1:], 0.5).rename("y")
    sd.save(tmp_path / "file")
    loaded = SameDiff.load(tmp_path / "file")
    assert loaded["x"].dtype == dtype and loaded["y"].eval().tolist() == [[0.5] * 3, [3.5] * 3]
    for compute in (lambda: x + x, lambda: x.sum(), lambda: x * sd["y"]):
        with pytest.raises(SameDiffError, match="dequantize or astype"):
            compute()


def test_integers_round_and_pass_gradients_as_in_torch(sd):
    values, scales, zeros = normal(3, 50).astype("float32"), np.float32([0.3, 0.1, 1]), [0, -3, 2]
    x, given = sd.var("x", values), (scales[:, None], np.array(zeros)[:, None])
    y = sd.nn.dequantize(sd.nn.quantize(x, *given, "int4"), *given)
    theirs = torch.tensor(values, requires_grad=True)
    parameters = torch.tensor(scales), torch.tensor(zeros, dtype=torch.int32)
    expected = torch.fake_quantize_per_channel_affine(theirs, *parameters, 0, -8, 7)
    expected.sum().backward()
    assert_allclose(y.eval(), expected.detach(), 1e-6)
    assert_array_equal(sd.grad(y, x).eval(), theirs.grad)


@pytest.mark.parametrize(("dtype", "most"), [("float8_e4m3fn", 448), ("float8_e5m2", 57344)])
def test_floats_round_as_in_torch_and_saturate(sd, dtype, most):
    values = np.float32([*normal(50) * 30, 1e9, -np.inf, np.nan])
    expected = torch.tensor(values * 2).clamp(-most, most).to(getattr(torch, dtype)).float() / 2
    assert_array_equal(sd.nn.fake_quantize(sd.var("x", values), 0.5, 0, dtype).eval(), expected)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_use_sees_the_same_quantised_model(scheme, tmp_path):
    import onnxruntime

    sd = network()
    exact = sd["y"].eval(DATA)
    assert "4 of 4 layers are quantised" in sd.quantize(scheme, DATA)
    found = sd["y"].eval(DATA)
    assert 1e-3 < relative_error(found, exact) < SCHEMES[scheme]

    sd.save(tmp_path / "file")
    model, options = sd.to_onnx(["y"]), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    others = [
        SameDiff.load(tmp_path / "file")
        .build_engine("y")
        .create_execution_context()
        .execute(DATA)["y"],
        onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, DATA)[0],
        SameDiff.from_onnx(model)["y"].eval(DATA),
    ]
    # A sum in another order may tip a value over to the next step, so most must agree.
    assert all(np.isclose(other, found, atol=1e-5).mean() > 0.9 for other in others)


def test_training_goes_through_the_rounding_in_an_imported_graph_too():
    sd = network()
    target = sd["y"].eval(DATA)
    sd.quantize("int4_weights")
    sd = SameDiff.from_onnx(sd.to_onnx(["y"]))
    sd.set_loss_variables(((sd["y"] - target) ** 2).mean())
    sd.set_training_config(TrainingConfig(optax.adam(1e-3)))
    losses = [sd.train_step(DATA) for _ in range(40)]
    assert losses[-1] < losses[0] / 2


def test_neither_a_wild_row_nor_a_loud_channel_ruins_the_rest(sd):
    clean = (normal(300, 32) * np.r_[100, [1] * 31]).astype("float32")
    y = sd.placeholder("x", ("batch", 32)) @ sd.var("w", normal(32, 8) * np.c_[[0.01] + [1] * 31])
    exact = y.rename("y").eval({"x": clean})
    sd.quantize("int8", {"x": np.r_[clean, 50 * clean[:1]]})
    assert relative_error(sd["y"].eval({"x": clean}), exact) < 0.06


def test_the_table_says_what_was_left_and_why():
    lines = network().quantize("int8_weights", skip="head").splitlines()
    assert lines[-2].split()[-4:] == ["float32", "skip", "has", "'head'"]
    assert lines[-1].startswith("3 of 4 layers")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "int9"}, "int8"),
        ({"data": None}, "needs data"),
        ({"data": []}, "gave no batches"),
        ({"data": {"x": DATA["x"][:0]}}, "is empty"),
        ({"data": [DATA, {"x": DATA["x"] * np.inf}]}, "In batch 2.*NaN or an infinity"),
        ({"skip": ["haed"]}, "'haed' in skip names no product"),
        ({"skip": "*"}, "no product with weights that can be"),
    ],
)
def test_an_error_leaves_the_graph_as_it_was(arguments, message):
    sd = network()
    before = sd.variables()
    with pytest.raises(SameDiffError, match=message):
        sd.quantize(**{"scheme": "int8", "data": DATA} | arguments)
    assert list(map(id, sd.variables())) == list(map(id, before))


def test_a_graph_is_quantised_only_once():
    sd = network()
    sd.quantize("int8_weights")
    with pytest.raises(SameDiffError, match="quantised already"):
        sd.quantize("int4_weights")


def test_the_command(tmp_path, capsys):
    network().save(tmp_path / "model")
    np.savez(tmp_path / "data.npz", **DATA)
    options = ["--quantize", "int8", "--calibration", str(tmp_path / "data.npz")]
    assert not main(["build", str(tmp_path / "model"), *options])
    assert "4 of 4 layers" in capsys.readouterr().err and (tmp_path / "model.engine").exists()
