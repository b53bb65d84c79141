"""Losses on logits. `weights` and `reduction` are as for the regression losses."""

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, as_float, as_variable, cast
from samediff.graph.types import FLOATS, as_axis, may_equal
from samediff.ops.array import moveaxis, one_hot, size, where
from samediff.ops.loss.weighting import paired, reduce_loss
from samediff.ops.math import isinf
from samediff.ops.nn import log_softmax, softplus

__all__ = ["sigmoid_cross_entropy", "softmax_cross_entropy"]


def softmax_cross_entropy(
    logits: Operand,
    labels: Operand,
    weights: Operand | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> SDVariable:
    """Cross-entropy over the classes along `axis`, one term per example.

    `labels` are class numbers, in the shape of `logits` without that axis, or probabilities in
    the shape of `logits`. A class number out of range is an error.
    """
    logits = as_float(logits)
    axis = as_axis(axis, logits.ndim)
    log_p = log_softmax(moveaxis(logits, axis, -1))
    given = as_variable(labels)
    if given.dtype not in FLOATS and may_equal(given.shape, log_p.shape[:-1]):
        terms = -where(one_hot(given, size(logits, axis), bool), log_p, 0).sum(-1)
    elif may_equal(given.shape, logits.shape):
        p = moveaxis(cast(as_variable(labels, logits.dtype), logits.dtype), axis, -1)
        terms = -(p * where((p == 0) & isinf(log_p), 0, log_p)).sum(-1)
    else:
        raise SameDiffError(
            f"For logits {logits}, the labels must be integers of shape {log_p.shape[:-1]} or "
            f"probabilities of shape {logits.shape}, but are {given}."
        )
    if label_smoothing:
        terms = (1 - label_smoothing) * terms - label_smoothing * log_p.mean(-1)
    return reduce_loss(terms, weights, reduction)


def sigmoid_cross_entropy(
    logits: Operand,
    labels: Operand,
    weights: Operand | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> SDVariable:
    """Binary cross-entropy of each logit against a label between 0 and 1."""
    z, p = paired(logits, labels)
    if label_smoothing:
        p = (1 - label_smoothing) * p + label_smoothing / 2
    return reduce_loss(p * softplus(-z) + (1 - p) * softplus(z), weights, reduction)
