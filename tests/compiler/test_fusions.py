"""Each formula is fused in its spellings, near misses are not, and values and gradients stay."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samediff import DynamicCustomOp, SameDiff
from samediff.compiler.fusions.views import View
from samediff.graph import registry
from samediff.graph.context import deriving
from samediff.graph.known import known_value
from tests.compiler.support import check_against_no_passes, normal, op_names, relative_error
from tests.compiler.test_passes import spelled_layer_norm, weight


@pytest.fixture
def sd():
    return SameDiff(dtype="float64")


def fused_ops(y):
    check_against_no_passes(y, {})
    return op_names([y])


GELUS = [
    ("gelu_erf", lambda m, x: 0.5 * x * (1 + m.erf(x * math.sqrt(0.5)))),
    ("gelu_erf", lambda m, x: x * (m.erf(x / math.sqrt(2)) + 1) * 0.5),
    ("gelu_erf", lambda m, x: (m.erf(x / math.sqrt(2)) * 0.5 + 0.5) * x),
    (
        "gelu_tanh",
        lambda m, x: 0.5 * x * (1 + m.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
    ),
    ("gelu_erf", lambda m, x: 0.5 * x * m.erfc(-x * math.sqrt(0.5))),
    (None, lambda m, x: 0.5 * x * m.erfc(x * math.sqrt(0.5))),
    ("gelu_erf", lambda m, x: 0.5 * (x + x * m.erf(x / math.sqrt(2)))),
    (
        "gelu_tanh",
        lambda m, x: x / 2 * (1 + m.tanh(x * (2 / math.pi) ** 0.5 * (1 + 0.044715 * x * x))),
    ),
    (None, lambda m, x: 0.5 * x * (1 + m.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**2)))),
    (None, lambda m, x: x * (0.5 * (1 + m.erf(x / math.sqrt(2))) + 1e-8)),
    (None, lambda m, x: 0.5 * x * (1 + m.erf(x / 1.41))),
    (None, lambda m, x: 0.5 * x * (1 + m.erf(m.sin(x) / math.sqrt(2)))),
]


@pytest.mark.parametrize(("fused", "formula"), GELUS)
def test_gelu(sd, fused, formula):
    names = fused_ops(formula(sd.math, 2 * weight(sd, 7)))
    assert [name for name in names if "gelu" in name] == [fused] * bool(fused)


def by_moments(sd, numerator, v, axis=1):
    variance = (v * v).mean(1, True) - v.mean(axis, True) ** 2
    return numerator * sd.math.rsqrt(sd.math.maximum(variance, 0) + 1e-3)


NORMS = [
    (True, lambda sd, x: by_moments(sd, x - x.mean(1, True), x)),
    (True, lambda sd, x: by_moments(sd, x - x.mean(1, True), x - x.mean(1, True))),
    (False, lambda sd, x: by_moments(sd, x - x.mean(1, True), x, 0)),
    (False, lambda sd, x: by_moments(sd, x - x.mean(1, True), x * 2)),
    (False, lambda sd, x: by_moments(sd, x, x)),
    (True, spelled_layer_norm),
    (True, lambda sd, x: x * sd.math.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)),
    (
        True,
        lambda sd, x: (x - x.mean(1, True)) / sd.math.sqrt(sd.math.var(x, 1, keepdims=True) + 1),
    ),
    (False, lambda sd, x: (x - x.mean(1, True)) / sd.math.sqrt(sd.math.var(x, 1, 1, True) + 1)),
    (
        True,
        lambda sd, x: (x - x.mean(1, True)) * (sd.math.rsqrt(sd.math.var(x, 1, 0, True)) * x[0]),
    ),
    (False, lambda sd, x: x / sd.math.sqrt((x**4).mean(-1, keepdims=True))),
    (False, lambda sd, x: x / sd.math.sqrt((x**2).mean(-1))),
    (False, lambda sd, x: x / sd.math.sqrt((x**2).sum(-1, keepdims=True))),
    (False, lambda sd, x: x * (np.ones((1, 1, 1)) / sd.math.sqrt((x * x).mean(1, True)))),
    (
        True,
        lambda sd, x: (
            (x - x.mean(0, True)) / sd.math.sqrt(((x - x.mean(0, True)) ** 2).mean(1, True))
        ),
    ),
]


@pytest.mark.parametrize(("fuses", "formula"), NORMS)
def test_norms(sd, fuses, formula):
    assert ("normalize" in fused_ops(formula(sd, weight(sd, 4, 4)))) == fuses


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("fused", "formula"), [each for each in GELUS if each[0]])
def test_gelu_with_constants_rounded_to_16_bits(dtype, fused, formula):
    low, exact = (formula(sd.math, weight(sd, 64)) for sd in (SameDiff(dtype=dtype), SameDiff()))
    assert fused in op_names([low])
    assert relative_error(low.eval(), exact.eval()) < 1e-2


def test_constants_of_16_bits_are_not_good_enough_for_float32():
    sd = SameDiff()
    x = weight(sd, 7).astype("float16").astype("float32")
    assert "gelu_erf" not in op_names([0.5 * x * (1 + sd.math.erf(x / 1.4140625))])


def test_a_norm_whose_statistics_are_cast():
    sd = SameDiff(dtype="float16")
    x = sd.var("x", normal(4, 24) * 300)
    y = x * sd.math.rsqrt((x.astype("float32") ** 2).mean(-1, True) + 1e-6).astype("float16")
    assert "normalize" in op_names([y])
    exact = x.value / np.sqrt((x.value.astype(float) ** 2).mean(-1, keepdims=True))
    assert relative_error(y.eval(), exact) < 1e-3


GATES = [
    ({"silu"}, lambda nn, x, z: nn.sigmoid(x) * x),
    ({"gated"}, lambda nn, x, z: z * (x * nn.sigmoid(x))),
    ({"gated"}, lambda nn, x, z: nn.gelu_tanh(x) * z),
    ({"gated"}, lambda nn, x, z: nn.gelu_erf(x) * x),
    (set(), lambda nn, x, z: nn.sigmoid(x) * z),
    (set(), lambda nn, x, z: nn.sigmoid(1.702 * x) * x),
    ({"silu"}, lambda nn, x, z: nn.swish(x) * z[0]),
    ({"silu"}, lambda nn, x, z: nn.swish(x) * z + nn.swish(x)),
]


@pytest.mark.parametrize(("fused", "formula"), GATES)
def test_gates(sd, fused, formula):
    y = formula(sd.nn, weight(sd, 3, 4), weight(sd, 3, 4))
    assert {"silu", "gated"} & {*fused_ops(y)} == fused


def turned(sd, first, second, axis=-1):
    return sd.array.concatenate([-second, first], axis)


def in_pairs(sd, first, second):
    return sd.array.stack([-second, first], -1).reshape(*first.shape[:-1], -1)


ROTARIES = [
    (True, lambda sd, x, z: turned(sd, x[..., :2], x[..., 2:])),
    (True, lambda sd, x, z: turned(sd, *sd.array.split(x, 2, -1))),
    (True, lambda sd, x, z: in_pairs(sd, x[..., ::2], x[..., 1::2])),
    (False, lambda sd, x, z: turned(sd, x[..., 2:], x[..., :2])),
    (False, lambda sd, x, z: turned(sd, x[..., :1], x[..., 1:])),
    (False, lambda sd, x, z: turned(sd, x[..., ::2], x[..., 1::2])),
    (False, lambda sd, x, z: turned(sd, x[..., :2], z[..., 2:])),
    (False, lambda sd, x, z: turned(sd, z[..., :2], z[..., 2:])),
    (False, lambda sd, x, z: turned(sd, x[..., :2, :], x[..., 2:, :], -2)),
    (False, lambda sd, x, z: in_pairs(sd, x[..., :2], x[..., 2:])),
]


@pytest.mark.parametrize(("fuses", "turn"), ROTARIES)
def test_rotary_with_whole_tables(sd, fuses, turn):
    x, z = (weight(sd, 2, 4, 3, 4).transpose(0, 2, 1, 3) for _ in "xz")
    y = x * weight(sd, 4, 4) + turn(sd, x, z) * weight(sd, 2, 1, 4, 4)
    assert ("rotary" in fused_ops(y)) == fuses


@pytest.mark.parametrize("interleaved", [False, True])
def test_our_own_rotary_embedding(sd, interleaved):
    assert "rotary" in fused_ops(
        sd.nn.rotary_embedding(weight(sd, 2, 3, 2, 6), interleaved=interleaved)
    )


@settings(max_examples=max(150, settings.default.max_examples))
@given(st.data())
def test_a_view_holds_the_elements_of_its_steps(data):
    def divided(count):
        return data.draw(st.sampled_from([n for n in range(1, count + 1) if not count % n]))

    sd = SameDiff()
    x = sd.constant(np.arange(48).reshape(2, 4, 6))
    for kind in data.draw(st.lists(st.sampled_from("rtsibp"), max_size=5)):
        axis, count = data.draw(st.integers(0, x.ndim - 1)), math.prod(x.shape)
        place = data.draw(st.integers(-x.shape[axis], x.shape[axis] - 1))
        if kind == "r":
            x = x.reshape(first := divided(count), divided(count // first), -1)
        elif kind == "t":
            x = x.transpose(*data.draw(st.permutations(range(x.ndim))))
        elif kind == "p":
            x = data.draw(st.sampled_from(sd.array.split(x, divided(x.shape[axis]), axis)))
        elif kind == "b":
            x = sd.array.expand_dims(x, axis)
            x = sd.array.broadcast_to(x, (*x.shape[:axis], 2, *x.shape[axis + 1 :]))
        else:
            part = slice(place, None, data.draw(st.sampled_from([1, 2, 3, -1])))
            x = x[(*[slice(None)] * axis, part if kind == "s" else place, None)]
    with deriving(sd, "view"):
        np.testing.assert_array_equal(known_value(View.behind(x).build()), known_value(x))


def test_a_users_op_is_not_taken_for_ours_by_its_name(sd, monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry.registered_ops()))

    class Scaled(DynamicCustomOp):
        op_name = "silu"
        factor: float

        def lower(self, x):
            return x * self.factor

    x = weight(sd, 3)
    np.testing.assert_allclose((Scaled.of(x, factor=3.0) * x).eval(), 3 * x.value**2)
