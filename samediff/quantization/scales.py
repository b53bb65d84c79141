"""Chooses scales, on the host. Each choice is the candidate whose rounding does the least harm."""

from typing import NamedTuple

import numpy as np

from samediff.graph.types import FLOAT8S, NIBBLES, DType, HostArray, replace_dim, value_range
from samediff.quantization.layers import WeightedProduct

BLOCK = 32  # weights that share a scale in 4 bits
_BLOCK_CLIPS = 1.0, 0.95, 0.9, 0.85, 0.8
# The range of an input holds so many of its rows whole. The rest are outliers, and are clipped.
_SHARES_OF_ROWS = 1.0, 0.995, 0.98, 0.9
_HEADROOM = 1.25  # for what the sample has missed
# How much of the differences between an input's channels is moved into the weights.
_SMOOTHINGS = 0.0, 0.5, 0.8
_MOST_COLUMNS = 256  # of the weights, on which candidates are tried


class Rounding(NamedTuple):
    """How a layer rounds.

    Attributes:
        weight_scale: Broadcasts to the weights, once those are in `weight_shape`.
        error: Relative: of the layer's result if the input is rounded too, and else of the weights.
        smoothing: The input's channels are divided by it, and the weights multiplied.
    """

    weight_shape: tuple[int, ...]
    weight_scale: HostArray
    error: float
    input_scale: float | None = None
    smoothing: HostArray | None = None


def for_weights(layer: WeightedProduct, weights: HostArray, dtype: DType) -> Rounding:
    """A scale for each output channel, or in 4 bits for each block of its weights."""
    axis, length = layer.summed[1], weights.shape[layer.summed[1]]
    if dtype in NIBBLES and length % BLOCK == 0:
        weights = weights.reshape(replace_dim(weights.shape, axis, length // BLOCK, BLOCK))
        axes: tuple[int, ...] = (axis + 1,)
    else:
        axes = tuple(a for a in range(weights.ndim) if a != layer.output_axis)
    peaks = np.abs(weights).max(axes, keepdims=True)
    clips = _BLOCK_CLIPS if dtype in NIBBLES else (1.0,)
    scales = np.stack([_scale(peaks * clip, dtype) for clip in clips])
    errors = np.stack(
        [
            np.square(_rounded(weights, each, dtype) - weights).sum(axes, keepdims=True)
            for each in scales
        ]
    )
    best = np.take_along_axis(scales, errors.argmin(0)[None], 0)[0]
    return Rounding(
        weights.shape, best, float(np.sqrt(errors.min(0).sum()) / (np.linalg.norm(weights) or 1))
    )


def for_both(layer: WeightedProduct, weights: HostArray, rows: HostArray, dtype: DType) -> Rounding:
    """The same, with one scale for the input, of which `rows` are a sample."""
    # [summed, output, taps]
    matrix = np.moveaxis(weights, (layer.summed[1], layer.output_axis), (0, 1))
    matrix = matrix.reshape(*matrix.shape[:2], -1)
    few = matrix[:, :: -(-matrix[0].size // _MOST_COLUMNS)]
    exact = rows @ few.reshape(len(few), -1)
    sizes = np.square(exact).sum(1)
    of_input, of_weights = np.abs(rows).max(0), np.abs(matrix).max((1, 2))
    candidates = []
    for strength in _SMOOTHINGS:
        # A channel that the sample shows as silent may not always be.
        ratios = [np.maximum(x / (x.max() or 1), 1e-2) for x in (of_input, of_weights)]
        smoothing = ratios[0] ** strength / ratios[1] ** (1 - strength) if strength else None
        x, w = (
            (rows, few) if smoothing is None else (rows / smoothing, few * smoothing[:, None, None])
        )
        w = _rounded(w, _scale(np.abs(w).max((0, 2), keepdims=True), dtype), dtype).reshape(
            len(w), -1
        )
        peaks = np.quantile(np.abs(x).max(1), _SHARES_OF_ROWS)
        for scale in _scale(np.array([peaks[0] * _HEADROOM, *peaks], np.float32), dtype):
            misses = np.square(_rounded(x, scale, dtype) @ w - exact).sum(1)
            # Each row counts alike, so that a few huge ones cannot decide.
            error = np.sqrt(np.minimum(misses / np.maximum(sizes, np.median(sizes) or 1), 1).mean())
            candidates.append((float(error), float(scale), smoothing))
    error, scale, smoothing = min(candidates, key=lambda each: each[0])
    if smoothing is not None:
        weights = weights * along(smoothing, layer.summed[1], weights.ndim)
    return for_weights(layer, weights, dtype)._replace(
        error=error, input_scale=scale, smoothing=smoothing
    )


def along(vector: HostArray, axis: int, rank: int) -> HostArray:
    """`vector`, made to broadcast along an axis."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis))


def _scale(peaks: HostArray, dtype: DType) -> HostArray:
    return np.where(peaks > 0, peaks / np.float32(value_range(dtype)[1]), np.float32(1))


def _rounded(x: HostArray, scale: HostArray, dtype: DType) -> HostArray:
    steps = np.clip(x / scale, *value_range(dtype))
    result: HostArray = (
        steps.astype(dtype).astype(x.dtype) if dtype in FLOAT8S else np.rint(steps)
    ) * scale
    return result
