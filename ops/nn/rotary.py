"""Rotary position embeddings."""

import math

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, as_float, as_variable, cast, literal
from samediff.graph.types import FLOAT64, HostArray, at_least_float32, may_broadcast_to
from samediff.ops.array import arange, concatenate, reshape, shape, size, split, stack
from samediff.ops.math import cos, floor, sin

__all__ = ["rotary_embedding"]


def _turns_per_step(base: float, width: int) -> HostArray:
    if not base > 0:
        raise SameDiffError(f"The base must be positive, but is {base}.")
    return np.asarray(float(base) ** (-np.arange(0, width, 2) / width) / math.tau)


def rotary_embedding(
    x: Operand, positions: Operand | None = None, base: float = 10_000.0, interleaved: bool = False
) -> SDVariable:
    """Turns pair i of the features of [..., T, heads, D] by the angle position · base^(-2i/D).

    `positions` broadcast to [..., T], and count from 0 by default. Feature i is paired with
    i + D/2, or with its neighbour if `interleaved`.
    """
    x = as_float(x)
    width = x.shape[-1] if x.ndim >= 3 else None
    if not isinstance(width, int) or width % 2:
        raise SameDiffError(f"Expected [..., T, heads, D] with a known, even D, but got {x}.")
    steps = arange(size(x, -3)) if positions is None else as_variable(positions)
    if not may_broadcast_to(steps.shape, x.shape[:-2]):
        raise SameDiffError(f"The positions {steps} must broadcast to {x.shape[:-2]}.")
    # In float64, since a late position's angle has few digits left after the whole turns.
    turns = cast(steps, FLOAT64)[..., None, None] * literal(_turns_per_step(base, width))
    angles = cast(turns - floor(turns), at_least_float32(x.dtype)) * math.tau
    return rotate(x, cast(cos(angles), x.dtype), cast(sin(angles), x.dtype), interleaved)


def rotate(x: SDVariable, c: SDVariable, s: SDVariable, interleaved: bool) -> SDVariable:
    """Turns each pair of features by the angle whose cosine and sine are in [..., D/2]."""
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else split(x, 2, -1)
    turned = [a * c - b * s, a * s + b * c]
    return reshape(stack(turned, -1), shape(x)) if interleaved else concatenate(turned, -1)
