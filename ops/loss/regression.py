"""Losses on real-valued predictions.

`weights` broadcast to the terms. `reduction` is "mean" (by the sum of the weights), "sum",
"none" or "mean_by_nonzero_weight_count".
"""

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, cast
from samediff.ops.array import flatten, size, where
from samediff.ops.loss.weighting import paired, reduce_loss
from samediff.ops.math import cosine_similarity, exp, lgamma, maximum, square

__all__ = [
    "absolute_difference", "cosine_distance", "huber_loss", "l2_loss", "log_poisson",
    "mean_pairwise_squared_error", "mean_squared_error",
]  # fmt: skip


def mean_squared_error(
    prediction: Operand, target: Operand, weights: Operand | None = None, reduction: str = "mean"
) -> SDVariable:
    """(prediction - target)², one term per element."""
    a, b, dtype = paired(prediction, target)
    return reduce_loss(square(a - b), weights, reduction, dtype)


def absolute_difference(
    prediction: Operand, target: Operand, weights: Operand | None = None, reduction: str = "mean"
) -> SDVariable:
    """abs(prediction - target), one term per element. Its gradient is 0 where they are equal."""
    a, b, dtype = paired(prediction, target)
    return reduce_loss(where(a == b, 0, abs(a - b)), weights, reduction, dtype)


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
    a, b, dtype = paired(prediction, target)
    error = a - b
    is_small = abs(error) <= delta
    terms = where(
        is_small, 0.5 * square(where(is_small, error, 0)), delta * (abs(error) - 0.5 * delta)
    )
    return reduce_loss(terms, weights, reduction, dtype)


def l2_loss(x: Operand, weights: Operand | None = None, reduction: str = "sum") -> SDVariable:
    """x² / 2, one term per element: a penalty on weights."""
    x, _, dtype = paired(x, 0)
    return reduce_loss(0.5 * square(x), weights, reduction, dtype)


def cosine_distance(
    prediction: Operand,
    target: Operand,
    weights: Operand | None = None,
    reduction: str = "mean",
    axis: int = -1,
) -> SDVariable:
    """1 - the cosine between the vectors along `axis`, one term per vector; 1 for a zero vector."""
    a, b, dtype = paired(prediction, target)
    return reduce_loss(1 - cosine_similarity(a, b, axis), weights, reduction, dtype)


def log_poisson(
    log_rate: Operand,
    counts: Operand,
    weights: Operand | None = None,
    reduction: str = "mean",
    full: bool = False,
) -> SDVariable:
    """exp(log_rate) - counts log_rate, one term per element; with `full`, plus log(counts!)."""
    z, k, dtype = paired(log_rate, counts)
    terms = exp(z) - k * z
    return reduce_loss(terms + lgamma(k + 1) if full else terms, weights, reduction, dtype)


def mean_pairwise_squared_error(
    prediction: Operand, target: Operand, weights: Operand | None = None, reduction: str = "mean"
) -> SDVariable:
    """For each example of [N, ...], the mean over pairs of elements of their errors' gap, squared."""
    a, b, dtype = paired(prediction, target)
    if a.ndim < 2:
        raise SameDiffError(f"Expected [examples, elements, ...], but got {a}.")
    errors = flatten(a - b, 1)
    spread = square(errors - errors.mean(1, keepdims=True)).sum(1)
    terms = 2 * spread / cast(maximum(size(errors, 1) - 1, 1), a.dtype)
    return reduce_loss(terms, weights, reduction, dtype)
