import functools

import numpy as np
import scipy.special
from hypothesis import strategies as st

from samediff.ops.bitwise.bitcast import BitCast
from samediff.testing import RandomArray
from tests.catalogue.kit import (
    INTEGER_DTYPES,
    anything,
    array_of,
    between,
    booleans,
    broadcasting,
    case,
    dtypes,
    floats,
    integers,
    numbers,
    one_of,
    shapes,
)

DOMAINS = {
    (-3, 3): "arcsinh arctan cos cosh exp expm1 sin sinh tanh",
    (-0.9, 0.9): "arccos arcsin arctanh log1p tan",
    (0.2, 4): "log log10 log2 reciprocal sqrt",
    (1.2, 4): "arccosh",
}
for domain, names in DOMAINS.items():
    for name in names.split():
        case(f"math.{name}", getattr(np, name), floats(*domain))
for name in ("abs", "ceil", "floor", "negative", "round", "sign", "square", "trunc"):
    case(f"math.{name}", getattr(np, name), numbers())
case("math.rsqrt", lambda x: x**-0.5, floats(0.2, 4))
case("math.erf", scipy.special.erf, floats())
case("math.erfc", scipy.special.erfc, floats())
case("math.lgamma", scipy.special.gammaln, floats(0.2, 5))
case("math.digamma", scipy.special.digamma, floats(0.2, 5) | floats(-12.8, -12.2))
case("math.erfinv", scipy.special.erfinv, floats(-0.9, 0.9))


def with_specials(x):
    return np.select([x < -1.4, x < -0.8, x > 1.4], [-np.inf, np.nan, np.inf], x)


for name in ("isfinite", "isinf", "isnan"):
    case(f"math.{name}", getattr(np, name), shapes().map(between(-2, 2, transform=with_specials)))


def pairs(dtype_strategy):
    def of(dtype):
        return broadcasting(*[functools.partial(array_of, dtype=dtype)] * 2)

    return dtype_strategy.flatmap(of)


COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
for name in ("add", "subtract", "multiply", "maximum", "minimum", *COMPARISONS):
    case(f"math.{name}", getattr(np, name), pairs(dtypes()))
for name in ("logical_and", "logical_or", "logical_xor"):
    case(f"math.{name}", getattr(np, name), pairs(one_of("bool", "int32", "float64")))
case("math.logical_not", np.logical_not, anything())


def away_from_zero(x):
    return np.where(x < 0, x - 1, x + 1)


def quotients(dtype):
    divisor = between(-2, 2, dtype=dtype, transform=away_from_zero)
    return broadcasting(between(-9, 9, dtype=dtype), divisor)


for name in ("divide", "floor_divide", "fmod", "mod"):
    case(f"math.{name}", getattr(np, name), one_of("float64", "int32").flatmap(quotients))
case("math.divide_no_nan", np.divide, quotients("float64"))
case("math.arctan2", np.arctan2, quotients("float64"))
case("math.logaddexp", np.logaddexp, pairs(one_of("float64")))
case("math.power", np.power, broadcasting(between(0.3, 2), between(-2, 2)))
case("math.power-whole", np.power, st.tuples(floats(-2, -0.5), one_of(3, 2, -1, 0, 1, -2)))
case(
    "math.power-integers",
    np.power,
    broadcasting(between(-3, 3, dtype="int32"), between(0, 4, dtype="int32")),
)
case("math.clip", np.clip, broadcasting(between(-2, 2), between(-1, 0), between(0.1, 1)))
case(
    "array.where",
    np.where,
    broadcasting(booleans, RandomArray, RandomArray),
)
case("array.identity", lambda x: x, anything())
case(
    "array.astype",
    lambda x, dtype: x.astype(dtype),
    st.tuples(anything(), one_of("float64", "int32", "bool", "int8")),
    plain_types=False,
)


def bits(second):
    def of(dtype):
        width = 8 * np.dtype(dtype).itemsize
        return broadcasting(
            lambda shape: integers(shape, -(2**64), 2**64, dtype),
            lambda shape: integers(shape, *second(width), dtype),
        )

    return one_of(*INTEGER_DTYPES).flatmap(of)


def rotate(x, count, direction):
    width = 8 * x.dtype.itemsize

    def one(value, count):
        digits, count = f"{int(value) % 2**width:0{width}b}", direction * int(count) % width
        return int(digits[count:] + digits[:count], 2)

    return np.vectorize(one, [np.uint64])(x, count).astype(x.dtype)


for name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    case(f"bitwise.{name}", getattr(np, name), bits(lambda width: (-(2**64), 2**64)))
for name in ("left_shift", "right_shift"):
    case(f"bitwise.{name}", getattr(np, name), bits(lambda width: (0, width + 2)))
for name, direction in (("rotate_left", 1), ("rotate_right", -1)):
    reference = functools.partial(rotate, direction=direction)
    case(f"bitwise.{name}", reference, bits(lambda width: (-width, 2 * width)))
words = bits(lambda width: (0, 0)).map(lambda pair: pair[0])
case("bitwise.invert", np.invert, words | shapes().map(booleans))
case(
    "bitcast",
    lambda x: x.view(f"u{x.itemsize}"),
    words,
    lambda sd, x: BitCast.of(x, dtype=np.dtype(f"u{x.dtype.itemsize}")),
)
case("bitwise.bitwise_count", lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")), words)
