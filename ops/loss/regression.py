"""Losses on real-valued predictions.

`weights` broadcast to the terms. `reduction` is "mean" (by the sum of the weights), "sum",
"none" or "mean_by_nonzero_weight_count".
"""

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, as_float, cast, promote
from samediff.ops.array import flatten, size, where
from samediff.ops.loss.weighting import Weighting, paired
from samediff.ops.math import cosine_similarity, exp, lgamma, maximum, square

__all__ = [
    "absolute_difference", "cosine_distance", "huber_loss", "l2_loss", "log_poisson",
    "mean_pairwise_squared_error", "mean_squared_error",
]  # fmt: skip


def mean_squared_error(
    prediction: Operand, target: Operand, weights: Operand | None = None, reduction: str = "mean"
) -> SDVariable:
    """(prediction - target)², one term per element."""
    a, b, weighting = paired(prediction, target, weights, reduction)
    return weighting.reduce(square(a - b))


def absolute_difference(
    prediction: Operand, target: Operand, weights: Operand | None = None, reduction: str = "mean"
) -> SDVariable:
    """abs(prediction - target), one term per element. Its gradient is 0 where they are equal."""
    a, b, weighting = paired(prediction, target, weights, reduction)
    return weighting.reduce(where(a == b, 0, abs(a - b)))


def huber_loss(
    prediction: Operand,
    target: Operand,
    weights: Operand | None = None,
    reduction: str = "mean",
    delta: float = 1.0,
) -> SDVariable:
    """Half the squared error up to `delta`, and linear beyond."""
    if not delta > 0:
        raise SameDiffError(f"delta must be positive, but is {delta}.")
    a, b, weighting = paired(prediction, target, weights, reduction)
    error = a - b
    is_small = abs(error) <= delta
    terms = where(
        is_small, 0.5 * square(where(is_small, error, 0)), delta * (abs(error) - 0.5 * delta)
    )
    return weighting.reduce(terms)


def l2_loss(x: Operand, weights: Operand | None = None, reduction: str = "sum") -> SDVariable:
    """x² / 2, one term per element: a penalty on weights."""
    weighting = Weighting(as_float(x), weights, reduction)
    return weighting.reduce(0.5 * square(weighting.prediction))


def cosine_distance(
    prediction: Operand,
    target: Operand,
    weights: Operand | None = None,
    reduction: str = "mean",
    axis: int = -1,
) -> SDVariable:
    """1 - the cosine between the vectors along `axis`, one term per vector; 1 for a zero vector."""
    a, b, weighting = paired(prediction, target, weights, reduction, [axis])
    return weighting.reduce(1 - cosine_similarity(a, b, axis))


def log_poisson(
    log_rate: Operand,
    counts: Operand,
    weights: Operand | None = None,
    reduction: str = "mean",
    full: bool = False,
) -> SDVariable:
    """exp(log_rate) - counts log_rate, one term per element; with `full`, plus log(counts!)."""
    z, k, weighting = paired(log_rate, counts, weights, reduction)
    terms = exp(z) - k * z
    return weighting.reduce(terms + lgamma(k + 1) if full else terms)


def mean_pairwise_squared_error(
    prediction: Operand, target: Operand, weights: Operand | None = None, reduction: str = "mean"
) -> SDVariable:
    """For each example of [N, ...], the mean squared gap between the errors of two elements."""
    a, b = promote(prediction, target, to_float=True)
    if a.ndim < 2:
        raise SameDiffError(f"Expected [examples, elements, ...], but got {a}.")
    a, b, weighting = paired(a, b, weights, reduction, range(1, a.ndim))
    errors = flatten(a - b, 1)
    spread = square(errors - errors.mean(1, keepdims=True)).sum(1)
    terms = 2 * spread / cast(maximum(size(errors, 1) - 1, 1), a.dtype)
    return weighting.reduce(terms)
