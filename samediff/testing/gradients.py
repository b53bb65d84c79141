"""Compares a graph's gradients with central differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import SDVariable
from samediff.graph.data import host_copy
from samediff.graph.types import FLOAT64, FLOATS, HostArray, as_int
from samediff.samediff import SameDiff

Function = Callable[..., SDVariable | Sequence[SDVariable]]


def check_gradients(
    function: Function,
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
    sd, rng = SameDiff(seed, FLOAT64), np.random.default_rng(seed)
    sd._next_evaluation = lambda: 0  # every run must see the same random draws
    point = {}
    for i, data in enumerate(arrays):
        array = host_copy(data, None, FLOAT64, f"Input {i}")
        point[
            sd.placeholder(
                f"input{i}", [None] * array.ndim if unknown_dims else array.shape, array.dtype
            )
        ] = array
    result = function(sd, *point)
    inputs = [x for x in point if x.dtype in FLOATS]
    outputs = [
        y for y in (result if isinstance(result, Sequence) else [result]) if y.dtype in FLOATS
    ]
    if not inputs or not outputs:
        raise SameDiffError(
            "There is no gradient to check: it takes a float input and a float output."
        )

    # Each order differentiates a random mixture of the order below, all in one program.
    mixtures, gradients = [], []
    for _ in range(as_int(order, "order", 1)):
        terms = [y * sd.random.normal(sd.array.shape(y)) for y in outputs]
        mixtures.append(sd.array.stack([term.sum() for term in terms]).sum())
        outputs = sd.grad(mixtures[-1], inputs)
        gradients += outputs

    def run(feeds: dict[SDVariable, HostArray]) -> tuple[HostArray, list[HostArray]]:
        values = sd._run(feeds, (*mixtures, *gradients), training)
        return np.array(values[:order]), values[order:]

    levels, analytic = run(point)
    for position, x in enumerate(inputs):
        direction = rng.standard_normal(point[x].shape)
        above, below = (run(point | {x: point[x] + s * direction})[0] for s in (step, -step))
        for level, numeric in enumerate((above - below) / (2 * step)):
            terms_along = analytic[level * len(inputs) + position] * direction
            rounding = 4 * np.finfo(float).eps * abs(levels[level]) / step
            tolerance = atol + rtol * np.linalg.norm(terms_along.ravel()) + rounding
            if not abs(terms_along.sum() - numeric) <= tolerance < np.inf:
                raise AssertionError(
                    f"The gradient of order {level + 1} for {x.name.replace('input', 'input ')} is wrong: "
                    f"along a random direction it gives {terms_along.sum():.9g}, and central "
                    f"differences give {numeric:.9g}."
                )
