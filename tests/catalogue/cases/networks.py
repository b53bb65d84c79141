import dataclasses
import functools

import numpy as np
import scipy.special
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from samediff.testing import RandomArray
from tests.catalogue.kit import (
    INTEGER_DTYPES,
    axes_of,
    booleans,
    broadcasting,
    case,
    floats,
    in_torch,
    integers,
    one_of,
    shapes,
    sizes,
    stretchable_to,
    with_axis,
)

wide = floats(-7, 7)
for name, reference in {
    "relu": F.relu,
    "relu6": F.relu6,
    "sigmoid": F.sigmoid,
    "log_sigmoid": F.logsigmoid,
    "softsign": F.softsign,
    "swish": F.silu,
    "mish": F.mish,
    "hard_swish": F.hardswish,
    "gelu_erf": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "selu": F.selu,
}.items():
    case(f"nn.{name}", in_torch(reference), wide)

alphas, betas = one_of(0.25, 1.0, 1.5), one_of(0.5, 1.0, 2.0)
case("nn.leaky_relu", in_torch(F.leaky_relu), st.tuples(wide, alphas))
case("nn.elu", in_torch(F.elu), st.tuples(wide, alphas))
case("nn.thresholded_relu", lambda x, a: x * (x > a), st.tuples(wide, alphas))
case(
    "nn.prelu",
    lambda x, a: np.maximum(x, 0) + a * np.minimum(x, 0),
    broadcasting(RandomArray, RandomArray),
)
FORMULAS = {
    "softplus": lambda x, a, b: a * np.logaddexp(0, b * x),
    "hard_sigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "scaled_tanh": lambda x, a, b: a * np.tanh(b * x),
}
for name, formula in FORMULAS.items():
    case(f"nn.{name}", formula, st.tuples(floats(-3, 3), alphas, betas))
FORMULAS |= {
    "clip": lambda x, a, b: np.maximum(a, np.minimum(b, x)),
    "tanh": lambda x, a, b: np.tanh(x),
}
case(
    "nn.activation",
    lambda x, kind, a, b: FORMULAS[kind](x, a, b),
    st.tuples(floats(), one_of(*FORMULAS), alphas, betas),
)


def rational_tanh(x):
    y = 2 * x / 3
    return 1.7159 * np.sign(y) * (1 - 1 / (1 + abs(y) + y**2 + 1.41645 * y**4))


case("nn.rational_tanh", rational_tanh, wide)
for name in ("softmax", "log_softmax"):
    case(f"nn.{name}", in_torch(getattr(F, name)), with_axis(floats(-5, 5, min_rank=1)))


@case("nn.linear", lambda x, kernel, bias: x @ kernel + (0 if bias is None else bias))
def _(draw):
    x, units = draw(floats(min_rank=1)), draw(sizes())
    return x, RandomArray((x.shape[-1], units)), draw(one_of(RandomArray((units,)), None))


def fully_connected(x, kernel, bias):
    return in_torch(lambda x, *weights: F.linear(x.flatten(-3), *weights))(x, kernel, bias)[
        ..., None, None
    ]


@case("nn.fully_connected", fully_connected)
def _(draw):
    x, units = draw(floats(min_rank=3, max_rank=4)), draw(sizes())
    return x, RandomArray((units, np.prod(x.shape[-3:])), -1, 1), RandomArray((units,))


@case("nn.embedding_lookup", lambda table, ids: table[ids])
def _(draw):
    table = draw(floats(min_rank=2, max_rank=2, least=1))
    return table, integers(draw(shapes()), 0, table.shape[0] - 1, draw(one_of(*INTEGER_DTYPES)))


def dropped_and_restored(sd, x, rate):
    y = sd.nn.dropout(x, rate)
    return sd.array.where(y == 0, x, y * (1 - rate))


case(
    "nn.dropout",
    lambda x, rate: x,
    st.tuples(floats(), one_of(0.5, 0.1, 0.0)),
    dropped_and_restored,
    training=True,
)

epsilons = one_of(1e-2, 1e-5)


def spread_out(noise):
    """Values that are never all close together, where a norm's gradient would be huge."""
    return 0.1 * noise + np.indices(noise.shape).sum(0) % 2


def features(**options):
    return shapes(least=1, **options).map(lambda shape: RandomArray(shape, transform=spread_out))


