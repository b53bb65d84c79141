"""TensorFlow's graphs, read without TensorFlow. `SameDiff.from_tensorflow` is the usual way in."""

from samediff.errors import SameDiffError

try:
    import google_crc32c  # noqa: F401
    import tensorboard  # noqa: F401
except ImportError as error:
    raise SameDiffError(
        "Reading TensorFlow's files needs two small packages, and not TensorFlow. Install them "
        "with: pip install tensorboard google-crc32c"
    ) from error

from samediff.tensorflow import converters  # noqa: F401  (fills the registry)
from samediff.tensorflow.importer import import_model as import_model
from samediff.tensorflow.registry import TensorFlowNode, converter

__all__ = ["TensorFlowNode", "converter"]
