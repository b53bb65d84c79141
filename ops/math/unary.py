"""Functions of one number."""

import numpy as np
from jax import lax
from jax import numpy as jnp

from samediff.ops.array import where
from samediff.ops.elementwise import UnaryFunction, known_as, unary

__all__ = [
    "abs", "ceil", "cos", "erf", "exp", "expm1", "floor", "log", "log1p", "negative",
    "reciprocal", "round", "rsqrt", "sign", "sin", "sqrt", "square", "tanh", "trunc",
]  # fmt: skip

negative = unary(
    "negative",
    "-x.",
    jnp.negative,
    lambda g, x, y: -g,
    promotion="same",
    takes_booleans=False,
    **known_as("Neg"),
)
abs = unary(
    "abs",
    "The absolute value; its gradient at 0 is 1.",
    jnp.abs,
    lambda g, x, y: where(x >= 0, g, -g),
    promotion="same",
    **known_as("Abs"),
)
square = unary(
    "square",
    "x * x.",
    lambda x: x * x,
    lambda g, x, y: g * (2 * x),
    promotion="same",
    precision="full",
    **known_as(None, "Square"),
)
reciprocal = unary(
    "reciprocal",
    "1 / x.",
    jnp.reciprocal,
    lambda g, x, y: -g * y * y,
    precision="full",
    **known_as("Reciprocal"),
)
sqrt = unary("sqrt", "The square root.", jnp.sqrt, lambda g, x, y: g / (2 * y), **known_as("Sqrt"))
rsqrt = unary(
    "rsqrt",
    "1 / sqrt(x).",
    lax.rsqrt,
    lambda g, x, y: -0.5 * g * y / x,
    precision="full",
    **known_as(None, "Rsqrt"),
)
exp = unary(
    "exp", "e to the power x.", jnp.exp, lambda g, x, y: g * y, precision="full", **known_as("Exp")
)
expm1 = unary(
    "expm1",
    "exp(x) - 1, exact near 0.",
    jnp.expm1,
    lambda g, x, y: g * exp(x),
    precision="full",
    **known_as(None, "Expm1"),
)
log = unary(
    "log",
    "The natural logarithm.",
    jnp.log,
    lambda g, x, y: g / x,
    precision="full",
    **known_as("Log"),
)
log1p = unary(
    "log1p",
    "log(1 + x), exact near 0.",
    jnp.log1p,
    lambda g, x, y: g / (1 + x),
    precision="full",
    **known_as(None, "Log1p"),
)
sin = unary("sin", "The sine.", jnp.sin, lambda g, x, y: g * cos(x), **known_as("Sin"))
cos: UnaryFunction = unary(
    "cos", "The cosine.", jnp.cos, lambda g, x, y: -g * sin(x), **known_as("Cos")
)
tanh = unary(
    "tanh", "The hyperbolic tangent.", jnp.tanh, lambda g, x, y: g * (1 - y * y), **known_as("Tanh")
)
erf = unary(
    "erf",
    "The error function.",
    lax.erf,
    lambda g, x, y: g * (2 / np.sqrt(np.pi) * exp(-(x * x))),
    **known_as("Erf"),
)

sign = unary(
    "sign",
    "-1, 0 or 1.",
    jnp.sign,
    None,
    promotion="same",
    takes_booleans=False,
    **known_as("Sign"),
)
floor = unary("floor", "Rounds down.", jnp.floor, None, promotion="same", **known_as("Floor"))
ceil = unary("ceil", "Rounds up.", jnp.ceil, None, promotion="same", **known_as("Ceil"))
trunc = unary("trunc", "Rounds towards 0.", jnp.trunc, None, promotion="same")
round = unary(
    "round",
    "Rounds to the nearest integer, halves to even.",
    jnp.round,
    None,
    promotion="same",
    takes_booleans=False,
    **known_as("Round"),
)
