"""Loops, branches, recurrent networks and gradient control, with one small case each."""

import numpy as np
import scipy.special
import torch
from hypothesis import strategies as st

from samediff import DynamicCustomOp
from samediff.ops.array.ranks import WithRank
from samediff.testing import RandomArray
from tests.catalogue.kit import (
    booleans,
    case,
    floats,
    in_torch,
    integers,
    one_of,
    public,
    shapes,
    sizes,
)

vectors = floats(min_rank=1, max_rank=1, least=1)
sequences = st.tuples(sizes(1), sizes(1)).map(lambda s: (RandomArray(s[1:]), RandomArray(s)))


def recurrence(h, xs):
    states = [h := np.tanh(h * x) for x in xs]
    return h, np.stack(states)


def wired(sd, h, xs):
    loop = sd.add_loop()
    loop.add_trip_limit(sd.array.size(xs, 0), "count")
    state = loop.add_recurrence(h)
    state.set_next(following := sd.math.tanh(state.output * loop.add_iterator(xs)))
    return loop.add_loop_output(state.output, "last_value"), loop.add_loop_output(
        following, "concatenate"
    )


def doubled_until(x, limit=None):
    while (x * x).sum() < 50:
        x = x * 1.5
    return x


def doubling(sd, x, limit):
    return sd.while_loop(lambda x: (x * x).sum() < 50, lambda x: x * 1.5, x, limit)


def halvings(sd, x):
    loop = sd.add_loop()
    state = loop.add_recurrence(x)
    loop.add_trip_limit(state.output > 1, "while")
    state.set_next(state.output // 2)
    return loop.add_loop_output(state.output, "concatenate", length=8)


positive = floats(0.5, 2, min_rank=1, max_rank=1, least=1)
case(
    "scan",
    recurrence,
    sequences,
    lambda sd, h, xs: sd.scan(lambda h, x: (sd.math.tanh(h * x),) * 2, h, xs),
)
case("add_loop", recurrence, sequences, wired)
case("while_loop-bounded", doubled_until, st.tuples(positive, st.just(8)), doubling)
case("while_loop-unbounded", doubled_until, st.tuples(positive, st.none()), doubling, order=0)
case(
    "add_loop-unbounded",
    lambda x: np.array([x >> k if x >> k > 1 else 0 for k in range(8)]),
    st.just(integers((), 0, 255)),
    halvings,
)
case(
    "cond",
    lambda flag, x: np.sin(np.exp(x)) if flag else x**3,
    st.tuples(st.just(booleans(())), floats(-1, 1)),
    lambda sd, flag, x: sd.cond(flag, lambda: sd.math.sin(sd.math.exp(x)), lambda: x**3),
)
case(
    "gradient.checkpoint",
    lambda x: np.sin(x * x),
    floats(),
    lambda sd, x: sd.gradient.checkpoint(lambda x: sd.math.sin(x * x), x),
)


def steered(name, steer, value, gradient):
    """These ops make the gradient differ from the derivative, so it is checked as a value."""

    def function(sd, x):
        y = steer(sd, x)
        return y, sd.grad(y * y / 2, x)

    case(f"gradient.{name}", lambda x: (value(x), gradient(value(x))), floats(), function, order=0)


steered("stop", lambda sd, x: sd.gradient.stop(x), np.asarray, np.zeros_like)
steered("scale", lambda sd, x: sd.gradient.scale(x, 0.25), np.asarray, lambda g: g / 4)
steered("reverse", lambda sd, x: sd.gradient.reverse(x), np.asarray, np.negative)
steered(
    "clip_by_value",
    lambda sd, x: sd.gradient.clip_by_value(x, -1, 1),
    np.asarray,
    lambda g: g.clip(-1, 1),
)
steered(
    "clip_by_norm",
    lambda sd, x: sd.gradient.clip_by_norm(x, 1.0),
    np.asarray,
    lambda g: g / max(np.linalg.norm(g.ravel()), 1),
)
steered(
    "straight_through",
    lambda sd, x: sd.gradient.straight_through(sd.math.round(x), x),
    np.round,
    np.asarray,
)
steered(
    "custom",
    lambda sd, x: sd.gradient.custom(2 * x, x, lambda g, y: g * y),
    lambda x: 2 * x,
    np.square,
)
case("gradient.barrier", np.asarray, floats(), order=0)

twins = shapes().map(lambda shape: (RandomArray(shape),) * 2)
for name, derivative in (("vjp", np.cos), ("jvp", np.cos), ("hvp", lambda x: -np.sin(x))):
    case(
        f"gradient.{name}",
        lambda x, v, derivative=derivative: derivative(x) * v,
        twins,
        lambda sd, x, v, name=name: public(f"gradient.{name}")(sd, sd.math.sin(x), x, v),
    )
case(
    "gradient.jacobian",
    lambda x: np.diag(np.cos(x)),
    vectors,
    lambda sd, x: sd.gradient.jacobian(sd.math.sin(x), x),
)
case(
    "gradient.per_example",
    lambda w, xs: np.cos(xs @ w)[:, None] * xs,
    sequences,
    lambda sd, w, xs: sd.gradient.per_example(sd.math.sin(xs @ w).sum(), w, [xs]),
)
case(
    "gradient.laplacian",
    lambda w, xs: -np.sin(xs @ w) * (w @ w),
    sequences,
    lambda sd, w, xs: sd.gradient.laplacian(sd.math.sin(xs @ w), xs),
)


def clipped_rows(w, xs):
    rows = xs / np.hypot(1, xs @ w)[:, None]
    return (rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)).sum(0)


