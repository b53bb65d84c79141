"""Reductions over the rows that share an id.

Ids need not be sorted, and must be below `size`, which by default is one more than the largest.
"""

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, as_float, as_variable, cast, literal, widened
from samediff.graph.operands import as_integers
from samediff.graph.types import INT64, at_least_float32, may_equal, value_range
from samediff.ops.array import broadcast_to, ones_like, stack, zeros
from samediff.ops.array.scattering import Scatter
from samediff.ops.array.sizes import Size, as_size, dims_of, size_for
from samediff.ops.math.arithmetic import maximum
from samediff.ops.math.reductions import countable

__all__ = [
    "confusion_matrix", "segment_max", "segment_mean", "segment_min", "segment_prod", "segment_sum",
]  # fmt: skip

V = SDVariable


def _by_segment(x: V, ids: Operand, size: Size, reduction: str, empty: float) -> V:
    ids = as_integers(ids, "Segment ids")
    count = size_for(ids) if size is None else as_size(size)
    if not may_equal(ids.shape, x.shape[: ids.ndim]):
        raise SameDiffError(f"The ids {ids} must have the shape of the leading axes of {x}.")
    wide = at_least_float32(x.dtype)
    start = broadcast_to(literal(empty, wide), [count, *dims_of(x)[ids.ndim :]])
    return cast(Scatter.of(start, ids[..., None], x, reduction=reduction, wrap=False), x.dtype)


def segment_sum(x: Operand, ids: Operand, size: Size = None) -> V:
    """The sum of the rows of x [N, ...] that have each of the ids [N], as [size, ...].

    >>> SameDiff().math.segment_sum([1, 2, 4], [2, 0, 2], size=3).eval()
    array([2, 0, 5])
    """
    return _by_segment(countable(x), ids, size, "add", 0)


def segment_prod(x: Operand, ids: Operand, size: Size = None) -> V:
    """As `segment_sum`, for the product. An id with no rows gets 1."""
    return _by_segment(countable(x), ids, size, "multiply", 1)


def segment_max(x: Operand, ids: Operand, size: Size = None) -> V:
    """As `segment_sum`, for the largest. An id with no rows gets -inf, or the least integer."""
    x = as_variable(x)
    return _by_segment(x, ids, size, "max", value_range(x.dtype)[0])


def segment_min(x: Operand, ids: Operand, size: Size = None) -> V:
    """As `segment_sum`, for the smallest. An id with no rows gets inf, or the greatest integer."""
    x = as_variable(x)
    return _by_segment(x, ids, size, "min", value_range(x.dtype)[1])


def segment_mean(x: Operand, ids: Operand, size: Size = None) -> V:
    """As `segment_sum`, for the mean. An id with no rows gets 0."""
    x, ids = as_float(x), as_integers(ids, "Segment ids")
    size = size_for(ids) if size is None else size
    totals = segment_sum(widened(x), ids, size)
    counts = maximum(segment_sum(ones_like(ids, INT64), ids, size), 1)
    return cast(totals / counts[(..., *[None] * (totals.ndim - 1))], x.dtype)


def confusion_matrix(
    labels: Operand, predictions: Operand, size: Size = None, weights: Operand | None = None
) -> V:
    """[size, size] counts, or sums of `weights`, by label (row) and prediction (column)."""
    pairs = stack([as_integers(labels, "Labels"), as_integers(predictions, "Predictions")], -1)
    count = size_for(pairs) if size is None else as_size(size)
    amounts = countable(1 if weights is None else weights)
    start = zeros([count, count], at_least_float32(amounts.dtype))
    return cast(Scatter.of(start, pairs, amounts, reduction="add", wrap=False), amounts.dtype)
