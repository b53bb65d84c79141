import shutil
import xml.etree.ElementTree as ET

import numpy as np
import pytest

from benchmarks.workloads import resnet
from samediff import SameDiff, SameDiffError

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
NAMES = ['a"b', "back\\Nslash\\", "<b>bold<", "$x$", "&lt; &", "{a|b}", "größe 重"]


def rows(drawing):
    """Each box's details, inputs and outputs, by its title."""
    return {title: rest for _, title, *rest in drawing._table()._cells[1:]}


def texts(drawing):
    svg = ET.fromstring(drawing._repr_mimebundle_()["image/svg+xml"])
    return [each.text.strip() for each in svg.iter("{http://www.w3.org/2000/svg}text")]


def stops(drawing):
    return [title for title, (details, *_) in rows(drawing).items() if "gradient stops" in details]


@pytest.fixture
def net(sd):
    x = sd.placeholder("x", ("batch", 2, 4, 4))
    with sd.name_scope("body"):
        h = sd.layers.batch_norm(sd.layers.conv(x, 3, 3, name="conv"), name="norm")
    h = h.reshape(sd.array.size(x, 0), 12)
    sd.layers.dense(h, 5, name="head").rename("logits")
    return sd


def test_layers_are_boxes_and_shape_arithmetic_is_left_out(net):
    assert rows(net.draw()) == {
        "x": ["", "", "float32[batch, 2, 4, 4]"],
        "body / conv": ["conv; 57 weights", "1", "float32[batch, 3, 2, 2]"],
        "body / norm": ["batch_norm; 6 weights", "2", "float32[batch, 3, 2, 2]"],
        "reshape": ["", "3", "float32[batch, 12]"],
        "head": ["matmul; 65 weights", "4", "float32[batch, 5]"],
        "logits": ["", "5", ""],
    }


def test_a_loss_is_one_box_also_after_a_file(net, tmp_path):
    labels = net.placeholder("labels", ("batch",), "int32")
    net.loss.softmax_cross_entropy(net["logits"], labels, label_smoothing=0.1).rename("loss")
    net.save(tmp_path / "graph")
    for sd in (net, SameDiff.load(tmp_path / "graph")):
        assert list(rows(sd.draw("loss")))[-3:] == ["head", "softmax_cross_entropy", "loss"]
        assert any(title.endswith("log_softmax") for title in rows(sd.draw("loss", depth=1)))


def test_a_folded_scope_counts_its_state(net):
    with net.name_scope("head"):
        total = net.state("total", np.zeros(5))
    net.update(total, total + net["logits"].sum(0))
    assert rows(net.draw())["head"][0].endswith("65 weights, 5 of state")


def test_depth_opens_scopes_level_by_level(net):
    assert list(rows(net.draw(depth=0))) == ["x", "body", "reshape", "head", "logits"]
    assert {"body / conv", "head / kernel"} <= set(rows(net.draw(depth=1)))
    assert "body / conv / kernel" in rows(net.draw(depth=2))


def test_outputs_choose_a_part_and_unread_leaves_show_in_the_whole(sd):
    x, _ = sd.placeholder("x", (2,)), sd.var("unused", 1.0)
    y, _ = (x**2).rename("y"), sd.math.exp(x).rename("z")
    assert list(rows(sd.draw(y))) == ["x", "integer_power(·, 2)", "y"]
    assert {"y", "z", "unused"} <= set(rows(sd.draw()))


def test_gradients_are_one_box_and_drawing_changes_nothing(net):
    net.grad("logits", "body/conv/kernel")
    before = net.summary()
    assert "gradients ∇" in rows(net.draw(gradient=("logits", "x")))
    assert net.summary() == before


