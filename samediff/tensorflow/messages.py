"""TensorFlow's protobuf messages. TensorBoard has all but three small ones."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from tensorboard.compat.proto import (
    graph_pb2,
    meta_graph_pb2,
    tensor_shape_pb2,
    trackable_object_graph_pb2,
    variable_pb2,
)

_Field = descriptor_pb2.FieldDescriptorProto
_NUMBER, _CHECKSUM = {"type": _Field.TYPE_INT64}, {"type": _Field.TYPE_FIXED32}
_MANY = {"label": _Field.LABEL_REPEATED}


def _message(name: str, **fields: dict[str, Any]) -> Any:
    """A message whose fields are numbered from 1."""
    needs = [each.DESCRIPTOR.name for each in (meta_graph_pb2, tensor_shape_pb2)]
    file = descriptor_pb2.FileDescriptorProto(
        name=f"samediff/{name}.proto", package="samediff", syntax="proto3", dependency=needs
    )
    message = file.message_type.add(name=name)
    for number, (field, kind) in enumerate(fields.items(), 1):
        message.field.add(name=field, number=number, **kind)
    described = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(described.message_types_by_name[name])


GraphDef, VariableDef = graph_pb2.GraphDef, variable_pb2.VariableDef
ObjectGraph = trackable_object_graph_pb2.TrackableObjectGraph
SavedModel = _message(
    "SavedModel",
    saved_model_schema_version=_NUMBER,
    meta_graphs={"type_name": ".tensorboard.MetaGraphDef", **_MANY},
)
BundleHeader = _message("BundleHeader", shards=_NUMBER, is_big_endian=_NUMBER)
BundleEntry = _message(
    "BundleEntry",
    dtype=_NUMBER,
    shape={"type_name": ".tensorboard.TensorShapeProto"},
    shard=_NUMBER,
    offset=_NUMBER,
    size=_NUMBER,
    checksum=_CHECKSUM,
    slices={"type": _Field.TYPE_BYTES, **_MANY},
)
