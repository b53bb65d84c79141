"""Attention in drawn spellings: each is fused or reported, and keeps its values and gradients."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from samediff import CompilerOptions, SameDiff
from samediff.compiler.options import PASS_NAMES
from tests.compiler.support import (
    check_against_no_passes,
    compilation,
    normal,
    optimised_ops,
    relative_error,
    trained_gradients,
)
from tests.targets import compiling_for, flash_target

BATCH, HEADS, SIZE = 2, 4, 16


def weight(sd, *shape):
    number = len(sd.variables())
    return sd.var(f"w{number}", normal(*shape, seed=number) / shape[0] ** 0.5)


def projections(sd, x, style):
    """Queries, keys and values as [batch, heads, length, size]."""
    length, width = x.shape[1], HEADS * SIZE

    def heads_first(y):
        return y.reshape(BATCH, length, -1, SIZE).transpose(0, 2, 1, 3)

    if style == "packed":
        packed = (x @ weight(sd, 8, 3 * width)).reshape(BATCH, length, 3, HEADS, SIZE)
        return sd.array.unstack(packed.transpose(2, 0, 3, 1, 4))
    if style == "packed by head":
        packed = (x @ weight(sd, 8, 3 * width)).reshape(BATCH, length, HEADS, 3 * SIZE)
        return [packed.transpose(0, 2, 1, 3)[..., i * SIZE : (i + 1) * SIZE] for i in range(3)]
    groups = {"apart": HEADS, "one key head": 1}.get(style, 2)
    q, k, v = (heads_first(x @ weight(sd, 8, n * SIZE)) for n in (HEADS, groups, groups))

    def repeated(y, axis):
        spread = sd.array.broadcast_to(sd.array.expand_dims(y, axis), (BATCH, 2, 2, length, SIZE))
        return spread.reshape(BATCH, HEADS, length, SIZE)

    # Tiled heads are no groups, though they look much the same.
    axes = {"grouped": (2, 2), "tiled": (1, 1), "grouped keys, tiled values": (2, 1)}.get(style)
    return (q, k, v) if axes is None else (q, repeated(k, axes[0]), repeated(v, axes[1]))


PROJECTIONS = [
    "apart", "packed", "packed by head", "one key head", "grouped", "tiled",
    "grouped keys, tiled values",
]  # fmt: skip
PRODUCTS = {
    "transposed": lambda sd, q, k: q @ k.transpose(0, 1, 3, 2),
    "both scaled": lambda sd, q, k: (q * 0.7) @ (k.transpose(0, 1, 3, 2) * 0.7),
    "through 3 axes": lambda sd, q, k: (
        q @ k.reshape(-1, *k.shape[2:]).transpose(0, 2, 1).reshape(*k.shape[:2], SIZE, -1)
    ),
    "turned afterwards": lambda sd, q, k: (k @ q.transpose(0, 1, 3, 2)).transpose(0, 1, 3, 2),
    "keys first": lambda sd, q, k: sd.linalg.einsum(
        "bhsd,bhtd->bhts", sd.array.broadcast_to(k, q.shape), q
    ),
}


def masked_by(condition, fill):
    def select(sd, s, masks):
        return sd.array.where(masks[condition], s, fill)

    def hide(sd, s, masks):
        return sd.array.where(~masks[condition], fill, s)

    def add(sd, s, masks):
        return sd.array.where(masks[condition], 0.0, fill) + s

    return {f"{how.__name__} {condition} {fill}": how for how in (select, hide, add)}


def in_windows(sd, s, masks):
    windows = s.reshape(1, BATCH, *s.shape[1:]) + normal(BATCH, 1, *s.shape[2:])
    return windows.reshape(s.shape)


ON_SCORES = {
    "scale": lambda sd, s, masks: s / 3,
    "bias": lambda sd, s, masks: s + sd.constant(normal(HEADS, *s.shape[2:])),
    "learned bias": lambda sd, s, masks: s - weight(sd, *s.shape[2:]),
    "in windows": in_windows,
    **{
        name: step
        for condition in ("causal", "padding", "holes")
        for fill in (-np.inf, float(np.finfo("float32").min) / 8, -1e4, 0.5)
        for name, step in masked_by(condition, fill).items()
    },
}
ON_WEIGHTS = {
    "guard": lambda sd, p, masks: sd.array.where(sd.math.isnan(p), 0, p),
    "dropout": lambda sd, p, masks: sd.nn.dropout(p, 0.3, training=True),
    "head mask": lambda sd, p, masks: p * normal(HEADS, 1, 1),
    "zero holes": lambda sd, p, masks: sd.array.where(~masks["holes"], 0, p),
    "spare the rest": lambda sd, p, masks: sd.array.where(masks["holes"], p, 0),
    "times holes": lambda sd, p, masks: p * masks["holes"].astype(p.dtype),
    "zero rows": lambda sd, p, masks: sd.array.where(masks["holes"][..., :1], 0, p),
}
# What is put in, and where; and a part of the reason that is given.
NEAR_MISSES = {
    "capped": ("scores", lambda sd, s: sd.math.tanh(s), "tanh node"),
    "transposed scores": ("scores", lambda sd, s: (s / 2).transpose(0, 1, 3, 2), "transpose node"),
    "scaled by key": ("scores", lambda sd, s: s * normal(s.shape[-1]), "key by key"),
    "rows regrouped": ("scores", lambda sd, s: s.reshape(BATCH, HEADS, 1, -1) + 1, "row for each"),
    "squared weights": ("weights", lambda sd, p: p**3, "integer_power node"),
    "wrong guard": ("weights", lambda sd, p: sd.array.where(sd.math.isnan(p), 1, p), "where node"),
    "over queries": ("softmax", None, "axis 2"),
    "weights read": ("result", None, "is also read by"),
}


def spelled(sd, spelling, miss=None):
    length, projection, product, on_scores, on_weights = spelling
    place, change, _ = NEAR_MISSES.get(miss, (None, None, None))
    padding = sd.placeholder("padding", (BATCH, length), bool)
    masks = {
        "causal": sd.constant(np.tri(length, dtype=bool)),
        "padding": padding[:, None, None, :],
        "holes": sd.placeholder("holes", (BATCH, 1, length, length), bool),
    }
    q, k, v = projections(sd, weight(sd, BATCH, length, 8), projection)
    s = PRODUCTS[product](sd, q, k)
    for name in on_scores:
        s = ON_SCORES[name](sd, s, masks)
    s = change(sd, s).reshape(s.shape) if place == "scores" else s
    p = sd.nn.softmax(s, 2 if place == "softmax" else -1).rename("softmax")
    p = change(sd, p) if place == "weights" else p
    for name in on_weights:
        p = ON_WEIGHTS[name](sd, p, masks)
    y = p @ v
    feeds = {"padding": normal(BATCH, length) > -0.3, "holes": normal(BATCH, 1, length, length) > 0}
    feeds["padding"][1] = feeds["holes"][0, 0, 2] = False  # queries that see no key
    sd._next_evaluation = lambda: 0
    return y + p.max() if place == "result" else y, feeds


SPELLINGS = st.tuples(
    st.integers(5, 8),
    st.sampled_from(PROJECTIONS),
    st.sampled_from(list(PRODUCTS)),
    st.lists(st.sampled_from(list(ON_SCORES)), max_size=3),
    st.lists(st.sampled_from(list(ON_WEIGHTS)), max_size=2),
)


@settings(max_examples=max(30, settings.default.max_examples))
@given(SPELLINGS)
def test_every_spelling_is_fused(spelling):
    sd = SameDiff(dtype="float64")
    y, feeds = spelled(sd, spelling)
    check_against_no_passes(y, feeds)
    (attention,) = (
        op for op in optimised_ops([y], feeds) if op.op_name in ("attention", "softmax")
    )
    assert attention.op_name == "attention"
    assert attention.args[1].shape[2] == {"grouped": 2, "one key head": 1}.get(spelling[1], HEADS)
    assert not compilation([y], feeds).job.misses


@pytest.mark.parametrize("again", ["spare the rest", "times holes"])
@pytest.mark.parametrize(("fill", "is_cheap"), [(float(np.finfo("f").min) / 8, True), (0.5, False)])
def test_a_mask_that_is_applied_again_only_silences_blind_queries(again, fill, is_cheap):
    spelling = 5, "apart", "transposed", ["scale", f"select holes {fill}"], [again]
    y, feeds = spelled(SameDiff(dtype="float64"), spelling)
    check_against_no_passes(y, feeds)
    (attention,) = (op for op in optimised_ops([y], feeds) if op.op_name == "attention")
    assert ("factors" not in attention.extras) == is_cheap


@pytest.mark.parametrize("miss", NEAR_MISSES)
@settings(max_examples=max(1, settings.default.max_examples // 8))
@given(SPELLINGS)
@example((5, "grouped", "transposed", ["in windows"], []))
def test_a_near_miss_is_left_alone_and_reported(miss, spelling):
    sd = SameDiff(dtype="float64")
    y, feeds = spelled(sd, spelling, miss)
    check_against_no_passes(y, feeds)
    ((node, reason),) = compilation([y], feeds).job.misses
    assert node == "softmax"
    assert NEAR_MISSES[miss][2] in reason


@settings(max_examples=max(20, settings.default.max_examples))
@given(SPELLINGS, st.booleans())
@example((5, "apart", "transposed", ["bias", "add holes -10000.0"], []), False)
def test_every_spelling_stays_near_float32_on_kernels(spelling, uses_our_kernel):
    sd = SameDiff()
    y, feeds = spelled(sd, (*spelling[:4], [each for each in spelling[4] if each != "dropout"]))
    sd.compiler_options = CompilerOptions(disabled_passes=PASS_NAMES)
    exact = y.eval(feeds)
    sd.compiler_options = CompilerOptions(
        disabled_passes=["short_attention"] * (not uses_our_kernel)
    )
    with compiling_for(flash_target()):
        engine = sd.build_engine([y], precision="float16")
    inputs = {each.name: feeds[each.name] for each in engine.bindings if each.is_input}
    assert relative_error(engine.create_execution_context().execute(inputs)[y.name], exact) < 1e-2


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [
        ((3, 4), (5, 4), (5, 6)),
        ((1, 3, 4), (2, 5, 4), (2, 5, 6)),
        ((2, 3, 4), (5, 4), (1, 5, 6)),
        ((2, 2, 3, 3, 4), (2, 2, 1, 5, 4), (2, 2, 1, 5, 4)),
        ((2, 1, 1, 1), (2, 1, 1, 1), (2, 1, 1, 1)),
    ],
)
def test_any_rank_and_broadcast(q, k, v):
    sd = SameDiff(dtype="float64")
    q, k, v = (weight(sd, *shape) for shape in (q, k, v))
    y = (
        sd.nn.softmax(q @ sd.array.swapaxes(k, -1, -2) * weight(sd, 1) + weight(sd, k.shape[-2]))
        @ v
    )
    check_against_no_passes(y, {})
    assert "softmax" not in [op.op_name for op in optimised_ops([y])]


def test_an_engine_fuses_for_the_shapes_that_come(sd):
    q, k = (sd.placeholder(name, (None, None, 4)) for name in "qk")
    y = sd.nn.softmax(q @ k.transpose(0, 2, 1)) @ k
    engine, feeds = sd.build_engine([y]), {"q": normal(1, 3, 4), "k": normal(2, 5, 4)}
    powers = np.exp(feeds["q"] @ feeds["k"].mT)
    exact = powers / powers.sum(-1, keepdims=True) @ feeds["k"]
    assert relative_error(engine.create_execution_context().execute(feeds)[y.name], exact) < 1e-5
    assert "1 × attention" in engine.inspect({"q": (1, 3, 4), "k": (2, 5, 4)}).summary


def test_a_select_keeps_a_hidden_key_out_whatever_it_holds(sd):
    q, v = weight(sd, 1, 3, 4), weight(sd, 1, 3, 4)
    k = sd.var("k", normal(1, 4, 3) * [1, np.nan, 1e30])
    y = sd.nn.softmax(sd.array.where(np.array([True, False, False]), q @ k, -1e4)) @ v
    np.testing.assert_allclose(y.eval(), v.value[:, [0, 0, 0]], rtol=1e-6)


def test_a_long_run_of_factors_is_searched_quickly(sd):
    x = s = weight(sd, 2, 3, 3)
    for _ in range(1200):
        s = s * 1.0001
    y = sd.nn.softmax(s) @ x / sd.math.sqrt(s * s)
    assert np.isfinite(y.eval()).all()


def test_the_inspector_begins_with_what_was_fused_and_what_was_not(sd):
    x = sd.placeholder("x", (2, 3, 600, 16))
    scores = x @ x.transpose(0, 1, 3, 2)
    capped = sd.nn.softmax(sd.math.tanh(scores * 2).rename("cap")).rename("weights") @ x
    y = (
        sd.nn.softmax(
            sd.array.where(np.tri(600, dtype=bool), capped @ x.transpose(0, 1, 3, 2), -np.inf)
        )
        @ x
    )
    with compiling_for(flash_target()):
        text = str(sd.build_engine([sd.nn.layer_norm(y)], precision="float16").inspect())
    assert text.splitlines()[:5] == [
        "Fused: 1 × attention, 1 × norm.",
        "1 × norm or sum runs on a kernel generated for the rows.",
        "1 × attention runs on cuDNN (causal).",
        "  Not on our kernel for short attention: the attention is too large for it.",
        "Not fused as attention: the softmax 'weights', as the tanh node 'cap' stands between the "
        "first product and the softmax.",
    ]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_plain_lowering_in_16_bits_stays_near_float64(dtype):
    def run(dtype):
        spelling = 7, "grouped", "both scaled", ["learned bias", "add causal -inf"], ["dropout"]
        return trained_gradients(*spelled(SameDiff(dtype=dtype), spelling))

    errors = map(relative_error, run(dtype), run("float64"))
    assert max(errors) < 6 * float(ml_dtypes.finfo(dtype).eps)
