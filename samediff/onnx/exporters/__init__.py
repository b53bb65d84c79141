"""The exporters of the ops that are not one ONNX op with the same inputs and attributes."""

from samediff.onnx.exporters import arithmetic, arrays, control, image, nn, windows  # noqa: F401
