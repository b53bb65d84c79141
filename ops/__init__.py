"""The op catalogue. Each package here is a namespace of a graph: `math` is `sd.math`."""

if __name__ != "samediff.ops":
    raise ImportError("This folder is part of samediff. Import it as samediff.ops.")

from samediff.graph.builder import OpBuilder
from samediff.ops.control.loop import Loop, Recurrence
from samediff.ops.gradient.control import StopGradient

__all__ = ["Loop", "OpBuilder", "Recurrence", "StopGradient"]
