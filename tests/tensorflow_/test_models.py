"""Whole models that TensorFlow writes, held against it where it cannot be imported."""

import functools
import inspect
import json

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from tensorboard.compat.proto.op_def_pb2 import OpDef

from samediff import SameDiff, TrainingConfig, VariableType
from samediff.graph.traversal import nested_ops
from samediff.importing.converters import takes_attribute
from samediff.tensorflow.registry import CONVERTERS, all_converters, is_implied
from samediff.tensorflow.tensors import decode
from tests.compiler.support import relative_error
from tests.tensorflow_.cases import floats
from tests.tensorflow_.oracle import in_tensorflow

pytestmark = pytest.mark.slow
MODELS = "MobileNetV2", "EfficientNetB0", "ResNet50", "lstm", "transformer", "assorted", "function"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def folder_of(name, form=""):
        in_tensorflow("write_models", folder := tmp_path_factory.mktemp(name), name, form)
        return folder

    return folder_of


def imported(folder, form="keras3"):
    sd = SameDiff.from_tensorflow(folder / "model", ["y"] if form == "frozen" else None)
    (x,), (y,) = sd.variables(VariableType.PLACEHOLDER), sd._interface.shapes
    return sd, x, y


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, "keras3") for name in MODELS),
        *((name, form) for name in (MODELS[0], *MODELS[3:]) for form in ("keras2", "frozen")),
    ],
)
def test_outputs_and_gradients(written, name, form):
    (sd, x, y), expected = (
        imported(written(name, form), form),
        np.load(written(name, form) / "expected.npz"),
    )
    weights = {k[7:]: expected[k] for k in expected if k.startswith("weight ")}
    trainable = [v for v in sd.variables() if v.trainable]
    if form == "frozen":  # whose constants have other names
        by_value = {v.value.tobytes(): v for v in trainable}
        matrices = {k: w for k, w in weights.items() if w.ndim > 1}
        varied = {k: by_value[w.tobytes()] for k, w in matrices.items()}
    else:
        assert sorted(v.name for v in trainable) == sorted(weights)
        varied = {k: sd[k] for k in weights}
    varied |= {"x": x} if x.dtype.kind == "f" else {}
    cotangent = sd.placeholder("cotangent", y.shape)
    slopes = sd.grad(y * cotangent, list(varied.values()))
    for batch in (1, 3):
        exact = expected[f"{batch} y"]
        feeds = {x: expected[f"{batch} x"], cotangent: floats(*exact.shape, seed=7)}
        found, *gradients = sd.output(feeds, y, *slopes).values()
        assert relative_error(found, exact) < 1e-3
        theirs = [expected[f"{batch} slope {k}"].ravel() for k in varied]
        # In a deep network, rounding tips a few of the relus the other way.
        tolerance, whole = (
            3e-2 if name[0].isupper() else 1e-4,
            np.linalg.norm(np.concatenate(theirs)),
        )
        for key, ours, slope in zip(varied, gradients, theirs, strict=True):
            miss = np.linalg.norm(ours.ravel() - slope)
            assert miss <= tolerance * max(np.linalg.norm(slope), 1e-2 * whole), key


def ops_in_an_engine(sd, x, y, shape):
    engine = sd.build_engine(y, [{x.name: (shape,) * 3}])
    return [op.op_name for op in nested_ops(engine._router.variants()[0].compilation.outputs)]


@pytest.mark.parametrize("form", ["keras3", "keras2", "frozen"])
def test_models_fuse(written, form):
    names = ops_in_an_engine(*imported(written("MobileNetV2", form), form), (2, 64, 64, 3))
    assert names.count("conv") == 52 and "batch_norm" not in names
    sd, x, y = imported(written("transformer", form), form)
    summary = sd.build_engine(y, [{x.name: ((2, 6, 32),) * 3}]).inspect().summary
    assert all(each in summary for each in ("1 × attention", "2 × norm", "1 × GELU")), summary


