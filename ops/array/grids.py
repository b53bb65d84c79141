"""Evenly spaced points, and arrays stretched to one shape."""

import functools
import operator

from samediff.errors import choice
from samediff.graph import DTypeLike, Operand, SDVariable, as_variable, cast, promote
from samediff.graph.types import BOOL, INTEGERS, as_dtype, at_least_float32
from samediff.ops.array.conversion import astype
from samediff.ops.array.creation import arange, zeros_like
from samediff.ops.array.selection import where
from samediff.ops.array.shapes import expand_dims, flatten
from samediff.ops.array.sizes import Size, as_size, broadcast_to, declared_shape, shape

__all__ = ["broadcast_arrays", "linspace", "meshgrid"]

V = SDVariable


def linspace(
    start: Operand,
    stop: Operand,
    num: Size = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
) -> V:
    """`num` evenly spaced values from `start` to `stop`, along a new first axis."""
    if dtype is not None:
        start, stop = (astype(bound, "float64") for bound in (start, stop))
    (start, stop), count = promote(start, stop, to_float=True), as_size(num)
    declared_shape(count)
    dtype, wide = start.dtype if dtype is None else dtype, at_least_float32(start.dtype)
    start, stop = cast(start, wide), cast(stop, wide)
    steps = expand_dims(arange(count), range(1, 1 + max(start.ndim, stop.ndim)))
    gaps = count - 1 if endpoint else count
    gaps = where(gaps > 0, gaps, 1)
    points = where(steps == gaps, stop, start + steps * (stop - start) / gaps)
    return astype(points // 1 if as_dtype(dtype) in INTEGERS else points, dtype)


def broadcast_arrays(*arrays: Operand) -> list[V]:
    """The arrays, each stretched to the shape that they broadcast to."""
    variables = [as_variable(each) for each in arrays]
    if not variables:
        return []
    common = shape(functools.reduce(operator.or_, (zeros_like(x, BOOL) for x in variables)))
    return [broadcast_to(x, common) for x in variables]


def meshgrid(*vectors: Operand, indexing: str = "xy") -> list[V]:
    """Each vector spread over the grid of them all. With "xy" the first two axes are swapped."""
    axes = list(range(len(vectors)))
    if choice("indexing", indexing, ("xy", "ij")) == "xy":
        axes[:2] = axes[:2][::-1]
    pairs = zip(vectors, axes, strict=True)
    return broadcast_arrays(
        *(expand_dims(flatten(x), [a for a in axes if a != at]) for x, at in pairs)
    )
