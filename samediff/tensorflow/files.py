"""Reads a GraphDef or a SavedModel, and says what is wrong with a file that is neither."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from samediff.errors import SameDiffError, first_line
from samediff.importing.files import HDF5, ZIP, lies_with, other_format
from samediff.tensorflow.messages import GraphDef, SavedModel

_EXPORT = 'Load it in Keras, and call model.export("folder")'
_OTHER_FORMATS = {
    ZIP: f"a zip archive, as a .keras file is. {_EXPORT}",
    HDF5: f"a Keras .h5 file. {_EXPORT}",
}
_TEXT = re.compile(
    rb"(?:\s|#.*\n)*+(node|library|versions|(saved_model_schema_version|meta_graphs))\s*[:{<]"
)
_DEEPEST_TEXT = 100
_FILES = "saved_model.pb", "saved_model.pbtxt"


class TensorFlowModel(NamedTuple):
    """A GraphDef. From a SavedModel, also its MetaGraphDef and the file that held them."""

    graph: Any
    meta: Any = None
    path: Path | None = None


def read_model(source: Any, signature: str | None) -> TensorFlowModel:
    """The model in a folder, a file, bytes, or a GraphDef of TensorFlow's own."""
    if type(source).__name__ == "GraphDef":
        source = source.SerializeToString()
    if isinstance(source, bytes | bytearray | memoryview):
        path, found = None, _parse(bytes(source), "The data")
    elif isinstance(source, str | os.PathLike):
        path = _model_file(Path(source).expanduser())
        try:
            found = _parse(path.read_bytes(), repr(str(path)))
        except OSError as error:
            raise SameDiffError(
                f"Cannot read {str(path)!r}: {error.strerror}. Give a SavedModel's folder, or a "
                "frozen graph's .pb file."
            ) from None
    else:
        raise SameDiffError(
            f"Expected a path, bytes or a GraphDef, but got a {type(source).__name__}. Save a "
            'Keras model with model.export("folder"); a tf.Graph has as_graph_def().'
        )
    if isinstance(found, GraphDef):
        if signature is not None:
            raise SameDiffError("A GraphDef has no signatures. Name its tensors with outputs=.")
        return TensorFlowModel(found)
    meta = max(
        found.meta_graphs,
        key=lambda m: (signature in [*m.signature_def], [*m.meta_info_def.tags] == ["serve"]),
    )
    return TensorFlowModel(meta.graph_def, meta, path)


def _model_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for file in (path / name for name in _FILES if (path / name).is_file()):
        if file.is_symlink() and not lies_with(path / "variables" / "variables.index", file):
            raise SameDiffError(
                f"{str(file)!r} links outside its folder. Put the file itself there."
            )
        return file
    if inner := sorted(file.parent for name in _FILES for file in path.glob(f"*/{name}")):
        advice = f"Give the folder {str(inner[-1])!r}."
    elif any(path.glob("*.index")):
        advice = "It holds a checkpoint alone. Restore that in TensorFlow, and export a SavedModel."
    else:
        advice = "Give a SavedModel's folder, or a frozen graph's .pb file."
    raise SameDiffError(f"The folder {str(path)!r} has no saved_model.pb. {advice}")


def _parse(data: bytes, what: str) -> Any:
    if found := other_format(data, "a TensorFlow graph", _OTHER_FORMATS):
        raise SameDiffError(f"{what} {found}")
    if data[4:8] == b"TFL3":
        raise SameDiffError(
            f"{what} is a TensorFlow Lite file. Give the model that it was made from."
        )
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = (
        data.decode("utf-16", "replace").encode()
        if is_utf16
        else data.removeprefix(b"\xef\xbb\xbf")
    )
    again = "Download or export it again."
    if start := _TEXT.match(text):
        try:
            message = (SavedModel if start[2] else GraphDef)()
            text_format.Parse(
                text.decode(), message, allow_unknown_field=True, max_recursion_depth=_DEEPEST_TEXT
            )
        except (text_format.ParseError, UnicodeError, RecursionError) as error:
            raise SameDiffError(
                f"{what} is cut short or damaged: {first_line(error)[:200]}. {again}"
            ) from None
        return _checked(message, what)
    # A SavedModel opens with its version, 1, and a GraphDef with a node.
    kind = SavedModel if data.startswith(b"\x08\x01\x12") else GraphDef if data[0] == 0x0A else None
    if kind is None:
        raise SameDiffError(
            f"{what} is not a GraphDef or a SavedModel. If it is ONNX, import it as that."
        )
    try:
        return _checked(kind.FromString(data), what)
    except DecodeError:
        raise SameDiffError(
            f"{what} is cut short or damaged ({len(data):,} bytes), or is no graph. {again}"
        ) from None


def _checked(message: Any, what: str) -> Any:
    graphs = (
        [message] if isinstance(message, GraphDef) else [m.graph_def for m in message.meta_graphs]
    )
    if not graphs or not all(
        graph.node and all(node.op for node in graph.node) for graph in graphs
    ):
        raise SameDiffError(
            f"{what} holds no graph of nodes. Export a SavedModel, or freeze a graph."
        )
    return message
