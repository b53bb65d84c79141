"""Finds layer norm and RMS norm."""

import math

from samediff.compiler.fusions.fusion import Fusion, NoFit, as_wide_as
from samediff.compiler.patterns import Match, Number, Pattern, Value, node
from samediff.graph import SDVariable
from samediff.graph.types import concrete
from samediff.ops.math.reductions import Sum
from samediff.ops.nn.normalization import Normalize


def _average(values: Pattern, name: str) -> Pattern:
    return Number(f"{name} factor") * (
        node("mean", values, name=name) | node("sum", values, name=name)
    )


def _over_root(numerator: Pattern, radicand: Pattern) -> Pattern:
    root = node("sqrt", radicand)
    return numerator / root | numerator * (
        node("rsqrt", radicand) | node("reciprocal", root) | 1 / root
    )


def _product(a: Pattern, b: Pattern) -> Pattern:
    """Of just these two, where `*` would take any grouping."""
    return node("multiply", a, b) | node("multiply", b, a)


x, deviation = Value("x"), Value("deviation")
_CENTERED = (x - _average(x, "mean")).named("deviation")
_SQUARES = _average(deviation * deviation, "variance")


def _shifted_variance(values: Pattern) -> Pattern:
    """E[v²] - E[v]², which no shift of the values changes."""
    shift = _average(values, "shift").named("shift's value")
    difference = _average(values * values, "variance") - shift * shift
    return difference | node("maximum", difference, 0) | node("maximum", 0, difference)


_VARIANCE = _SQUARES | _shifted_variance(deviation) | _shifted_variance(x)
_NUMERATOR, _RADICAND = _CENTERED | deviation, _VARIANCE + Number("epsilon") | _VARIANCE
# Keras puts the gain into the factor.
_WITH_GAIN = _product(_NUMERATOR, _product(node("rsqrt", _RADICAND), Value("gain")))
_NORM = _over_root(_NUMERATOR, _RADICAND) | _WITH_GAIN


def _build(m: Match, y: SDVariable) -> SDVariable:
    is_centered, axes = "mean" in m.bound, m["variance"].axes
    if "shift" in m.bound and not is_centered:
        raise NoFit("it divides by the deviation, but keeps the mean")
    for name in (each for each in ("variance", "mean", "shift") if each in m.bound):
        op = m[name]
        dims = concrete(op.args[0].shape)
        count = math.prod(dims[axis] for axis in op.axes) if isinstance(op, Sum) else 1
        if not op.keepdims or op.axes != axes or not m.is_near(m[f"{name} factor"] * count, 1):
            raise NoFit(f"its {name} is not an average over the axes {axes}")
    source = as_wide_as(m["x" if is_centered else "deviation"], y)
    z = Normalize.of(source, axes=axes, epsilon=m.bound.get("epsilon", 0.0), center=is_centered)
    return z * m["gain"] if "gain" in m.bound else z


fuse_norms = Fusion({"sqrt", "rsqrt"}, _NORM, _build)
