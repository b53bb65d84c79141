"""Reads a model, and says what is wrong with a file that is not one."""

import os
from pathlib import Path
from typing import NamedTuple, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from samediff.errors import SameDiffError
from samediff.importing.files import HDF5, ZIP, other_format

Source: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

_OTHER_FORMATS = {
    ZIP: "a zip archive, as PyTorch and Keras checkpoints are. Export the model to ONNX",
    HDF5: "an HDF5 file, as Keras writes. Export the model to ONNX",
}


class Model(NamedTuple):
    """A model whose external data is still on disk, and the file that it came from."""

    proto: onnx.ModelProto
    path: Path | None


def read_model(source: Source) -> Model:
    """The model in a file, in bytes, or as it is given."""
    if isinstance(source, onnx.ModelProto):
        if not source.HasField("graph") or not source.opset_import:
            raise SameDiffError(
                "The model lacks its graph or its opsets. Make it with onnx.helper.make_model."
            )
        return Model(source, None)
    if isinstance(source, bytes | bytearray | memoryview):
        return Model(_parse(bytes(source), "The data"), None)
    if not isinstance(source, str | os.PathLike):
        raise SameDiffError(
            f"Expected a path, bytes or an onnx.ModelProto, but got a {type(source).__name__}."
        )
    path = Path(source).expanduser()
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SameDiffError(
            f"Cannot read {str(path)!r}: {error.strerror}. Give the path of an .onnx file."
        ) from None
    return Model(_parse(data, repr(str(path))), path)


def _parse(data: bytes, what: str) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(data)
        if model.HasField("graph") and model.opset_import:
            return model
    except DecodeError:
        pass
    raise SameDiffError(f"{what} {_diagnosis(data)}")


def _diagnosis(data: bytes) -> str:
    if found := other_format(data, "an ONNX model", _OTHER_FORMATS):
        return found
    # A model opens with its IR version, and then one of its strings or its graph.
    if data[0] == 0x08 and data[1:2] < b"\x40" and data[2:3] in b"\x12\x1a\x22\x28\x32\x3a":
        return (
            f"starts as an ONNX model, but is cut short or damaged ({len(data):,} bytes). "
            "Download or export it again."
        )
    return "is not an ONNX model. Give the .onnx file that an exporter wrote."
