"""The exporters of the ops that are not one ONNX op with the same inputs and attributes."""

from samediff.onnx.exporters import (  # noqa: F401
    arithmetic,
    arrays,
    control,
    image,
    nn,
    quantization,
    recurrent,
    signal,
    windows,
)
