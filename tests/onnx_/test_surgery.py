"""Cutting an imported graph, and replacing its nodes."""

import numpy as np
import optax
import pytest

from samediff import SameDiff, SameDiffError, TrainingConfig, VariableType
from tests.onnx_.kit import load, normal, trained

X, W1, W2, HEAD = normal(8, 3), normal(3, 4), normal(4, 4), normal(4, 5)


@pytest.fixture
def sd():
    return load(
        """(float[n, 3] x) => (logits) {
            "one/out" = MatMul(x, w1)  hidden = Tanh("one/out")
            "two/out" = MatMul(hidden, w2)  features = Tanh("two/out")
            logits = MatMul(features, head)
        }""",
        w1=W1, w2=W2, head=HEAD,
    )  # fmt: skip


def forward(w1=W1, w2=W2):
    return np.tanh(np.tanh(X @ w1) @ w2) @ HEAD


def assert_gives(sd, expected):
    np.testing.assert_allclose(sd["logits"].eval({"x": X}), expected, atol=1e-5)


def fit(sd, loss):
    sd.set_loss_variables(loss)
    sd.set_training_config(TrainingConfig(optimizer=optax.adam(0.05)))
    return sd.fit({"x": X}, epochs=20, batch_size=8).loss


def test_a_new_head_on_frozen_layers(sd):
    sd.cut("features")
    assert "head" not in sd and "logits" not in sd
    logits = sd.layers.dense(sd["features"], 2, name="head").rename("logits")
    sd.freeze(before="hidden")
    assert trained(sd) == {"w2", "head/kernel", "head/bias"}
    losses = fit(sd, ((logits - 1) ** 2).mean())
    assert losses[-1] < losses[0] / 4
    assert (sd["w1"].value == W1).all() and (sd["w2"].value != W2).all()


def test_cut_at_the_front(sd):
    sd.cut("logits", inputs="hidden")
    assert [(x.name, x.shape) for x in sd.variables(VariableType.PLACEHOLDER)] == [
        ("hidden", ("n", 4))
    ]
    assert trained(sd) == {"w2", "head"}
    np.testing.assert_allclose(sd["logits"].eval({"hidden": np.tanh(X @ W1)}), forward(), atol=1e-5)


def test_lora(sd, tmp_path):
    def adapted(y):
        x, w = y.op.args
        down = sd.var(f"{w.name}/down", shape=(w.shape[0], 2))
        return y + x @ down @ sd.var(f"{w.name}/up", shape=(2, w.shape[1]), init="zeros")

    sd.set_loss_variables((sd["logits"] ** 2).mean().rename("loss"))
    sd.freeze(before="logits")
    sd.replace("*/out", adapted)
    assert trained(sd) == {"w1/down", "w1/up", "w2/down", "w2/up"}
    assert sd.loss_variables[0] is sd["loss"]
    assert_gives(sd, forward())
    losses = fit(sd, "loss")
    assert losses[-1] < losses[0] / 2
    merged = [sd[w].value + sd[f"{w}/down"].value @ sd[f"{w}/up"].value for w in ("w1", "w2")]
    sd.save(tmp_path / "tuned")
    for each in (sd, SameDiff.load(tmp_path / "tuned"), SameDiff.from_onnx(sd.to_onnx(["logits"]))):
        assert_gives(each, forward(*merged))


def test_replace_by_a_test_and_twice(sd):
    sd.replace(lambda v: v.op is not None and v.op.op_name == "tanh", lambda y: y.op.arg(0))
    assert_gives(sd, X @ W1 @ W2 @ HEAD)
    sd.replace(sd["hidden"], lambda y: 2 * y)
    assert_gives(sd, 2 * X @ W1 @ W2 @ HEAD)


def test_a_replaced_weight_keeps_its_name(sd):
    sd.replace("w2", lambda w: w / 2)
    assert_gives(sd, forward(w2=W2 / 2))
    assert (sd["w2"].value == W2).all() and sd["w2"].trainable


def test_a_value_that_is_looked_up_by_name_is_the_edited_one(sd):
    sd.replace("*/out", lambda y: 3 * y if y.name == "one/out" else y + sd["hidden"])
    hidden = np.tanh(3 * X @ W1)
    assert_gives(sd, np.tanh(hidden @ W2 + hidden) @ HEAD)


def test_editing_a_graph_in_training(sd):
    fit(sd, (sd["logits"] ** 2).mean())
    sd.replace("features", lambda y: y * sd.var("gain", np.ones(4)))
    sd.train_step({"x": X})
    assert (sd["gain"].value != 1).all()
    sd.cut("hidden")
    assert not sd.loss_variables


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda sd: sd.replace("*/in", lambda y: y), "No name matches"),
        (lambda sd: sd.replace(lambda v: False, lambda y: y), "No variable passes"),
        (lambda sd: sd.replace("hidden", sd["x"]), "takes a function"),
        (lambda sd: sd.replace("hidden", lambda y: None), "must return a variable"),
        (lambda sd: sd.replace("*/out", lambda y: y @ sd.var("v", shape=(4, 4))), "is taken"),
        (lambda sd: sd.replace("hidden", lambda y: y[:, :2]), "same dtype and shape"),
        (lambda sd: sd.cut("feature"), "Did you mean 'features'"),
        (lambda sd: sd.cut("hidden", inputs="features"), "do not need 'features'"),
    ],
)
def test_a_failed_edit_changes_nothing(sd, edit, message):
    before = [(id(v), v.name) for v in sd.variables()]
    with pytest.raises(SameDiffError, match=message):
        edit(sd)
    assert [(id(v), v.name) for v in sd.variables()] == before


def test_a_variable_from_before_an_edit_is_refused(sd):
    stale = sd["logits"]
    sd.replace("hidden", lambda y: -y)
    for edit in (lambda: sd.replace(stale, lambda y: y), lambda: sd.cut(stale)):
        with pytest.raises(SameDiffError, match=r"from before an edit. Use sd\['logits'\]"):
            edit()
