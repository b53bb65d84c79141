"""Compares a graph's gradients with central differences, at one point."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from samediff.errors import SameDiffError
from samediff.graph.data import host_copy
from samediff.graph.types import FLOAT64, as_int, concrete, is_concrete
from samediff.samediff import SameDiff
from samediff.testing.derivatives import (
    Arrays,
    Tolerance,
    compare_with_differences,
    differentiate,
    named,
    repeatable,
    with_cotangents,
)


def check_gradients(
    function: Callable[..., Any],
    *arrays: Any,
    order: int = 1,
    step: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-7,
    training: bool = False,
    unknown_dims: bool = False,
    seed: int = 0,
) -> None:
    """Raises AssertionError unless the gradients of `function(sd, *variables)` are right.

    The graph is float64, with one placeholder per array; with `unknown_dims` their dims are None.
    For each order up to `order` and each float input, the derivative along a random direction is
    compared with the central difference of the order below. Keep the inputs away from kinks.

    >>> check_gradients(lambda sd, a, b: sd.math.tanh(a @ b), np.eye(2), np.ones((2, 3)), order=2)
    """
    sd, rng = repeatable(SameDiff(seed, FLOAT64)), np.random.default_rng(seed)
    feeds = {f"input {i}": host_copy(a, None, FLOAT64, f"Input {i}") for i, a in enumerate(arrays)}
    inputs = [
        sd.placeholder(name, [None] * array.ndim if unknown_dims else array.shape, array.dtype)
        for name, array in feeds.items()
    ]
    outputs = named(jax.tree.leaves(function(sd, *inputs)), "output")
    orders = differentiate(sd, inputs, outputs, as_int(order, "order", 1))
    if not orders:
        raise SameDiffError("There is no gradient to check: it takes a float input and output.")

    def run(feeds: Arrays, names: Sequence[str]) -> Arrays:
        return sd.output(feeds, list(names), training=training)

    if all(is_concrete(y.shape) for y in outputs):
        shapes = {y.name: concrete(y.shape) for y in outputs}
    else:
        shapes = {name: y.shape for name, y in run(feeds, orders[0].targets).items()}
    feeds = with_cotangents(orders, feeds, shapes, rng)
    compare_with_differences(run, orders, feeds, rng, Tolerance(step, rtol, atol))