def test_a_recurrent_model_serves_any_size_and_survives_a_file(written, tmp_path):
    (sd, x, y), expected = (
        imported(written("lstm", "keras3")),
        np.load(written("lstm", "keras3") / "expected.npz"),
    )
    assert not {"while", "cond"} & {op.op_name for op in nested_ops([y])}
    sd.save(tmp_path / "graph")
    profiles = [{x.name: ((1, 1), (2, 4), (4, 8))}]
    engine = SameDiff.load(tmp_path / "graph").build_engine(
        y.name, profiles, padded_dims={x.shape[0]: [4], x.shape[1]: [8]}
    )
    context = engine.create_execution_context(strict=True)
    for batch in (1, 3):
        found = context.execute({x.name: expected[f"{batch} x"]})[y.name]
        assert_allclose(found, expected[f"{batch} y"], atol=1e-5)


def test_a_model_is_fine_tuned_quantised_and_served(written):
    sd, x, y = imported(written("MobileNetV2", "keras3"))
    labels = np.arange(32, dtype="int32") % 2
    images = floats(32, 64, 64, 3) + labels[:, None, None, None].astype("float32")
    data, before = {x.name: images, "labels": labels}, sd["bn_Conv1/moving_mean"].value
    sd.set_loss_variables(
        sd.loss.softmax_cross_entropy(y, sd.placeholder("labels", x.shape[:1], "int32"))
    )
    sd.set_training_config(TrainingConfig(optax.adam(1e-3)))
    losses = [sd.train_step(data) for _ in range(12)]
    assert losses[-1] < losses[0] / 10 and (sd["bn_Conv1/moving_mean"].value != before).all()

    exact = y.eval(data)
    assert "35 of 53 layers" in sd.quantize("int8", {x.name: images}, y.name)
    engine = sd.build_engine(y.name, [{x.name: (images.shape,) * 3}])
    found = engine.create_execution_context().execute({x.name: images})[y.name]
    assert relative_error(found, sd[y.name].eval(data)) < 0.05
    assert relative_error(found, exact) < 0.1


def test_a_saved_model_of_tensorflow_1(written):
    sd, x, y = imported(written("version_1"))
    assert (x.name, y.name, sd["layer/w"].trainable, sd["layer/b"].trainable) == (
        "x",
        "y",
        True,
        False,
    )
    hidden = np.maximum(floats(2, 4) @ floats(4, 3) + floats(3), 0)
    found = sd.output({"x": floats(2, 4)}, "hidden", "y")
    assert_allclose([found["hidden"], found["y"]], [hidden, 2 * hidden], 1e-6)
    assert_allclose(y.eval({"x": floats(2, 4), "gain": 3}), 3 * hidden, 1e-6)


def test_converters_have_the_attributes_and_defaults_of_their_ops():
    converters = all_converters()
    printed = json.loads(in_tensorflow("write_definitions", *converters).splitlines()[-1])
    assert printed.keys() >= CONVERTERS.keys()
    faults = []
    for name, text in printed.items():
        definition, function = OpDef.FromString(bytes.fromhex(text)), converters[name]
        parameters = inspect.signature(function).parameters
        of_inputs = {
            k for x in definition.input_arg for k in (x.type_attr, x.number_attr, x.type_list_attr)
        }
        for each in definition.attr:
            default, given = decode(each.default_value), parameters.get(each.name)
            if not takes_attribute(function, each.name):
                is_inferred = (
                    each.name in of_inputs or "branch" in str(parameters) or name.endswith("Call")
                )
                is_hint = each.type not in ("type", "list(type)") and is_implied(
                    each.name, each.default_value
                )
                if not is_hint and not (is_inferred and each.name[0].isupper()):
                    faults.append(f"{name} lacks {each.name}")
            elif given is not None and each.HasField("default_value"):
                # No value at all stands for a default that depends on the rank, or on the op.
                is_open = given.default is None or (
                    isinstance(given.default, tuple) and not given.default
                )
                ours = (
                    float(np.float32(given.default))
                    if each.type == "float" and not is_open and given.default is not given.empty
                    else given.default
                )
                if not is_open and ours != default and (name, each.name) not in SAME_MEANING:
                    faults.append(f"{name}'s {each.name} is {default!r}, not {given.default!r}")
    assert not faults


SAME_MEANING = {(name, "data_format") for name in CONVERTERS if "3D" in name}
