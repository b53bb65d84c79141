"""Fourier transforms and the mel filter bank.

The transforms run in float64: ONNX's cases allow a term that is 0 less than float32's rounding.
"""

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import SDVariable, cast, literal
from samediff.graph.types import FLOAT64, as_axis
from samediff.importing.values import fixed, fixed_dim, fixed_integers, scalar
from samediff.onnx.registry import Node, converter
from samediff.onnx.tensors import dtype_of
from samediff.ops import array, fft
from samediff.ops.array.sizes import as_size
from samediff.ops.fft.short_time import framed

V = SDVariable


def _transform(x: V, n: V | None, axis: int, inverse: int, onesided: int) -> V:
    """ONNX's DFT, whose input and output have a last axis of 1 if they are real."""
    is_real = fixed_dim(x, -1) == 1
    if is_real and onesided and not inverse:
        return fft.rfft(x[..., 0], n, axis)
    x = array.concatenate([x, array.zeros_like(x)], -1) if is_real else x
    if inverse:
        return fft.irfft(x, n, axis)[..., None] if onesided else fft.ifft(x, n, axis)
    y = fft.fft(x, n, axis)
    return y[(*[slice(None)] * axis, slice(array.size(y, axis) // 2 + 1))] if onesided else y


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
    n = None if length is None else scalar(length)
    return cast(_transform(cast(x, FLOAT64), n, axis, inverse, onesided), x.dtype)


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
    if length is not None:
        n = as_size(scalar(length))
    elif window is not None:
        n = array.size(window, 0)
    else:
        raise SameDiffError("it needs a window or a frame length")
    signal, step = cast(x if x.ndim == 3 else x[..., None], FLOAT64), as_size(scalar(step))
    if onesided and fixed_dim(signal, -1) == 1:
        return cast(fft.stft(signal[..., 0], n, step, window=window), x.dtype)
    return cast(_transform(framed(signal, n, step, window, 1), n, 2, 0, onesided), x.dtype)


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
