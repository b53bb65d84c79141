"""Colour spaces and adjustments. The three channels lie along `axis`, with values from 0 to 1."""

from collections.abc import Callable, Sequence

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, as_float, as_variable, cast, widened
from samediff.graph.types import HostArray, as_axis, may_equal
from samediff.ops.array import stack, unstack, where
from samediff.ops.math import clip, divide_no_nan, maximum, minimum

__all__ = [
    "adjust_contrast", "adjust_hue", "adjust_saturation", "hsv_to_rgb", "rgb_to_hsv", "rgb_to_yiq",
    "rgb_to_yuv", "yiq_to_rgb", "yuv_to_rgb",
]  # fmt: skip

V = SDVariable

# ITU-R BT.601: the luma, and the scaled differences of blue and red from it.
_LUMA = np.array([0.299, 0.587, 0.114])
_YUV = np.array([_LUMA, 0.492111 * ([0, 0, 1] - _LUMA), 0.877283 * ([1, 0, 0] - _LUMA)])
# NTSC's I and Q are V and U turned by 33 degrees.
_SIN, _COS = np.sin(np.radians(33)), np.cos(np.radians(33))
_YIQ = np.array([[1, 0, 0], [0, -_SIN, _COS], [0, _COS, _SIN]]) @ _YUV


def _per_pixel(function: Callable[[V, V, V], Sequence[V]], image: Operand, axis: int) -> V:
    image = as_float(image)
    if not may_equal((image.shape[as_axis(axis, image.ndim)],), (3,)):
        raise SameDiffError(f"Axis {axis} of {image} must hold 3 channels. Say which does: axis=.")
    channels = unstack(widened(image), axis, 3)
    return cast(stack(function(*channels), axis), image.dtype)


def _mixed(matrix: HostArray, image: Operand, axis: int) -> V:
    rows = matrix.tolist()
    return _per_pixel(lambda a, b, c: [p * a + q * b + r * c for p, q, r in rows], image, axis)


def _to_hsv(r: V, g: V, b: V) -> list[V]:
    value = maximum(maximum(r, g), b)
    chroma = value - minimum(minimum(r, g), b)
    sixths = where(value == r, g - b, where(value == g, 2 * chroma + b - r, 4 * chroma + r - g))
    return [divide_no_nan(sixths, 6 * chroma) % 1, divide_no_nan(chroma, value), value]


def _to_rgb(hue: V, saturation: V, value: V) -> list[V]:
    sectors = ((offset + 6 * hue) % 6 for offset in (5, 3, 1))
    return [value * (1 - saturation * clip(minimum(k, 4 - k), 0, 1)) for k in sectors]


def rgb_to_hsv(image: Operand, axis: int = -3) -> V:
    """RGB [..., 3, H, W] as hue (in turns), saturation and value. Grey has hue 0."""
    return _per_pixel(_to_hsv, image, axis)


def hsv_to_rgb(image: Operand, axis: int = -3) -> V:
    """The inverse of `rgb_to_hsv`."""
    return _per_pixel(_to_rgb, image, axis)


def rgb_to_yuv(image: Operand, axis: int = -3) -> V:
    """RGB [..., 3, H, W] as the luma and chroma of PAL."""
    return _mixed(_YUV, image, axis)


def yuv_to_rgb(image: Operand, axis: int = -3) -> V:
    """The inverse of `rgb_to_yuv`."""
    return _mixed(np.linalg.inv(_YUV), image, axis)


def rgb_to_yiq(image: Operand, axis: int = -3) -> V:
    """RGB [..., 3, H, W] as the luma and chroma of NTSC."""
    return _mixed(_YIQ, image, axis)


def yiq_to_rgb(image: Operand, axis: int = -3) -> V:
    """The inverse of `rgb_to_yiq`."""
    return _mixed(np.linalg.inv(_YIQ), image, axis)


def adjust_hue(image: Operand, delta: Operand, axis: int = -3) -> V:
    """RGB [..., 3, H, W] with `delta` turns added to its hue; `delta` broadcasts to [..., H, W]."""

    def adjust(r: V, g: V, b: V) -> list[V]:
        hue, saturation, value = _to_hsv(r, g, b)
        return _to_rgb(hue + delta, saturation, value)

    return _per_pixel(adjust, image, axis)


def adjust_saturation(image: Operand, factor: Operand, axis: int = -3) -> V:
    """RGB [..., 3, H, W] with its saturation times `factor`, and held between 0 and 1."""

    def adjust(r: V, g: V, b: V) -> list[V]:
        hue, saturation, value = _to_hsv(r, g, b)
        return _to_rgb(hue, clip(saturation * factor, 0, 1), value)

    return _per_pixel(adjust, image, axis)


def adjust_contrast(image: Operand, factor: Operand) -> V:
    """[..., H, W] with each pixel's distance from its channel's mean times `factor`."""
    image = as_float(image)
    mean = image.mean((-2, -1), keepdims=True)
    return (image - mean) * as_variable(factor, image.dtype) + mean
