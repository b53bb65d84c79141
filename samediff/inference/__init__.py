"""Serving a graph: an engine, its execution contexts, and the tools to look inside them."""

from samediff.inference.comparison import Deviation
from samediff.inference.context import ExecutionContext
from samediff.inference.engine import Engine
from samediff.inference.errors import EngineError, ErrorCode, ErrorRecorder
from samediff.inference.inspector import Inspection, Layer
from samediff.inference.plan import Binding
from samediff.inference.profiler import Profiler
from samediff.inference.profiles import Range
from samediff.inference.request import Request

__all__ = [
    "Binding",
    "Deviation",
    "Engine",
    "EngineError",
    "ErrorCode",
    "ErrorRecorder",
    "ExecutionContext",
    "Inspection",
    "Layer",
    "Profiler",
    "Range",
    "Request",
]
