"""An imported RNN, GRU or LSTM is exported as that op again."""

import numpy as np
import optax
import pytest

from samediff import SameDiff, TrainingConfig
from samediff.onnx.definitions import nested_nodes
from samediff.ops.rnn.origin import RecurrentOrigin
from tests.onnx_.kit import assert_agrees, assert_exports, model, normal

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def weights(op, ways=1):
    rows = 2 * GATES[op]
    return {"w": normal(ways, rows, 3), "r": normal(ways, rows, 2), "bias": normal(ways, 2 * rows)}


def op_types(proto):
    return [node.op_type for node in nested_nodes(proto.graph.node)]


def plain():
    text = "(float[t, b, 3] x) => (y) { y = GRU <hidden_size = 2> (x, w, r, bias) }"
    return SameDiff.from_onnx(model(text, **weights("GRU")))


@pytest.mark.parametrize(
    ("op", "ways", "attributes"),
    [
        ("RNN", 1, 'direction = "reverse", activations = ["LeakyRelu"], activation_alpha = [0.3]'),
        ("GRU", 2, 'direction = "bidirectional", linear_before_reset = 1, clip = 0.7'),
        ("LSTM", 2, 'direction = "bidirectional", clip = 0.7'),
        ("LSTM", 1, 'input_forget = 1, activations = ["Sigmoid", "Softsign", "Relu"]'),
    ],
)
def test_a_layer_keeps_its_inputs_and_attributes_through_a_file(op, ways, attributes, tmp_path):
    is_lstm = op == "LSTM"
    outputs = "y, last" + ", cell" * is_lstm
    text = f"""(float[t, b, 3] x, int32[b] n, float[{ways}, b, 2] h) => ({outputs}) {{
        {outputs} = {op} <hidden_size = 2, {attributes}>
            (x, w, r, bias, n, h{", h, p" * is_lstm}) }}"""
    original = model(text, **weights(op, ways), **({"p": normal(ways, 6)} if is_lstm else {}))
    SameDiff.from_onnx(original).save(tmp_path / "graph")
    sd = SameDiff.load(tmp_path / "graph")
    feeds = {"x": normal(4, 3, 3), "n": np.int32([4, 0, 2]), "h": normal(ways, 3, 2)}
    proto = assert_exports([sd[name] for name in outputs.split(", ")], feeds)
    (node,), (first,) = proto.graph.node, original.graph.node
    assert (node.op_type, node.input, node.output) == (op, first.input, first.output)
    assert all(attribute in node.attribute for attribute in first.attribute)
    assert_agrees(sd, original, feeds)


def test_a_layer_with_the_batch_first():
    text = """(float[b, t, 3] x, float[b, 1, 2] h) => (y, last)
        { y, last = LSTM <layout = 1> (x, w, r, bias, , h) }"""
    sd = SameDiff.from_onnx(model(text, **weights("LSTM")))
    proto = assert_exports([sd["y"], sd["last"]], {"x": normal(3, 4, 3), "h": normal(3, 1, 2)})
    assert set(op_types(proto)) == {"LSTM", "Transpose"}


def test_a_layer_after_fine_tuning_and_with_an_adapter_on_its_weights():
    sd, feeds = plain(), {"x": normal(4, 4, 3)}
    sd.replace("w", lambda w: w + sd.var("change", shape=w.shape, init="zeros"))
    sd.set_loss_variables((sd["y"] ** 2).mean())
    sd.set_training_config(TrainingConfig(optimizer=optax.sgd(0.5)))
    sd.fit(feeds, epochs=2)
    assert sd["change"].value.any() and (sd["r"].value != weights("GRU")["r"]).any()
    assert op_types(assert_exports([sd["y"]], feeds)) == ["Add", "GRU"]


def test_a_layer_that_was_edited_inside_is_a_loop():
    sd = plain()
    sd.replace(lambda v: v.op is not None and v.op.op_name == "matmul", lambda v: 2 * v)
    assert "Loop" in op_types(assert_exports([sd["y"]], {"x": normal(4, 2, 3)}))


def test_a_file_that_does_not_mark_its_layers_loads_and_gives_a_loop(tmp_path):
    sd = plain()
    assert isinstance(sd["y"].op, RecurrentOrigin)
    sd.cut(sd["y"].op.args[0].rename("bare"))
    sd.save(tmp_path / "graph")
    bare = SameDiff.load(tmp_path / "graph")["bare"]
    assert "Loop" in op_types(assert_exports([bare], {"x": normal(4, 2, 3)}))


def test_layers_in_a_row_in_a_branch_and_in_a_loop():
    text = """(float[t, 2, 3] x, bool flag, int64 trips, float[1, 2, 2] h) => (y, z) {
        a, b = RNN <hidden_size = 2> (x, w, r)
        y = If (flag) <
            then_branch = yes () => (d) { c, d = RNN <hidden_size = 2> (x, w, r, bias, , b) },
            else_branch = no () => (e) { e = Neg(b) }>
        z = Loop (trips, , h) <body = again (int64 i, bool on, float[1, 2, 2] old) => (bool go, new)
            { go = Identity(on)  f, new = RNN <hidden_size = 2> (x, w, r, bias, , old) }> }"""
    sd = SameDiff.from_onnx(model(text, **weights("RNN")))
    feeds = {"x": normal(4, 2, 3), "flag": True, "trips": 2, "h": normal(1, 2, 2)}
    written = op_types(assert_exports([sd["y"], sd["z"]], feeds))
    assert (written.count("RNN"), written.count("Loop")) == (3, 1)