def standardised(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


@case("nn.layer_norm", lambda x, scale, offset, *rest: standardised(x, *rest) * scale + offset)
def _(draw):
    x = draw(features(min_rank=1))
    scale, offset = (RandomArray(draw(stretchable_to(x.shape))) for _ in range(2))
    return x, scale, offset, draw(axes_of(x)), draw(epsilons)


@case("nn.rms_norm", in_torch(lambda x, scale, axis, eps: F.rms_norm(x, scale.shape, scale, eps)))
def _(draw):
    x = draw(floats(0.3, 2, min_rank=1))
    count = draw(st.integers(1, len(x.shape)))
    return x, RandomArray(x.shape[-count:]), tuple(range(-count, 0)), draw(epsilons)


@case("nn.group_norm", in_torch(torch.group_norm))
def _(draw):
    groups = draw(one_of(2, 1, 3))
    vector = RandomArray((groups * draw(one_of(2, 3)),))
    shape = (draw(sizes()), *vector.shape, *draw(shapes(max_rank=2, least=1)))
    return RandomArray(shape, transform=spread_out), groups, vector, vector, draw(epsilons)


@case("nn.instance_norm", in_torch(lambda x, *rest: torch.group_norm(x, x.shape[1], *rest)))
def _(draw):
    shape = (draw(sizes()), draw(sizes(1)), *draw(shapes(min_rank=1, least=2)))
    vector = RandomArray(shape[1:2])
    return RandomArray(shape, transform=spread_out), vector, vector, draw(epsilons)


def batch_norm(x, mean, variance, scale, offset, axis, epsilon):
    y = (np.moveaxis(x, axis, -1) - mean) / np.sqrt(variance + epsilon) * scale + offset
    return np.moveaxis(y, -1, axis)


@case("nn.batch_norm", batch_norm)
def _(draw):
    x, axis = draw(with_axis(floats(min_rank=1)))
    vector = RandomArray((x.shape[axis],))
    return x, vector, RandomArray(vector.shape, 0.3, 2), vector, vector, axis, draw(epsilons)


case(
    "layers.batch_norm",
    lambda x: standardised(x, (0, *range(2, x.ndim)), 1e-5),
    features(min_rank=2).map(lambda x: dataclasses.replace(x, known_axes=[1])),
    training=True,
)


def rotated(x, positions, base, interleaved):
    half = x.shape[-1] // 2
    steps = np.arange(x.shape[-3]) if positions is None else positions
    turns = np.exp(1j * steps[..., None, None] / base ** (np.arange(half) / half))
    if interleaved:
        return (np.ascontiguousarray(x).view(complex) * turns).view(float)
    z = (x[..., :half] + 1j * x[..., half:]) * turns
    return np.concatenate([z.real, z.imag], -1)


@case("nn.rotary_embedding", rotated)
def _(draw):
    shape = (*draw(shapes(min_rank=2)), 2 * draw(sizes(1)))
    positions = draw(one_of(None, integers(draw(stretchable_to(shape[:-2])), 0, 500)))
    return (
        RandomArray(shape, known_axes=[-1]),
        positions,
        draw(one_of(1e4, 50.0)),
        draw(st.booleans()),
    )


def attention(query, key, value, mask, causal):
    key, value = (x.repeat(query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = np.einsum("bthd,bshd->bhts", query, key) / np.sqrt(query.shape[-1])
    if mask is not None:
        scores = scores + (np.log(mask.astype(float)) if mask.dtype == bool else mask)
    if causal:
        scores = scores + np.log(np.tri(*scores.shape[2:]))
    return np.einsum("bhts,bshd->bthd", np.nan_to_num(scipy.special.softmax(scores, -1)), value)


@case("nn.dot_product_attention", attention)
def _(draw):
    batch, queries, keys, size = draw(sizes()), draw(sizes()), draw(sizes(1)), draw(sizes(1))
    groups = draw(one_of(2, 1))
    heads = groups * draw(one_of(2, 1))
    query = RandomArray((batch, queries, heads, size), known_axes=[-1])
    key, value = (RandomArray((batch, keys, groups, n)) for n in (size, draw(sizes(1))))
    shape = draw(stretchable_to((batch, heads, queries, keys)))
    return (
        query,
        key,
        value,
        draw(one_of(booleans(shape), None, RandomArray(shape))),
        draw(st.booleans()),
    )
