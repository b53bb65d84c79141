"""Run by TensorFlow's Python: prints the definitions of some ops, as JSON."""

import json
import sys

import tensorflow  # noqa: F401  (registers the ops)
from tensorflow.python.framework import op_def_registry

if __name__ == "__main__":
    found = filter(None, map(op_def_registry.get, sys.argv[1:]))
    print(json.dumps({op.name: op.SerializeToString().hex() for op in found}))
