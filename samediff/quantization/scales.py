"""Chooses scales, on the host. Each choice is the candidate whose rounding does the least harm."""

from collections.abc import Mapping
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
    """A scale for each output channel, or in 4 bits for each block. Floats need only one."""
    axis, length = layer.summed[1], weights.shape[layer.summed[1]]
    if dtype in NIBBLES and length % BLOCK == 0:
        weights = weights.reshape(replace_dim(weights.shape, axis, length // BLOCK, BLOCK))
        axes: tuple[int, ...] = (axis + 1,)
    else:
        axes = tuple(a for a in range(weights.ndim) if a != layer.output_axis or dtype in FLOAT8S)
    low, high = value_range(dtype)
    # 4 bits cannot spare the one more step that integers have below 0.
    reach = high / low if dtype in NIBBLES else -1
    peaks = np.maximum(
        weights.max(axes, keepdims=True), weights.min(axes, keepdims=True) * np.float32(reach)
    )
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


def for_both(
    weights: Mapping[WeightedProduct, HostArray], rows: HostArray, dtype: DType
) -> list[Rounding]:
    """The same for layers that share an input, of which `rows` are a sample. It gets one scale."""
    # Each is [summed, output, taps].
    moved = (np.moveaxis(w, (x.summed[1], x.output_axis), (0, 1)) for x, w in weights.items())
    matrices = [each.reshape(*each.shape[:2], -1) for each in moved]
    samples = [each[:, :: -(-each[0].size // _MOST_COLUMNS)] for each in matrices]
    exact = [rows @ each.reshape(len(each), -1) for each in samples]
    loudness = np.abs(rows).max(0), np.max([np.abs(each).max((1, 2)) for each in matrices], 0)
    # A channel that the sample shows as silent may not always be.
    of_input, of_weights = (np.maximum(x / (x.max() or 1), 1e-2) for x in loudness)
    candidates = []
    for strength in _SMOOTHINGS[:1] if dtype in FLOAT8S else _SMOOTHINGS:
        smoothing = of_input**strength / of_weights ** (1 - strength) if strength else None
        factor = np.ones_like(of_input) if smoothing is None else smoothing
        x, rounded = rows / factor, []
        for w in (each * factor[:, None, None] for each in samples):
            peaks = np.abs(w).max(None if dtype in FLOAT8S else (0, 2), keepdims=True)
            rounded.append(_rounded(w, _scale(peaks, dtype), dtype).reshape(len(w), -1))
        peaks = np.quantile(np.abs(x).max(1), _SHARES_OF_ROWS)
        for scale in _scale(np.array([peaks[0] * _HEADROOM, *peaks], np.float32), dtype):
            given = _rounded(x, scale, dtype)
            errors = [_error(given @ w, y) for w, y in zip(rounded, exact, strict=True)]
            candidates.append((errors, float(scale), smoothing))
    errors, scale, smoothing = min(candidates, key=lambda each: sum(each[0]))
    roundings = []
    for (layer, w), error in zip(weights.items(), errors, strict=True):
        smoothed = w if smoothing is None else w * along(smoothing, layer.summed[1], w.ndim)
        own = for_weights(layer, smoothed, dtype)
        roundings.append(own._replace(error=error, input_scale=scale, smoothing=smoothing))
    return roundings


def _error(found: HostArray, exact: HostArray) -> float:
    """Each row counts alike, so that a few huge ones cannot decide."""
    misses, sizes = np.square(found - exact).sum(1), np.square(exact).sum(1)
    if not sizes.any():
        return 0.0
    misses, sizes = misses[sizes > 0], sizes[sizes > 0]  # the others are padding
    return float(np.sqrt(np.minimum(misses / np.maximum(sizes, np.median(sizes)), 1).mean()))


def along(vector: HostArray, axis: int, rank: int) -> HostArray:
    """`vector`, made to broadcast along an axis."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis))


def _scale(peaks: HostArray, dtype: DType) -> HostArray:
    """Floats lose nothing to a power of 2, and 16 bits hold one exactly."""
    scale = np.where(peaks > 0, peaks / np.float32(value_range(dtype)[1]), np.float32(1))
    return np.exp2(np.ceil(np.log2(scale))) if dtype in FLOAT8S else scale


def _rounded(x: HostArray, scale: HostArray, dtype: DType) -> HostArray:
    steps = np.clip(x / scale, *value_range(dtype))
    result: HostArray = (
        steps.astype(dtype).astype(x.dtype) if dtype in FLOAT8S else np.rint(steps)
    ) * scale
    return result
