"""A safetensors file whose metadata holds a kind, a format version, a document and a checksum."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from samediff.errors import SameDiffError, first_line
from samediff.graph.types import NARROW, HostArray
from samediff.storage.atomic import replacing
from samediff.storage.documents import check_nesting, interpreting, natural, parse, typed
from samediff.storage.narrow import packed, unpacked

PathLike: TypeAlias = str | os.PathLike[str]
Tensors: TypeAlias = Mapping[str, HostArray]

FORMAT_VERSION = 2
LARGEST_HEADER = 100_000_000  # bytes; safetensors' own limit
METADATA = "__metadata__"

_VERSION, _KIND, _DOCUMENT, _CHECKSUM = (
    f"samediff.{key}" for key in ("version", "kind", "document", "checksum")
)
_NARROW = "samediff.narrow"  # the dtypes and shapes of the tensors that are stored as bytes
_LOADERS = {"graph": "SameDiff.load", "engine": "Engine.load", "weights": "sd.load_weights"}


class StoredFile(NamedTuple):
    """What a file holds. The tensors are read-only."""

    document: dict[str, Any]
    tensors: dict[str, HostArray]
    checksum: str


def write_file(path: PathLike, kind: str, document: dict[str, Any], tensors: Tensors) -> str:
    """Writes a file and gives its checksum, or leaves the one at `path` as it was."""
    path = as_path(path)
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    try:
        text = json.dumps(document, separators=(",", ":"), allow_nan=False)
        check_nesting(text.encode())
        if METADATA in arrays:
            raise ValueError(f"safetensors reserves the name {METADATA!r}")
        metadata = {_VERSION: str(FORMAT_VERSION), _KIND: kind, _DOCUMENT: text}
        metadata[_CHECKSUM] = _checksum(metadata, arrays)
        if narrow := {k: (x.dtype.name, x.shape) for k, x in arrays.items() if x.dtype in NARROW}:
            metadata[_NARROW] = json.dumps(narrow)
            arrays |= {name: packed(arrays[name]) for name in narrow}
        with replacing(path) as draft:
            safetensors.numpy.save_file(arrays, draft, metadata)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise SameDiffError(
            f"Cannot write {path}: {_reason(error)}. Any file that was there is unchanged."
        ) from error
    return metadata[_CHECKSUM]


def read_file(path: PathLike, kind: str, wanted: Container[str] | None = None) -> StoredFile:
    """The checked contents of a file of this kind.

    Of plain safetensors, which have no checksum, only the `wanted` tensors are read.
    """
    path = as_path(path)
    if (found := file_kind(path)) != kind:
        raise SameDiffError(
            f"{path} is of kind {found!r}, not {kind!r}. Open it with {_LOADERS[found]}(path)."
        )
    with _reading(path):
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            is_plain = not metadata.keys() & {_VERSION, _KIND, _DOCUMENT, _CHECKSUM}
            names = [k for k in list(file.keys()) if not is_plain or wanted is None or k in wanted]
            tensors = {name: _tensor(file, name, path) for name in names}
        if is_plain:
            return StoredFile({}, tensors, "")
        for name, described in parse(metadata.get(_NARROW, "{}").encode()).items():
            tensors[name] = unpacked(tensors[name], *described)
        if metadata[_CHECKSUM] != _checksum(metadata, tensors):
            raise ValueError("its checksum does not match its contents")
        return StoredFile(parse(metadata[_DOCUMENT].encode()), tensors, metadata[_CHECKSUM])


def file_kind(path: PathLike) -> str:
    """The kind, from the header alone: graph, engine, or weights, as plain safetensors are."""
    path = as_path(path)
    with _reading(path):
        metadata = typed(_header(path).get(METADATA) or {}, dict)
        if _VERSION not in metadata:
            return "weights"
        if (version := int(typed(metadata[_VERSION], str))) > FORMAT_VERSION:
            raise SameDiffError(
                f"{path} has format version {version}, from a later samediff; this one reads up "
                f"to version {FORMAT_VERSION}. Upgrade samediff."
            )
        if metadata[_KIND] not in _LOADERS:
            raise ValueError(f"its kind is {metadata[_KIND]!r:.60}")
        return str(metadata[_KIND])


def tensor_names(path: PathLike) -> list[str]:
    """The names of a file's tensors, from the header alone."""
    with _reading(as_path(path)):
        return [name for name in _header(as_path(path)) if name != METADATA]


def as_path(path: Any) -> Path:
    """A path as the user gave it."""
    if not isinstance(path, str | os.PathLike):
        raise SameDiffError(f"Expected a path, but got a {type(path).__name__}.")
    if is_url(path):
        raise SameDiffError(f"{path} is a URL, and samediff uses local files only. Copy it across.")
    return Path(path)


def is_url(path: Any) -> bool:
    """Whether it is like "gs://bucket/logs", of which `Path` would make a folder "gs:"."""
    return isinstance(path, str) and bool(re.match(r"[a-zA-Z][\w+.-]+://", path))


def _header(path: Path) -> dict[str, Any]:
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    with path.open("rb") as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(9)
        length = int.from_bytes(start[:8], "little")
        if size < 9:
            raise SameDiffError(
                f"{path} is cut short, or is not a samediff file: it has only {size} bytes."
            )
        if start[8:] != b"{":
            raise SameDiffError(
                f"{path} is not a samediff file, nor safetensors. If it is an ONNX model, use "
                "SameDiff.from_onnx(path)."
            )
        if length > LARGEST_HEADER:
            raise ValueError(f"its header of {length:,} bytes is over the limit of 100 MB")
        _require_size(path, size, 8 + length)
        file.seek(8)
        header = parse(file.read(length))
    ends = (natural(entry["data_offsets"][1]) for key, entry in header.items() if key != METADATA)
    _require_size(path, size, 8 + length + max(ends, default=0))
    return header


def _tensor(file: Any, name: str, path: Path) -> HostArray:
    dtype = file.get_slice(name).get_dtype()
    if not re.fullmatch(r"BOOL|BF16|F(16|32|64)|[IU](8|16|32|64)", dtype):
        raise SameDiffError(
            f"The tensor {name!r} in {path} is of type {dtype}, which samediff does not support. "
            "Convert it to a real type of 16 bits or more."
        )
    array: HostArray = file.get_tensor(name)
    array.flags.writeable = False
    return array


def _require_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise SameDiffError(
            f"{path} is cut short: it has {size:,} bytes, but needs at least {needed:,}. "
            "Copy or download it again."
        )


def _checksum(metadata: Mapping[str, str], tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for key in (_VERSION, _KIND, _DOCUMENT):
        digest.update(f"{metadata[key]}\0".encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name}\0{array.dtype.name}\0{','.join(map(str, array.shape))}\0".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    with interpreting(str(path)):
        try:
            yield
        except OSError as error:
            raise SameDiffError(f"Cannot read {path}: {_reason(error)}.") from error
        except safetensors.SafetensorError as error:
            raise ValueError(error) from None


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or first_line(error)
