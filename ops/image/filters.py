"""Resizing spelled out as one matrix product per axis, for where the op itself cannot run."""

from collections.abc import Callable

import numpy as np

from samediff.graph import DType, SDVariable, cast
from samediff.ops import array, math
from samediff.ops.image.resizing import Resize
from samediff.ops.image.sampling import cubic_weight

V = SDVariable


def _lanczos(distance: V, radius: int) -> V:
    angle = np.pi * math.maximum(distance, 1e-6)
    weight = radius * math.sin(angle) * math.sin(angle / radius) / (angle * angle)
    return array.where(distance < radius, weight, 0)


_FILTERS: dict[str, Callable[[V], V]] = {
    "linear": lambda distance: math.maximum(1 - distance, 0),
    "cubic": lambda distance: cubic_weight(distance, -0.5),
    "lanczos3": lambda distance: _lanczos(distance, 3),
    "lanczos5": lambda distance: _lanczos(distance, 5),
}


def resized_by_products(op: Resize, x: V, sizes: V, dtype: DType) -> V:
    """What `op` gives for these inputs. The weights are computed in `dtype`."""
    for axis, size in enumerate(sizes, -len(list(sizes))):
        old, new = cast(array.size(x, axis), dtype), cast(size, dtype)
        if op.align_corners:
            step = array.where(new > 1, (old - 1) / math.maximum(new - 1, 1), 1)
            source = array.arange(new) * step
        else:
            step = old / new
            source = (array.arange(new) + 0.5) * step - 0.5
        distance = abs(array.arange(old)[:, None] - source)
        weights = _FILTERS[op.method](
            distance / math.maximum(step, 1) if op.antialias else distance
        )
        product = array.moveaxis(x, axis, -1) @ cast(weights / weights.sum(0), x.dtype)
        x = array.moveaxis(product, -1, axis)
    return x
