"""Finds GELU where it is spelled out in small ops.

Exporters order and group its factors in many ways. So instead of listing the spellings, this
evaluates each small formula of smooth ops around an erf or a tanh, and compares the curves.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from samediff.compiler.passes.patterns import fusing, scalar
from samediff.graph import DynamicCustomOp, SDVariable
from samediff.graph.rewrite import Variables, rewrite
from samediff.graph.types import FLOAT64, HostArray
from samediff.ops.nn.activations import GELU_CUBIC, GELU_SLOPE, gelu_erf, gelu_tanh

_erf = np.vectorize(math.erf)
_SMOOTH: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "multiply", "divide", "square", "tanh")},
    "integer_power": lambda x, exponent: x**exponent,
    "erf": _erf,
}
_DEEPEST = 8
_X = np.array([-7.3, -3.1, -2.2, -1.3, -0.6, 0.2, 0.9, 1.7, 2.6, 4.1, 9.7])
_CURVES = (
    (gelu_erf, 0.5 * _X * (1 + _erf(_X / math.sqrt(2)))),
    (gelu_tanh, 0.5 * _X * (1 + np.tanh(GELU_SLOPE * (_X + GELU_CUBIC * _X**3)))),
)


def fuse_gelu(outputs: Variables) -> Variables:
    """Replaces each spelled-out GELU by the op."""
    depth: dict[SDVariable, int] = {}  # of smooth ops since an erf or a tanh

    def fuse(op: DynamicCustomOp) -> Variables | None:
        y = op.outputs[0]
        if op.op_name in ("erf", "tanh"):
            depth[y] = 0
        elif op.op_name in _SMOOTH and (below := [depth[x] for x in op.args if x in depth]):
            depth[y] = min(below) + 1
        if not 0 < depth.get(y, 0) <= 4:
            return None
        # Constants are often written to 8 digits, which is exact for float32 but not for float64.
        tolerance = 1e-14 if y.dtype == FLOAT64 else 2e-7
        for x in dict.fromkeys(_candidates(y, 3)):
            curve = _curve(y, x, _DEEPEST) if x.shape == y.shape else None
            for function, expected in _CURVES if curve is not None else ():
                if np.allclose(curve, expected, tolerance, tolerance):  # type: ignore[arg-type]
                    with fusing(op, [x]):
                        return [function(x)]
        return None

    return rewrite(outputs, fuse)


def _candidates(y: SDVariable, levels: int) -> list[SDVariable]:
    """GELU's input is one of its outer factors."""
    if not levels or y.op is None or y.op.op_name not in _SMOOTH:
        return []
    return [v for x in y.op.args if not x._static for v in (x, *_candidates(x, levels - 1))]


def _curve(y: SDVariable, x: SDVariable, levels: int) -> HostArray | float | None:
    """`y` at the sample points, if it is a smooth function of `x` alone."""
    if y is x:
        return _X
    if y._static:
        return scalar(y)
    if not levels or y.op is None or y.op.op_name not in _SMOOTH:
        return None
    values = []
    for arg in y.op.args:
        if (value := _curve(arg, x, levels - 1)) is None:
            return None
        values.append(np.asarray(value))
    with np.errstate(all="ignore"):
        return np.asarray(_SMOOTH[y.op.op_name](*values, **y.op.attributes))
