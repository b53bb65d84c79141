"""Counts, searches and summaries along an axis."""

import math

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, as_float, as_variable, cast
from samediff.graph.types import BOOL, as_axis, as_int
from samediff.graph.variable import Axes
from samediff.ops.array import flip, size, where
from samediff.ops.math.reductions import any, argmax, sum
from samediff.ops.math.unary import log

__all__ = ["count_nonzero", "diff", "entropy", "first_index", "last_index"]

V = SDVariable


def count_nonzero(x: Operand, axis: Axes = None, keepdims: bool = False) -> V:
    """How many elements are not 0."""
    return sum(cast(as_variable(x), BOOL), axis, keepdims)


def diff(x: Operand, n: int = 1, axis: int = -1) -> V:
    """Each element less the one before it along `axis`, `n` times over."""
    x = as_variable(x)
    leading = (slice(None),) * as_axis(axis, x.ndim)
    for _ in range(as_int(n, "n", 0)):
        later, earlier = x[(*leading, slice(1, None))], x[(*leading, slice(-1))]
        x = later != earlier if x.dtype == BOOL else later - earlier
    return x


def entropy(p: Operand, axis: Axes = -1, base: float = math.e) -> V:
    """-sum(p log p), for probabilities `p`. A probability of 0 adds nothing, and has gradient 0."""
    if not base > 0 or base == 1:
        raise SameDiffError(f"The base of a logarithm must be positive and not 1, but is {base}.")
    p = as_float(p)
    return sum(p * log(where(p == 0, 1, p)), axis) * (-1 / math.log(base))


def first_index(condition: Operand, axis: int = -1) -> V:
    """The first index along `axis` at which `condition` is true, or -1."""
    holds = cast(as_variable(condition), BOOL)
    return where(any(holds, axis), argmax(holds, axis), -1)


def last_index(condition: Operand, axis: int = -1) -> V:
    """The last index along `axis` at which `condition` is true, or -1."""
    from_end = first_index(flip(condition, axis), axis)
    return where(from_end < 0, -1, size(condition, axis) - 1 - from_end)
