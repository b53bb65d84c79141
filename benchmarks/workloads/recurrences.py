"""Loops with small bodies, beside `lax.scan` at its best unrolling, and a GRU beside cuDNN's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.workloads import Run, normal

UNROLLINGS = (1, 4, 32)
STEP_SIZE = 1e-3  # 1,000 steps are then short enough for Lorenz's chaos to leave the sides agreeing


class Job(NamedTuple):
    """`step(math, weights, h, x)` gives the next `h`. With gradients, the loss is mean(h²)."""

    step: Callable[..., Any]
    weights: list[np.ndarray]
    start: np.ndarray
    xs: np.ndarray | None
    trips: int
    has_gradients: bool


class Math(NamedTuple):
    """One side's spelling of the functions that the steps need."""

    tanh: Callable[..., Any]
    sigmoid: Callable[..., Any]
    split: Callable[..., Any]
    stack: Callable[..., Any]


def elementwise(math: Math, weights: Any, h: Any, x: Any) -> Any:
    return math.tanh(weights[0] * h + x)


def rnn(math: Math, weights: Any, h: Any, x: Any) -> Any:
    return math.tanh(h @ weights[0] + x)


def lorenz(math: Math, weights: Any, h: Any, _: Any) -> Any:
    def slope(state: Any) -> Any:
        (sigma, rho, beta), (x, y, z) = weights, (state[:, i] for i in range(3))
        return math.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z], 1)

    a = slope(h)
    b = slope(h + STEP_SIZE / 2 * a)
    c = slope(h + STEP_SIZE / 2 * b)
    return h + STEP_SIZE / 6 * (a + 2 * b + 2 * c + slope(h + STEP_SIZE * c))


def gru(math: Math, weights: Any, h: Any, x: Any) -> Any:
    xr, xz, xn = math.split(x @ weights[0] + weights[2], 3, -1)
    hr, hz, hn = math.split(h @ weights[1] + weights[3], 3, -1)
    r, z = math.sigmoid(xr + hr), math.sigmoid(xz + hz)
    return (1 - z) * math.tanh(xn + r * hn) + z * h


def job_named(small: bool, name: str) -> Job:
    trips, rows, width = {
        "elementwise": (4096, 64, 512),
        "rnn": (2000, 256, 64),
        "lorenz": (1000, 4096, 3),
        "gru": (1000, 256, 64),
    }[name]
    trips, rows = (32, 8) if small else (trips, rows)
    if name == "lorenz":
        weights = [np.array(each, np.float32) for each in (10, 28, 8 / 3)]
        return Job(lorenz, weights, normal(rows, width), None, trips, True)
    xs, start = normal(trips, rows, width), np.zeros((rows, width), np.float32)
    if name == "gru":
        shapes = [(width, 3 * width)] * 2 + [(3 * width,)] * 2
        weights = [normal(*shape, scale=0.1, seed=i) for i, shape in enumerate(shapes)]
        return Job(gru, weights, start, xs, trips, True)
    if name == "rnn":
        return Job(rnn, [normal(width, width, scale=0.1)], start, xs, trips, False)
    return Job(elementwise, [np.full((rows, width), 0.9, np.float32)], start, xs, trips, False)


def operations(small: bool, name: str) -> float:
    return 0


def with_samediff(small: bool, name: str) -> Run:
    from benchmarks.workloads.jax_sides import served
    from samediff import SameDiff

    job, sd = job_named(small, name), SameDiff()
    math = Math(sd.math.tanh, sd.nn.sigmoid, sd.array.split, sd.array.stack)
    weights = [sd.var(f"w{i}", w) for i, w in enumerate(job.weights)]
    feeds = {"start": job.start} | ({} if job.xs is None else {"xs": job.xs})
    start, *xs = (sd.placeholder(key, x.shape) for key, x in feeds.items())
    _, hs = sd.scan(lambda h, x: (job.step(math, weights, h, x),) * 2, start, *xs, length=job.trips)
    outputs = sd.grad((hs**2).mean(), weights) if job.has_gradients else [hs]
    # Refittable, so that the weights are arguments, as they are for the other sides.
    return served(sd.build_engine(outputs, refittable=True), feeds)


def with_jax(small: bool, name: str) -> Run:
    import jax
    import jax.numpy as jnp

    from benchmarks.worker import milliseconds
    from benchmarks.workloads.jax_sides import jitted

    job, math = job_named(small, name), Math(jnp.tanh, jax.nn.sigmoid, jnp.split, jnp.stack)

    def states(unroll: int, weights: Any, feeds: Any) -> Any:
        def step(h: Any, x: Any) -> Any:
            return (job.step(math, weights, h, x),) * 2

        return jax.lax.scan(step, *feeds, length=job.trips, unroll=unroll)[1]

    def gradients(unroll: int, weights: Any, feeds: Any) -> Any:
        return jax.grad(lambda weights: (states(unroll, weights, feeds) ** 2).mean())(weights)

    function = gradients if job.has_gradients else states
    runs = [
        jitted(functools.partial(function, n), job.weights, (job.start, job.xs)) for n in UNROLLINGS
    ]
    return min(runs, key=milliseconds)
