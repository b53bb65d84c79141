"""How a loss's terms become one number."""

from samediff.errors import SameDiffError, choice
from samediff.graph import DType, Operand, SDVariable, as_variable, cast, promote
from samediff.graph.types import at_least_float32, may_broadcast_to, may_equal
from samediff.ops.array import broadcast_to, shape, size, where
from samediff.ops.math import isfinite, maximum

REDUCTIONS = ("mean", "sum", "none", "mean_by_nonzero_weight_count")


def paired(prediction: Operand, target: Operand) -> tuple[SDVariable, SDVariable, DType]:
    """Both in float32 at least, since a term may overflow where the mean does not; and their dtype.

    The target may broadcast, but never enlarges the prediction.
    """
    a, b = promote(prediction, target, to_float=True)
    is_column_against_row = b.ndim and b.ndim < a.ndim and a.shape[-1] == 1 and b.shape[-1] != 1
    if is_column_against_row or not may_broadcast_to(b.shape, a.shape):
        raise SameDiffError(f"The target {b} does not match the prediction {a}. Reshape one.")
    if b.shape and not may_equal(a.shape, b.shape):
        b = broadcast_to(b, shape(a))
    wide = at_least_float32(a.dtype)
    return cast(a, wide), cast(b, wide), a.dtype


def reduce_loss(
    terms: SDVariable, weights: Operand | None, reduction: str, dtype: DType
) -> SDVariable:
    """The weighted terms, their sum, or their mean, which is 0 when there is nothing to average.

    A term of weight 0 counts for nothing, even if it is infinite.
    """
    reduction = choice("reduction", reduction, REDUCTIONS)
    wide = terms.dtype
    if weights is None:
        total = cast(maximum(size(terms), 1), wide)
    else:
        weights = cast(as_variable(weights, wide), wide)
        if not may_broadcast_to(weights.shape, terms.shape):
            raise SameDiffError(
                f"The weights {weights} must broadcast to the terms, {terms.shape}."
            )
        weights = broadcast_to(weights, shape(terms))
        terms = where((weights == 0) & ~isfinite(terms), 0, terms) * weights
        total = (weights if reduction == "mean" else cast(weights != 0, wide)).sum()
        total = where(total == 0, 1, total)
    if reduction != "none":
        terms = terms.sum() if reduction == "sum" else terms.sum() / total
    return cast(terms, dtype)
