"""The converters, one family a file. An op with none is built from its function in the standard."""

from samediff.onnx.converters import (  # noqa: F401
    control,
    convolution,
    creation,
    elementwise,
    filtering,
    indexing,
    nn,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    signal,
)