case(
    "gradient.clipped_sum",
    clipped_rows,
    sequences,
    lambda sd, w, xs: sd.gradient.clipped_sum(sd.math.arcsinh(xs @ w).sum(), w, 1.0, [xs]),
)
case(
    "a selection",
    lambda x: np.sin(x[x > 0]).sum(),
    floats(min_rank=1),
    lambda sd, x: sd.math.sin(x[x > 0]).sum(),
)
case("with_rank", np.sin, floats(), lambda sd, x: sd.math.sin(WithRank.of(x, x.ndim)))
case("print", np.asarray, floats(), lambda sd, x: sd.print(x, "x"))

GATES = {"rnn": 1, "gru": 3, "lstm": 4}


@st.composite
def recurrent(draw, kind):
    steps, batch, inputs, units = (draw(one_of(2, 3, 1)) for _ in range(4))
    width = GATES[kind] * units
    shapes = (steps, batch, inputs), (inputs, width), (units, width), (width,)
    return tuple(RandomArray(shape, -1, 1) for shape in shapes)


@in_torch
def torch_network(kind, xs, kernel, recurrent_kernel, bias):
    """The outputs and the last state."""
    network = getattr(torch.nn, kind.upper())(len(kernel), len(recurrent_kernel))
    weights = kernel.T, recurrent_kernel.T, bias, 0 * bias
    ys, state = torch.func.functional_call(
        network, dict(zip(network.state_dict(), weights, strict=True)), xs
    )
    return ys, [part[0] for part in state] if kind == "lstm" else state[0]


for kind in GATES:

    def two_steps(sd, xs, *weights, kind=kind):
        zeros = sd.array.zeros([sd.array.size(xs, 1), sd.array.size(weights[1], 0)], xs.dtype)
        cell = getattr(sd.rnn, f"{kind}_cell")
        return cell(
            xs[-1], cell(xs[0], (zeros, zeros) if kind == "lstm" else zeros, *weights), *weights
        )

    case(f"rnn.{kind}", lambda *args, kind=kind: torch_network(kind, *args), recurrent(kind))
    case(
        f"rnn.{kind}_cell",
        lambda xs, *weights, kind=kind: torch_network(kind, xs[[0, -1]], *weights)[1],
        recurrent(kind),
        two_steps,
    )


def sru_step(x, c, kernel, bias):
    candidate, *gates = np.split(x @ kernel, 3, -1)
    forget, reset = scipy.special.expit(np.array(gates) + bias.reshape(2, 1, -1))
    c = forget * c + (1 - forget) * candidate
    return reset * np.tanh(c) + (1 - reset) * x, c


def sru(xs, kernel, bias):
    steps = [(None, 0)]
    for x in xs:
        steps.append(sru_step(x, steps[-1][1], kernel, bias))
    return np.stack([y for y, _ in steps[1:]]), steps[-1][1]


def sru_weights(*inputs):
    width = inputs[0][-1]
    return tuple(RandomArray(shape, -1, 1) for shape in (*inputs, (width, 3 * width), (2 * width,)))


case("rnn.sru", sru, shapes(3, 3, least=1).map(sru_weights))
case("rnn.sru_cell", sru_step, shapes(2, 2, least=1).map(lambda shape: sru_weights(shape, shape)))


def running_totals(xs, start, lengths):
    inside = np.arange(len(xs))[:, None] < lengths
    return (start + xs.cumsum(0)) * inside, start + (xs * inside).sum(0)


case(
    "rnn.unroll",
    running_totals,
    sequences.map(lambda a: (a[1], a[0], integers(a[0].shape, 0, a[1].shape[0]))),
    lambda sd, *args: sd.rnn.unroll(lambda total, x: (total + x,) * 2, *args),
)


class Cube(DynamicCustomOp):
    op_name = "catalogue_cube"

    def lower(self, x):
        return x**3


case(
    "jvp of a user's op",
    lambda x: 3 * x**2,
    st.tuples(floats()),
    lambda sd, x: sd.gradient.jvp(Cube.of(x), x, 1.0),
    False,
)
