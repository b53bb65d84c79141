"""Rounding to stored values, and back."""

import numpy as np

from tests.catalogue.kit import case, floats, integers, shapes

SCALE, ZERO = 2**-6, 40


def steps(x):
    return np.round(x / SCALE) + ZERO


def rounded(x):
    return (steps(x).clip(-128, 127) - ZERO) * SCALE


def rounded_with_gradient(sd, x):
    y = sd.nn.fake_quantize(x, SCALE, ZERO)
    return y, sd.grad(y * y / 2, x)


case(
    "nn.quantize",
    lambda x: steps(x).clip(-128, 127).astype("int8"),
    floats(),
    lambda sd, x: sd.nn.quantize(x, SCALE, ZERO),
)
case(
    "nn.dequantize",
    lambda stored, scale: (stored.astype(int) - ZERO) * scale,
    shapes().flatmap(
        lambda shape: floats(0.5, 2, max_rank=0).map(
            lambda scale: (integers(shape, -128, 127, "int8"), scale)
        )
    ),
    lambda sd, stored, scale: sd.nn.dequantize(stored, scale, ZERO),
)
# Its gradient is not the derivative, so it is checked as a value.
case(
    "nn.fake_quantize",
    lambda x: (rounded(x), np.where(steps(x) <= 127, rounded(x), 0)),
    floats(),
    rounded_with_gradient,
    order=0,
)