def test_resnet_50_with_flat_scopes_is_one_box_per_block(sd):
    def block(x, name, maps, window, stride):
        x = sd.layers.conv(x, 2, 1, name=name)
        return sd.layers.batch_norm(x, name=f"{name}_bn")

    def head(x):
        return sd.layers.dense(x.mean((2, 3)), 2, name="head").rename("logits")

    x = sd.placeholder("x", (1, 3, 8, 8))
    resnet.network(x, block, sd.nn.relu, lambda x: sd.cnn.max_pool(x, 2), head, small=False)
    blocks = [f"block{stage}{i}" for stage, n in enumerate((3, 4, 6, 3)) for i in range(n)]
    assert list(rows(sd.draw())) == ["x", "stem", *blocks, "head", "logits"]


def test_nested_scopes_fold_as_far_as_they_must(sd):
    h = sd.placeholder("x", (1, 2))
    for i in range(48):
        h = sd.layers.dense(h, 2, name=f"model/stage{i // 4}/layer{i}")
    assert list(rows(sd.draw(h)))[1:-1] == [f"model / stage{i}" for i in range(12)]


def test_a_long_chain_stays_small(sd):
    h = sd.placeholder("x", (2,))
    for _ in range(3000):
        h = sd.math.sin(h)
    assert 10 < len(rows(sd.draw())) < 40


def test_a_loop_with_two_outputs_is_one_frame(sd):
    loop = sd.add_loop()
    loop.add_trip_limit(3)
    total = loop.add_recurrence(sd.var("start", 0.0))
    total.set_next(total.output + loop.add_iterator(sd.placeholder("xs", (3,))))
    loop.add_loop_output(total.output).rename("total")
    loop.add_loop_output(total.output, "concatenate").rename("partial")
    drawing = sd.draw()
    assert drawing.dot.count("subgraph") == 1
    inside = {title.removeprefix("loop × 3 / ") for title in rows(drawing) if "loop" in title}
    assert inside == {"carry", "slice", "add", "last", "stack"}
    assert "next:" in rows(drawing)["loop × 3 / carry"][1]
    assert "loop × 3" in rows(sd.draw(depth=0))


def test_branches_are_frames(sd):
    x = sd.placeholder("x", ())
    sd.cond(x > 0, lambda: sd.math.sqrt(x), lambda: -x)
    assert {"cond / if true / sqrt", "cond / if false / negative"} <= set(rows(sd.draw()))


@pytest.mark.parametrize(
    ("build", "stopping"),
    [
        (lambda sd, w: w * w, []),
        (lambda sd, w: w.stop_gradient(), ["stop_gradient"]),
        (lambda sd, w: w + w.stop_gradient(), ["stop_gradient"]),
        (lambda sd, w: sd.math.floor(w.stop_gradient()), ["floor"]),
        (lambda sd, w: sd.array.where(w > 0, 1.0, 2.0), ["greater(·, 0)"]),
        (lambda sd, w: sd.gradient.barrier(w), ["gradient_barrier"]),
        (lambda sd, w: sd.gradient.straight_through(sd.math.round(w), w), []),
        (lambda sd, w: sd.placeholder("x", ()) * 2, []),
        (lambda sd, w: sd.scan(lambda c, _: (c * w, None), 1.0, length=2)[0], []),
        (
            lambda sd, w: sd.scan(lambda c, _: (c * sd.math.floor(c * w), None), 1.0, length=2)[0],
            ["loop × 2 / floor"],
        ),
        (
            lambda sd, w: sd.while_loop(lambda c: c < 9, lambda c: c * 2, w),
            ["while / less(·, 9)", "while / last"],
        ),
        (lambda sd, w: sd.while_loop(lambda c: c < 9, lambda c: c * 2, w, 5), None),
        (lambda sd, w: sd.gradient.checkpoint(lambda w: w * w, w), []),
    ],
)
def test_the_gradients_path_agrees_with_explain_gradient(sd, build, stopping):
    w = sd.var("w", 1.5)
    loss = build(sd, w).rename("loss")
    drawing = sd.draw(gradient=(loss, w))
    verdict = "The" if sd.explain_gradient(loss, w) else "No"
    assert f"{verdict} gradient of 'loss' reaches 'w'." in str(drawing)
    assert stopping is None or stops(drawing) == stopping


