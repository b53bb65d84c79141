"""Writes small graphs without TensorFlow."""

from pathlib import Path

import numpy as np
from tensorboard.compat.proto import types_pb2

from samediff.tensorflow.messages import GraphDef

# `write_models.py` wrote it, as the model "function".
STEPPING = Path(__file__).parent / "files" / "stepping"
FLOAT, INT, STRING = types_pb2.DT_FLOAT, types_pb2.DT_INT32, types_pb2.DT_STRING
_CODES = {"float32": FLOAT, "int32": INT, "bool": types_pb2.DT_BOOL}


def node(name, op, *inputs, **attributes):
    """Each attribute is the fields of an AttrValue."""
    return {"name": name, "op": op, "input": inputs, "attr": attributes}


def shape(dims):
    return {"unknown_rank": True} if dims is None else {"dim": [{"size": n} for n in dims]}


def placeholder(name, dims, code=FLOAT):
    return node(name, "Placeholder", dtype={"type": code}, shape={"shape": shape(dims)})


def const(name, value, dtype="float32", after=()):
    array = np.asarray(value, dtype)
    tensor = {
        "dtype": _CODES[dtype],
        "tensor_shape": shape(array.shape),
        "tensor_content": array.tobytes(),
    }
    return node(name, "Const", *after, dtype={"type": _CODES[dtype]}, value={"tensor": tensor})


def graph(*nodes, **fields):
    return GraphDef(node=nodes, **fields)
