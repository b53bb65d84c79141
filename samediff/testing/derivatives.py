"""A function's gradients of several orders, and their comparison with central differences."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from samediff.graph import SDVariable
from samediff.graph.types import FLOATS, HostArray
from samediff.samediff import SameDiff

Arrays: TypeAlias = dict[str, HostArray]
# Gives at least the named values for the feeds.
Run: TypeAlias = Callable[[Arrays, Sequence[str]], Arrays]


class Order(NamedTuple):
    """One vector-Jacobian product, by the names of its variables, which survive saving."""

    targets: list[str]
    cotangents: list[str]  # a placeholder for each target
    sources: list[str]
    gradients: list[str]  # one for each source


class Tolerance(NamedTuple):
    """The step of a central difference, and how far from it a derivative may be."""

    step: float = 1e-6
    rtol: float = 1e-5
    atol: float = 1e-7


def named(variables: Sequence[SDVariable], prefix: str) -> list[SDVariable]:
    """The same values, under numbered names."""
    return [v.sd.array.identity(v).rename(f"{prefix} {i}") for i, v in enumerate(variables)]


def differentiate(
    sd: SameDiff, inputs: Sequence[SDVariable], outputs: Sequence[SDVariable], count: int
) -> list[Order]:
    """Adds `count` orders of gradients, each of the one before.

    An order's cotangents are sources of the next, which tests how backward ops pass gradients on.
    """
    sources, targets = ([v for v in group if v.dtype in FLOATS] for group in (inputs, outputs))
    orders = []
    for number in range(1, count + 1 if sources and targets else 0):
        cotangents = [
            sd.placeholder(f"cotangent {number}.{i}", y.shape, y.dtype)
            for i, y in enumerate(targets)
        ]
        gradients = named(sd.gradient.vjp(targets, sources, cotangents), f"gradient {number}")
        groups = targets, cotangents, sources, gradients
        orders.append(Order(*([v.name for v in group] for group in groups)))
        sources, targets = sources + cotangents, gradients
    return orders


def with_cotangents(
    orders: Sequence[Order],
    feeds: Arrays,
    output_shapes: Mapping[str, Sequence[int]],
    rng: np.random.Generator,
) -> Arrays:
    """`feeds`, and random values for the cotangents."""
    feeds, shapes = dict(feeds), dict(output_shapes)
    for order in orders:
        for target, cotangent in zip(order.targets, order.cotangents, strict=True):
            feeds[cotangent] = np.asarray(rng.uniform(-1, 1, shapes[target]))
        shapes = {g: feeds[x].shape for g, x in zip(order.gradients, order.sources, strict=True)}
    return feeds


def compare_with_differences(
    run: Run,
    orders: Sequence[Order],
    feeds: Arrays,
    rng: np.random.Generator,
    tolerance: Tolerance,
) -> None:
    """Raises AssertionError unless each source's gradient is right along a random direction."""
    names = list(dict.fromkeys(name for each in orders for name in each.targets + each.gradients))
    analytic, step = run(feeds, names), tolerance.step
    for number, order in enumerate(orders, 1):
        for source, gradient in zip(order.sources, order.gradients, strict=True):
            direction = rng.standard_normal(feeds[source].shape)
            above, below = (
                run(feeds | {source: np.asarray(feeds[source] + s * direction)}, names)
                for s in (step, -step)
            )
            numeric = rounding = 0.0
            for target, cotangent in zip(order.targets, order.cotangents, strict=True):
                moved = above[target] != below[target]  # leaves out a constant infinity
                weights, high, low = (
                    a[moved] for a in (feeds[cotangent], above[target], below[target])
                )
                numeric += np.sum(weights * (high - low)) / (2 * step)
                rounding += 4 * np.finfo(float).eps * np.linalg.norm(weights * high) / step
            terms = np.ravel(analytic[gradient] * direction)
            allowed = tolerance.atol + tolerance.rtol * np.linalg.norm(terms) + rounding
            if not abs(terms.sum() - numeric) <= allowed < np.inf:
                what = "the incoming gradient" if source.startswith("cotangent") else source
                raise AssertionError(
                    f"The gradient of order {number} for {what} is wrong: along a random direction "
                    f"it gives {terms.sum():.9g}, and central differences give {numeric:.9g}."
                )


def repeatable(sd: SameDiff) -> SameDiff:
    """`sd`, made to draw the same random numbers in every run."""
    sd._next_evaluation = lambda: 0
    return sd