def test_a_stop_shows_on_the_box_that_hides_it(sd):
    with sd.name_scope("layer"):
        loss = sd.math.floor(sd.var("w", 1.0)) * 2
    assert "gradient stops at floor" in rows(sd.draw(gradient=(loss, "layer/w")))["layer"][0]


@needs_graphviz
@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text(sd, name):
    x = sd.placeholder(name, (name,))
    with sd.name_scope(name):
        y = sd.math.exp(x) * 2
    shown = texts(sd.draw(gradient=(y.rename("y"), x)))
    assert shown.count(name) == 2
    assert {f"float32[{name}]", f"The gradient of 'y' reaches '{name}'."} <= set(shown)


@needs_graphviz
def test_control_characters_are_spelled_out(sd):
    sd.placeholder("a\nb\0", ())
    assert texts(sd.draw()) == ["a\\nb\\x00"]


@needs_graphviz
def test_saving(net, tmp_path):
    drawing = net.draw()
    for name, start in [("a.dot", b"digraph"), ("a.SVG", b"<?xml"), ("a.png", b"\x89PNG")]:
        drawing.save(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    assert "image/svg+xml" in net._repr_mimebundle_()
    assert texts(SameDiff().draw()) == []


def test_without_graphviz_there_is_a_table(net, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    page = net._repr_mimebundle_()["text/html"]
    assert "body / conv" in page and "install graphviz" in page
    net.draw().save(tmp_path / "a.dot")
    with pytest.raises(SameDiffError, match="install graphviz"):
        net.draw().save(tmp_path / "a.svg")
    assert [path.name for path in tmp_path.iterdir()] == ["a.dot"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo no png here >&2; exit 1", r"failed \(no png here\). Reinstall"),
        ("while :; do :; done", "took over 2 seconds. Draw fewer"),
    ],
)
def test_a_failing_graphviz_gets_advice_that_fits(net, tmp_path, monkeypatch, script, message):
    (tmp_path / "dot").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("samediff.display.drawing._LAYOUT_SECONDS", 2)
    with pytest.raises(SameDiffError, match=message):
        net.draw().save(tmp_path / "a.png")


def test_bad_arguments(net, tmp_path):
    with pytest.raises(SameDiffError, match="depth must be at least 0"):
        net.draw(depth=-1)
    with pytest.raises(SameDiffError, match="kind of picture"):
        net.draw().save(tmp_path / "a.txt")
    with pytest.raises(SameDiffError, match="Cannot write"):
        net.draw().save(tmp_path / "missing" / "a.dot")


def test_constants_and_draws_are_shown(sd):
    (sd.constant(np.ones(2), "c") + sd.random.normal(size=(2,))).rename("y")
    assert {"c", "random_normal", "add"} <= set(rows(sd.draw()))


def test_weights_with_no_scope_join_their_readers_as_in_imported_models(sd):
    h = sd.placeholder("x", (1, 2))
    for i in range(2):
        bias = sd.var(f"fc{i}.bias", np.zeros(2))
        h = (bias + h).rename(f"/fc{i}/Add_output_0")
    assert list(rows(sd.draw())) == ["x", "fc0", "fc1", "/fc1/Add_output_0"]


def test_random_keys_in_a_loop_are_left_out(sd):
    sd.scan(lambda c, _: (sd.nn.dropout(c), None), sd.var("w", 1.0), length=2)[0].rename("y")
    titles = [title.removeprefix("loop × 2 / ") for title in rows(sd.draw())]
    assert titles == ["w", "carry", "dropout", "last", "y"]


def test_a_named_output_shows_though_its_sibling_is_read(sd):
    last, steps = sd.scan(lambda c, x: (c + x, c * x), 0.0, sd.placeholder("xs", (3,)))
    steps.rename("steps")
    (last * 2).rename("twice")
    assert all(name in str(sd.draw()) for name in ("stack", "steps", "twice"))
