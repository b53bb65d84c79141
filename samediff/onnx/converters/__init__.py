"""The converters, one family a file. An op with none is built from its function in the standard."""

from samediff.onnx.converters import (  # noqa: F401
    attention,
    control,
    convolution,
    creation,
    elementwise,
    filtering,
    fused,
    grouped_attention,
    indexing,
    ngrams,
    nn,
    quantization,
    recurrent,
    reductions,
    resize,
    rotary,
    sampling,
    sequences,
    shapes,
    signal,
)
