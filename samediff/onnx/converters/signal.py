"""Fourier transforms, as matrix products in float64, and the mel filter bank."""

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import SDVariable, cast, literal
from samediff.graph.types import FLOAT64, as_axis
from samediff.onnx.registry import Node, converter
from samediff.onnx.tensors import dtype_of
from samediff.onnx.values import fixed, fixed_dim, fixed_integers, scalar
from samediff.ops import array, math

V = SDVariable


def _transform(x: V, length: V, outputs: V, sign: int, weights: V | None = None) -> V:
    """The first terms of the transform of [..., samples, 1 or 2], as [..., outputs, 2]."""
    x = cast(x[..., :length, :], FLOAT64)
    x = x if weights is None else x * weights[:, None]
    turns = array.arange(array.size(x, -2))[:, None] * array.arange(outputs) % length
    angle = cast(turns, FLOAT64) * (sign * 2 * np.pi) / length
    cos, sin = math.cos(angle), math.sin(angle)
    real, imaginary = x[..., 0] @ cos, x[..., 0] @ sin
    if fixed_dim(x, -1) == 2:
        real, imaginary = real - x[..., 1] @ sin, imaginary + x[..., 1] @ cos
    return array.stack([real, imaginary], -1)


@converter("DFT")
def dft(
    node: Node,
    x: V,
    length: V | None = None,
    axis: V | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> V:
    if isinstance(axis, V):
        (axis,) = fixed_integers(axis, "its axis")
    axis = as_axis((1 if node.opset < 20 else -2) if axis is None else axis, x.ndim)
    signal, given = array.moveaxis(x, axis, -2), array.size(x, axis)
    if inverse and onesided:
        n = 2 * (given - 1) if length is None else cast(scalar(length), given.dtype)
        # Each term stands for its mirror image too, except those that are their own.
        signal = signal[..., : n // 2 + 1, :]
        term = array.arange(array.size(signal, -2))
        weights = cast(array.where((term == 0) | (2 * term == n), 1, 2), FLOAT64)
        result = _transform(signal, n, n, 1, weights)[..., :1]
    else:
        n = given if length is None else cast(scalar(length), given.dtype)
        result = _transform(signal, n, n // 2 + 1 if onesided else n, 1 if inverse else -1)
    return array.moveaxis(cast(result / n if inverse else result, x.dtype), -2, axis)


@converter("STFT")
def stft(
    node: Node,
    x: V,
    step: V,
    window: V | None = None,
    length: V | None = None,
    *,
    onesided: int = 1,
) -> V:
    total = array.size(x, 1)
    if length is not None:
        n = cast(scalar(length), total.dtype)
    elif window is not None:
        n = array.size(window, 0)
    else:
        raise SameDiffError("it needs a window or a frame length")
    starts = array.arange(0, total - n + 1, scalar(step))
    frames = array.take(x if x.ndim == 3 else x[..., None], starts[:, None] + array.arange(n), 1)
    return cast(_transform(frames, n, n // 2 + 1 if onesided else n, -1, window), x.dtype)


@converter("MelWeightMatrix")
def mel_weight_matrix(node: Node, *inputs: V, output_datatype: int = 1) -> V:
    bands, length, rate, low, high = (fixed(x, "each of its inputs").item() for x in inputs)
    first, last = np.log10(1 + np.array([low, high]) / 700)
    mels = np.linspace(first, last, bands + 2, endpoint=False)
    edges = (length + 1) * 700 * (10**mels - 1) // rate
    left = edges[:-2]
    peak = edges[1:-1]
    right = edges[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(peak - left, 1)
    falling = (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.maximum(np.minimum(rising, falling), 0))
    return literal(weights, dtype_of(output_datatype))
