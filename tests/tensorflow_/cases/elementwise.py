"""Elementwise ops, on integers and edge values too."""

import numpy as np

from tests.tensorflow_.cases import case, floats

A, B = floats(3, 4), floats(4, seed=1)
EDGES = np.float32([-np.inf, -49, -2.5, -1, -0.5, -0.0, 0, 0.1, 0.5, 1, 1.5, 49, np.inf, np.nan])
WHOLE = np.array([-128, -7, -2, 1, 3, 7, 127])


def each(names, *arguments):
    """The ops of these names on the same inputs, which have these `arguments`."""
    return lambda tf, *inputs: [
        getattr(tf.raw_ops, name)(**dict(zip(arguments, inputs, strict=True)))
        for name in names.split()
    ]


for name in [
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Digamma",
    "Erf", "Erfc", "Erfinv", "Exp", "Expm1", "Floor", "Inv", "IsFinite", "IsInf", "IsNan", "Lgamma",
    "Log", "Log1p", "Ndtri", "Neg", "Reciprocal", "Rint", "Round", "Rsqrt", "Sigmoid", "Sign",
    "Sin", "Sinh", "Sqrt", "Square", "Tan", "Tanh",
]:  # fmt: skip
    case(f"edges_{name}", each(name, "x"), EDGES, gradients=False)
for name in [
    "Atan2", "Div", "DivNoNan", "Equal", "FloorDiv", "FloorMod", "GreaterEqual", "Less", "Maximum",
    "Minimum", "Mod", "MulNoNan", "NotEqual", "Pow", "RealDiv", "SquaredDifference", "TruncateDiv",
    "Xdivy", "Xlog1py", "Xlogy",
]:  # fmt: skip
    case(f"edges_{name}", each(name, "x", "y"), EDGES[:, None], EDGES, gradients=False)
for dtype in ("int8", "uint8", "int32", "int64"):
    case(
        f"integers_{dtype}",
        each("Div FloorDiv FloorMod TruncateDiv Maximum Mul Sub LeftShift RightShift", "x", "y"),
        WHOLE.astype(dtype)[:, None],
        WHOLE.astype(dtype),
    )
    case(f"bits_{dtype}", each("PopulationCount Invert", "x"), WHOLE.astype(dtype))
case("remainders", each("Mod TruncateMod SquaredDifference", "x", "y"), WHOLE[:, None], WHOLE)
case("signed", each("Abs Neg Round Sign Square", "x"), WHOLE)
for dtype in ("float32", "float64"):
    case(
        f"whole_ratios_{dtype}",
        lambda tf, x: [x // 49, x // 41, tf.truncatediv(x, -tf.constant(49, x.dtype))],
        np.arange(0, 2010, dtype=dtype),
        gradients=False,
    )
case("slopes", each("Div DivNoNan MulNoNan SquaredDifference Xdivy", "x", "y"), A, B)
case("slopes_at_zero", each("DivNoNan MulNoNan", "x", "y"), A, B * np.float32([0, 1, 0, 1]))
# At x = 0, TensorFlow gives Xdivy no slope, and we give it the true one.
case("logarithms", each("Xlogy Xlog1py", "x", "y"), A * (A > 0), abs(B))
case(
    "comparisons",
    lambda tf, a, b: [
        tf.raw_ops.Equal(x=a, y=a[:, :3], incompatible_shape_error=False),
        tf.raw_ops.NotEqual(x=a, y=b[:3], incompatible_shape_error=False),
        tf.raw_ops.Equal(x=a, y=a[0], incompatible_shape_error=False),
        tf.raw_ops.ApproximateEqual(x=a, y=a * 1.00001),
        tf.raw_ops.ApproximateEqual(x=a, y=-a, tolerance=2),
    ],
    A,
    B,
)
case(
    "sums",
    lambda tf, x: (tf.add_n([x, x * x, -x]), tf.raw_ops.AccumulateNV2(inputs=[x, x], shape=(3, 4))),
    A,
    gradients=False,
)
case(
    "clip",
    lambda tf, x, low: [
        tf.raw_ops.ClipByValue(t=x, clip_value_min=low, clip_value_max=high) for high in (1.0, -1.0)
    ],
    A,
    np.float32(-0.5),
    gradients=False,
)
case(
    "bitcast",
    lambda tf, x: [
        tf.bitcast(x, tf.int32),
        tf.bitcast(x, tf.int8),
        tf.bitcast(x, tf.int64),
        tf.bitcast(tf.bitcast(x, tf.uint16), tf.float32),
        tf.bitcast(x[:0], tf.float64),
    ],
    floats(3, 2),
    gradients=False,
    any_batch=True,
)

POSITIVE = floats(3, 4, low=0.2, high=6)
case("incomplete_gamma", each("Igamma Igammac", "a", "x"), POSITIVE, POSITIVE[0])
LIMITS = np.float64([-1, 0, 0.5, 1, 300, np.nan])
case("gamma_edges", each("Igamma Igammac", "a", "x"), LIMITS[:, None], LIMITS, gradients=False)
case("incomplete_beta", each("Betainc", "a", "b", "x"), POSITIVE, np.float32(2), POSITIVE[::-1] / 7)
case("zeta", each("Zeta", "x", "q"), POSITIVE + 1, POSITIVE[0])
case("normal_quantiles", each("Ndtri Digamma", "x"), POSITIVE / 7)
# Below about -10, TensorFlow loses the series. The catalogue holds ours against SciPy there.
PLACES = np.float32([-5.25, -2, -1.25, 0, 0.5, 7])
ORDERS = np.float32([-1, 0, 0.5, 1, 2, 2.5, 3])[:, None]
case("zeta_edges", each("Zeta", "x", "q"), ORDERS, PLACES, gradients=False)
case("polygamma", each("Polygamma", "a", "x"), np.float32([[0], [1], [4]]), POSITIVE + 1)
case("polygamma_edges", each("Polygamma", "a", "x"), ORDERS, PLACES[PLACES != 0], gradients=False)
