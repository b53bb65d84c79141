"""One family of TensorFlow's ops a file. Importing them fills the registry."""

from samediff.tensorflow import loops  # noqa: F401
from samediff.tensorflow.converters import (  # noqa: F401
    control,
    convolution,
    indexing,
    lists,
    normalization,
    products,
    shapes,
)
