"""Resizing, as matrix products: runtimes limit the axes and filters of theirs."""

from typing import Any

from samediff.graph import SDVariable
from samediff.graph.types import FLOAT32
from samediff.onnx.writer import Value, Writer, exporter
from samediff.ops.image.filters import resized_by_products


@exporter("resize")
def resize(w: Writer, op: Any, x: SDVariable, sizes: SDVariable) -> Value:
    return resized_by_products(op, x, sizes, FLOAT32)
