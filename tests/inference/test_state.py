"""An engine's `updates`, and decoding with a cache."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from samediff import Engine, SameDiff, SameDiffError
from samediff.graph.traversal import sorted_ops
from samediff.inference import ErrorCode, Profiler
from tests.inference.support import normal, refused, xla_compiles
from tests.padding import poisoned
from tests.quick_compiles import compile_quickly_under


def counter():
    """Adds an entry of a table to its total, and gives the total before that."""
    sd = SameDiff()
    total = sd.state("total", np.float32(10))
    entry = sd.array.take(sd.constant([1.0, 2, 3]), sd.placeholder("i", (), "int32"))
    return sd.build_engine((+total).rename("before"), updates={total: total + entry})


def history(**options):
    """Appends entries of a table to all earlier ones, and gives their sum."""
    sd = SameDiff()
    past, ids = sd.placeholder("past", ("length",)), sd.placeholder("ids", ("new",), "int32")
    present = sd.array.concatenate([past, sd.array.take(sd.constant([1.0, 2, 3]), ids)])
    profile = {"past": [(0,), (0,), (6,)], "ids": [(1,), (1,), (3,)]}
    return sd.build_engine(
        present.sum().rename("sum"), [profile], updates={"past": present}, **options
    )


def test_each_context_has_its_own_copy_of_a_variable(tmp_path):
    counter().save(tmp_path / "engine")
    for engine in (counter(), Engine.load(tmp_path / "engine")):
        a, b = engine.create_execution_context(), engine.create_execution_context()
        assert [each.name for each in engine.bindings] == ["i", "before"]
        assert [a.execute({"i": i})["before"] for i in (0, 2, 1)] == [10, 11, 14]
        assert (a.get_state("total"), b.get_state("total")) == (16, 10)
        assert a.reset_state() and a.enqueue({"i": 0}).result()["before"] == 10
        with pytest.raises(SameDiffError, match="only placeholders are fed"):
            a.execute({"i": 0, "total": 1})
        with pytest.raises(SameDiffError, match=r"no state 'totl'.*total"):
            a.get_state("totl")


def test_updates_are_simultaneous(sd):
    a, b = sd.var("a", np.float32(0)), sd.var("b", np.float32(1))
    engine = sd.build_engine(a, updates={a: b, b: a + b})
    context = engine.create_execution_context()
    assert [context.execute()["a"] for _ in range(7)] == [0, 1, 1, 2, 3, 5, 8]
    assert (a.value, b.value) == (0, 1)


def test_threads_that_share_a_context_lose_no_update():
    context = counter().create_execution_context()
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda _: context.execute({"i": 0})["before"], range(100)))
    assert sorted(seen) == list(range(10, 110))


@pytest.mark.parametrize("dims", [(), ["length", "new"], {"length": [2, 4], "new": []}])
def test_a_placeholder_grows_to_its_max_and_survives_errors(dims):
    context = history(padded_dims=dims).create_execution_context(strict=bool(dims))
    assert context.get_state("past").shape == (0,)
    with poisoned():
        assert [context.execute({"ids": ids})["sum"] for ids in ([0], [1, 2], [2])] == [1, 6, 9]
        with refused(ErrorCode.FAILED_EXECUTION, "index 7"):
            context.execute({"ids": [1, 7]})
        with pytest.raises(
            SameDiffError, match=r"'past' would grow past 6 along axis 0 \('length'\)"
        ):
            context.execute({"ids": [0, 0, 0]})
        assert context.get_state("past").tolist() == [1, 2, 3, 3]
        assert context.execute({"ids": [0]})["sum"] == 10
        assert context.execute({"ids": [1]})["sum"] == 12
    context.reset_state("past")
    assert context.execute({"ids": [1]})["sum"] == 2


@pytest.mark.parametrize("checks", [True, False])
@pytest.mark.parametrize("selects", [False, True])
@pytest.mark.parametrize("dims", [{"p": [2, 4, 8], "t": [2]}, {"p": [3]}, {"p": []}])
def test_state_moves_through_the_listed_sizes_whole(sd, dims, selects, checks, monkeypatch):
    compile_quickly_under(monkeypatch)
    past, new = sd.placeholder("past", ("p",)), sd.placeholder("new", ("t",))
    present = sd.array.concatenate([past, new[new > 0] if selects else new]).rename("y")
    profile = {past: [(0,), (0,), (11,)], new: [(1,), (1,), (4,)]}
    engine = sd.build_engine(
        present, [profile], padded_dims=dims, updates={past: present}, checks=checks
    )
    context = engine.create_execution_context()
    for start, end in itertools.pairwise([1, 5, 6, 9, 11]):
        assert context.execute({"new": np.arange(start, end)})["y"].tolist() == [*range(1, end)]
    with pytest.raises(SameDiffError, match="would grow past 11"):
        context.execute({"new": [11, 12]})
    assert context.execute({"new": [11]})["y"].tolist() == [*range(1, 12)]
    assert context.get_state(past).tolist() == [*range(1, 12)]


def test_a_failed_run_leaves_a_variable_as_it_was():
    context = counter().create_execution_context()
    context.execute({"i": 0})
    with refused(ErrorCode.FAILED_EXECUTION, "index 3"):
        context.execute({"i": 3})
    assert context.get_state("total") == 11


def test_state_may_be_fed_and_the_feed_is_not_used_up():
    context = history(padded_dims=["length", "new"]).create_execution_context(strict=True)
    past = jax.device_put(np.ones(2, "float32"))
    assert context.execute({"past": past, "ids": [2]})["sum"] == 5
    assert context.execute({"ids": [0]})["sum"] == 6 and past.sum() == 2


def test_the_tools_for_looking_inside_advance_the_state_once():
    engine = history(padded_dims={"length": [], "new": []})
    context, total = engine.create_execution_context(), np.zeros((), "float32")
    context.set_binding_dimensions("ids", (1,))
    context.execute_v2([None, np.zeros(1, "int32"), total])
    context.profiler = Profiler()
    context.execute({"ids": [1]})
    context.debug_sync = True
    context.execute({"ids": [2]})
    assert total == 1 and context.get_state("past").tolist() == [1, 2, 3]
    assert engine.compare({"ids": [1]})["sum"].max_abs == 0 and engine.device_memory_size >= 0


def test_state_that_grows_by_what_the_data_decides(sd):
    kept, x = sd.placeholder("kept", ("n",)), sd.placeholder("x", (3,))
    new = sd.array.concatenate([kept, x[x > 0]]).rename("new")
    engine = sd.build_engine(
        new, [{kept: [(0,), (0,), (4,)]}], padded_dims=["n"], updates={kept: new}
    )
    context = engine.create_execution_context(strict=True)
    assert context.execute({"x": [1, -1, 2]})["new"].tolist() == [1, 2]
    with pytest.raises(SameDiffError, match="would grow past 4"):
        context.execute({"x": [3, 4, 5]})
    assert context.execute({"x": [0, 6, 7]})["new"].tolist() == [1, 2, 6, 7]


@pytest.mark.parametrize(
    ("updates", "message"),
    [
        (lambda sd: {"v": sd["v"][:2]}, "cannot take the value"),
        (lambda sd: {"v": sd["v"].astype("int32")}, "cannot take the value"),
        (lambda sd: {"y": "v"}, "keys of updates are variables or placeholders"),
        (lambda sd: {"x": "y"}, "needs profiles"),
        (lambda sd: ["v"], "updates is a dict"),
    ],
)
def test_bad_updates(sd, updates, message):
    (sd.placeholder("x", ("n",)) + sd.var("v", np.ones(3)).sum()).rename("y")
    with pytest.raises(SameDiffError, match=message):
        sd.build_engine("y", updates=updates(sd))


ATTENTION = {"heads": 4, "key_heads": 2, "causal": True, "rotary": True, "name": "attention"}
ROOM = 256


def decoder(kind):
    """An engine that takes a few tokens at a time, and a function for all of them at once."""
    sd, whole = SameDiff(), SameDiff()
    x = sd.placeholder("x", (2, "new", 16))
    profile, positions = {x: [(2, n, 16) for n in (1, 1, 4)]}, None
    if kind == "appended":
        cache = [sd.placeholder(name, (2, "past", 2, 4)) for name in "kv"]
        profile |= {name: [(2, n, 2, 4) for n in (0, 0, ROOM)] for name in "kv"}
    else:
        cache = [sd.state(name, np.zeros((2, ROOM, 2, 4))) for name in "kv"]
        positions = sd.placeholder("start", (), "int32")
        if kind == "by row":
            positions = sd.array.broadcast_to(positions + sd.array.arange("new"), (2, "new"))
    y, new = sd.layers.multi_head_attention(x, cache=cache, positions=positions, **ATTENTION)
    dims = {"new": [1, 4]} | ({"past": []} if kind == "appended" else {})
    updates = dict(zip(cache, new, strict=True))
    engine = sd.build_engine(
        y.rename("y"), [profile], padded_dims=dims, updates=updates, tf32=False
    )
    reference = whole.layers.multi_head_attention(
        whole.placeholder("x", (2, None, 16)), **ATTENTION
    )
    for weight in (each for each in whole.variables() if each.trainable):
        weight.value = sd[weight.name].value
    return engine, lambda tokens: reference.eval({"x": tokens})


@pytest.mark.parametrize("kind", ["appended", "written", "by row"])
def test_decoding_equals_attention_over_the_whole_text(kind):
    (engine, whole), tokens = decoder(kind), normal(2, ROOM, 16)
    context, parts, start = engine.create_execution_context(strict=True), [], 0

    def step(start, x):
        return context.execute({"x": x} | ({} if kind == "appended" else {"start": start}))["y"]

    with xla_compiles() as compiles, poisoned():
        for count in [3, 1, 4, 2] * 25 + [3, 1]:
            parts.append(step(start, tokens[:, start : start + count]))
            start += count
        before = context.get_state("k")
        with pytest.raises(SameDiffError, match="axis 1"):
            step(start, tokens[:, :3])
        assert_array_equal(context.get_state("k"), before)
        parts.append(step(start, tokens[:, start:]))
    assert compiles == []
    assert_allclose(np.concatenate(parts, 1), whole(tokens), atol=2e-5)


@pytest.mark.parametrize("kind", ["appended", "written", "by row"])
def test_a_cache_is_written_in_place(kind):
    engine, _ = decoder(kind)
    for variant in engine._router.variants():
        code = variant.executable.xla
        assert code.memory_analysis().alias_size_in_bytes == 2 * 2 * ROOM * 2 * 4 * 4
        main = code.as_text().partition("\nENTRY")[2]
        assert not re.findall(rf"f32\[2,{ROOM},2,4\]\S* copy\(", main)


def test_an_offset_and_lengths_are_masks(sd):
    q, k, v = normal(2, 3, 2, 4), normal(2, 7, 1, 4), normal(2, 7, 1, 4, seed=1)
    offset, lengths, bias = np.array([4, 1]), np.array([6, 3]), normal(2, 1, 3, 7)
    seen = (
        np.arange(7) <= np.minimum(np.arange(3) + offset[:, None], lengths[:, None] - 1)[..., None]
    )
    scores = np.where(seen[:, None], np.einsum("bthd,bsd->bhts", q, k[:, :, 0]) / 2 + bias, -np.inf)
    expected = np.einsum("bhts,bsd->bthd", jax.nn.softmax(scores), v[:, :, 0])
    y = sd.nn.dot_product_attention(q, k, v, bias, True, query_offset=offset, key_lengths=lengths)
    assert_allclose(y.eval(), expected, atol=1e-6)
    with pytest.raises(SameDiffError, match="causal=True"):
        sd.nn.dot_product_attention(q, k, v, query_offset=1)


def test_queued_runs_go_on_from_the_old_state_after_one_that_fails():
    context = counter().create_execution_context()
    first, failing, last = (context.enqueue({"i": i}) for i in (0, 7, 2))
    assert (first.result()["before"], last.result()["before"]) == (10, 11)
    with pytest.raises(SameDiffError, match="7"):
        failing.result()
    assert context.get_state("total") == 14


@pytest.mark.parametrize("reads_the_cache", [False, True])
def test_a_failed_check_leaves_a_cache_as_it_was(sd, reads_the_cache):
    """A check that can be made first holds the write back, and any other undoes it."""
    cache, entry = sd.state("cache", np.int32([0, 1, 0])), sd.placeholder("entry", (1,), "int32")
    written = sd.array.dynamic_update_slice(cache, entry, sd.placeholder("place", (1,), "int32"))
    found = sd.array.take(sd.constant([5.0, 6, 7]), written if reads_the_cache else entry)
    engine = sd.build_engine(found.rename("found"), updates={cache: written})
    context = engine.create_execution_context()
    assert context.execute({"entry": [2], "place": [0]})["found"][0] == 7
    for entry, place in ((9, 2), (1, 3)):
        with pytest.raises(SameDiffError):
            context.execute({"entry": [entry], "place": [place]})
        assert context.get_state("cache").tolist() == [2, 1, 0]
    ops = sorted_ops(engine._router.variants()[0].compilation.outputs)
    assert [op.op_name for op in ops].count("dynamic_update_slice") == 1 + reads_the_cache
