"""Finds log-softmax, which as it is spelled rounds the logarithm of a likely class to 0."""

from samediff.compiler.fusions.fusion import Fusion, NoFit, as_wide_as
from samediff.compiler.patterns import Match, Value, node
from samediff.graph import SDVariable
from samediff.ops.nn.softmaxes import log_softmax

x, shifted = Value("x"), Value("shifted")
_SHIFTED = (x - node("max", x, name="peak")).named("shifted")
_LOG_SOFTMAX = _SHIFTED - node("log", node("sum", node("exp", shifted), name="total"))


def _build(m: Match, y: SDVariable) -> SDVariable:
    peak, total = m["peak"], m["total"]
    if not (peak.keepdims and total.keepdims and peak.axes == total.axes and len(peak.axes) == 1):
        raise NoFit("its maximum and its sum are not over one and the same axis")
    return log_softmax(as_wide_as(m["x"], y), peak.axes[0])


fuse_log_softmax = Fusion({"log"}, _LOG_SOFTMAX, _build)
