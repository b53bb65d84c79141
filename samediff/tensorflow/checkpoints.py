"""Reads a checkpoint: an index, which is a LevelDB table, and shards that hold the raw bytes."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf.message import DecodeError

from samediff.errors import SameDiffError
from samediff.graph.types import HostArray
from samediff.importing.files import LFS_ADVICE, LFS_POINTER, lies_with
from samediff.tensorflow.messages import BundleEntry, BundleHeader, ObjectGraph
from samediff.tensorflow.tensors import dtype_of, from_bytes, stored_shape

_MAGIC, _FOOTER = (0xDB4775248B80FB57).to_bytes(8, "little"), 48
_LONGEST_KEY = 4096
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_AGAIN = "Download or export the model again."


class _Damage(Exception):
    """Says what is wrong with a file."""


def masked_checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset, as these files store it."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class CheckpointReader:
    """The variables beside a SavedModel's file. A tensor is read when it is asked for."""

    def __init__(self, model: Path) -> None:
        self._model, self._index = model, model.parent / "variables" / "variables.index"
        with self._opened(self._index) as stream:
            self._entries = dict(_table(stream.read()))
            header = BundleHeader.FromString(self._entries.get(b"", b""))
            if header.shards < 1 or header.is_big_endian:
                raise _Damage("it has no header, or is big-endian")
        self._shards = header.shards

    def read(self, key: str) -> HostArray:
        """One tensor."""
        with self._tensor(key) as (entry, data):
            _verify(data, entry.checksum, f"the tensor {key!r}")
            return from_bytes(data, dtype_of(entry.dtype), stored_shape(entry.shape))

    def objects(self) -> dict[str, int]:
        """For each key, the number of the object that it belongs to. TensorFlow 1 has none."""
        if _OBJECT_GRAPH.encode() not in self._entries:
            return {}
        with self._tensor(_OBJECT_GRAPH) as (entry, data):
            # A string is its length, a checksum of that, and its bytes.
            length, rest = _varint(stream := io.BytesIO(data)), stream.read()
            _verify(
                (length % 2**32).to_bytes(4, "little") + rest, entry.checksum, "its object graph"
            )
            nodes = enumerate(ObjectGraph.FromString(rest[4:]).nodes)
        return {each.checkpoint_key: i for i, node in nodes for each in node.attributes}

    @contextlib.contextmanager
    def _tensor(self, key: str) -> Iterator[tuple[Any, bytes]]:
        with self._opened(self._index):
            if key.encode() not in self._entries:
                raise _Damage(f"it lacks the tensor {key!r}, and may be another model's")
            entry = BundleEntry.FromString(self._entries[key.encode()])
        if entry.slices:
            raise SameDiffError(f"The variable {key!r} is partitioned. Freeze the graph first.")
        shard = self._index.with_suffix(f".data-{entry.shard:05}-of-{self._shards:05}")
        with self._opened(shard) as stream:
            if not 0 <= entry.offset <= entry.offset + entry.size <= shard.stat().st_size:
                raise _Damage(f"it is cut short, and ends before the tensor {key!r} does")
            stream.seek(entry.offset)
            yield entry, stream.read(entry.size)

    @contextlib.contextmanager
    def _opened(self, file: Path) -> Iterator[io.BufferedReader]:
        what = f"The checkpoint's {'index' if file == self._index else 'shard'} {str(file)!r}"
        if not file.is_file():
            raise SameDiffError(f"{what} is missing. Copy the whole of the model's folder.")
        if not lies_with(file, self._model):
            raise SameDiffError(
                f"{what} links outside the model's folder. Put the file itself there."
            )
        try:
            with file.open("rb") as stream:
                if stream.peek().startswith(LFS_POINTER):
                    raise _Damage(f"it {LFS_ADVICE.partition('. ')[0]}; run `git lfs pull`")
                yield stream
        except OSError as error:
            raise SameDiffError(f"{what} cannot be read: {error.strerror}.") from None
        except (_Damage, DecodeError, SameDiffError) as error:
            raise SameDiffError(f"{what} is damaged: {error}. {_AGAIN}") from None


def _verify(data: bytes, checksum: int, what: str) -> None:
    if masked_checksum(data) != checksum:
        raise _Damage(f"{what} has a bad checksum")


def _table(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The footer points to a block of pointers, in order, to the blocks of entries."""
    if len(data) < _FOOTER or not data.endswith(_MAGIC):
        raise _Damage("it is cut short, or is no index")
    footer, end = io.BytesIO(data[-_FOOTER:]), 0
    *_, start, size = (_varint(footer) for _ in range(4))
    for _, handle in _block(data, start, size):
        start, size = _varint(stream := io.BytesIO(handle)), _varint(stream)
        if start < end:
            raise _Damage("its blocks overlap")
        yield from _block(data, start, size)
        end = start + size


def _block(data: bytes, start: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Each key shares a prefix with the last. Offsets for searching, and their count, end it."""
    end = start + size
    if size < 4 or end + 5 > len(data):
        raise _Damage("a block lies outside it")
    _verify(data[start : end + 1], int.from_bytes(data[end + 1 : end + 5], "little"), "a block")
    length = size - 4 * (1 + int.from_bytes(data[end - 4 : end], "little"))
    if data[end] or length < 0:
        raise _Damage("a block is compressed, or has no end")
    stream, key = io.BytesIO(data[start : start + length]), b""
    while stream.tell() < length:
        shared, own, held = (_varint(stream) for _ in range(3))
        if shared > len(key) or shared + own > _LONGEST_KEY or stream.tell() + own + held > length:
            raise _Damage("an entry does not fit in its block")
        key = key[:shared] + stream.read(own)
        yield key, stream.read(held)


def _varint(stream: io.BytesIO) -> int:
    number = 0
    for shift in range(0, 64, 7):
        if not (byte := stream.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise _Damage("a number has no end")
