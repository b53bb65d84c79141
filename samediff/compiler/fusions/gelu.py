"""Finds GELU, however an exporter has ordered and grouped its factors."""

import math

from samediff.compiler.fusions.fusion import Fusion, NoFit, as_wide_as
from samediff.compiler.patterns import Match, Number, Value, node
from samediff.graph import SDVariable
from samediff.ops.nn.activations import GELU_CUBIC, GELU_SLOPE, gelu_erf, gelu_tanh

x = Value("x")
a, b, c, d, e, f = map(Number, "abcdef")

_ERF = node("erf", d * x)
_TANH = node("tanh", d * (e * x + f * x * x * x) | d * x * (e + f * x * x))
_CURVE = _ERF | _TANH
_GELU = a * x * (b + c * _CURVE) | a * (b * x + c * x * _CURVE)
_TAIL = a * x * (node("erfc", d * -x) | node("erfc", -(d * x)))


def _build(m: Match, y: SDVariable) -> SDVariable:
    is_tanh = "f" in m.bound
    constants = [(m["a"] * m.bound.get(name, 1), 0.5) for name in "bc"]
    if is_tanh:
        constants += [(m["d"] * m["e"], GELU_SLOPE), (m["d"] * m["f"], GELU_SLOPE * GELU_CUBIC)]
    else:
        constants += [(m["d"], math.sqrt(0.5))]
    if not all(m.is_near(*pair) for pair in constants):
        raise NoFit("its constants are not GELU's")
    return (gelu_tanh if is_tanh else gelu_erf)(as_wide_as(m["x"], y))


fuse_gelu = Fusion({"erf", "erfc", "tanh"}, _GELU | _TAIL, _build)
