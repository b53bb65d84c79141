"""ONNX in and out. `SameDiff.from_onnx` and `sd.to_onnx` are the usual ways in."""

from samediff.errors import SameDiffError

try:
    import onnx  # noqa: F401
except ImportError as error:
    raise SameDiffError("Reading and writing ONNX needs a package: pip install onnx") from error

from samediff.onnx import converters  # noqa: F401  (fills the registry)
from samediff.onnx.exporter import export_model as export_model
from samediff.onnx.importer import import_model as import_model
from samediff.onnx.registry import Node, converter

__all__ = ["Node", "converter"]
