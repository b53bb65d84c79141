"""One family of TensorFlow's ops a file. Importing them fills the registry."""

from samediff.tensorflow import loops  # noqa: F401
from samediff.tensorflow.converters import (  # noqa: F401
    activations,
    arrangements,
    colours,
    control,
    convolution,
    diagonals,
    draws,
    elementwise,
    filtering,
    indexing,
    linalg,
    lists,
    normalization,
    ordering,
    patches,
    products,
    quantization,
    recurrent,
    resizing,
    scattering,
    segments,
    shapes,
    stateless,
    suppression,
)
