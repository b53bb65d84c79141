"""Losses on real-valued predictions.

`weights` broadcast to the terms. `reduction` is "mean" (by the sum of the weights), "sum",
"none" or "mean_by_nonzero_weight_count".
"""

from samediff.graph import Operand, SDVariable
from samediff.ops.array import where
from samediff.ops.loss.weighting import paired, reduce_loss
from samediff.ops.math import square

__all__ = ["absolute_difference", "huber_loss", "mean_squared_error"]


def mean_squared_error(
    prediction: Operand, target: Operand, weights: Operand | None = None, reduction: str = "mean"
) -> SDVariable:
    """(prediction - target)², one term per element."""
    a, b = paired(prediction, target)
    return reduce_loss(square(a - b), weights, reduction)


def absolute_difference(
    prediction: Operand, target: Operand, weights: Operand | None = None, reduction: str = "mean"
) -> SDVariable:
    """abs(prediction - target), one term per element."""
    a, b = paired(prediction, target)
    return reduce_loss(abs(a - b), weights, reduction)


def huber_loss(
    prediction: Operand,
    target: Operand,
    weights: Operand | None = None,
    reduction: str = "mean",
    delta: float = 1.0,
) -> SDVariable:
    """Half the squared error up to `delta`, and linear beyond."""
    a, b = paired(prediction, target)
    error = a - b
    is_small = abs(error) <= delta
    terms = where(
        is_small, 0.5 * square(where(is_small, error, 0)), delta * (abs(error) - 0.5 * delta)
    )
    return reduce_loss(terms, weights, reduction)
