"""Reads inputs from NumPy's files, ONNX's TensorProto files and raw binaries."""

import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samediff.cli.arguments import note
from samediff.errors import SameDiffError, first_line, suggest
from samediff.graph.types import NIBBLES, DType, HostArray, describe_type
from samediff.importing.files import LFS_ADVICE, LFS_POINTER, ZIP

_NUMBERED = re.compile(r"input_(\d+)\.pb")
# Any bytes would pass for raw numbers, so these are refused by name.
_NOT_RAW = re.compile(
    r"\.(txt|[ct]sv|json|pbtxt|jpe?g|png|bmp|p[gp]m|gif|tiff?|webp|wav|mp[34]|gz|zip|mat|h5|pkl"
    r"|pickle|pth?|safetensors|onnx|samediff|engine)",
    re.IGNORECASE,
)


class Wanted(NamedTuple):
    """What a raw file holds. -1 is a dim that varies, and `usual` serves if several do."""

    dtype: DType
    shape: tuple[int, ...]
    usual: tuple[int, ...] | None = None


def load_inputs(
    texts: Sequence[str] | None, inputs: Mapping[str, Wanted], unread: Collection[str] = ()
) -> dict[str, HostArray]:
    """Reads each [NAME=]FILE. The model's `unread` inputs may be given too, and are left out."""
    arrays: dict[str, HostArray] = {}
    names, position = list(inputs), 0
    for name, path in _files(texts or (), [*names, *unread]):
        if name in unread:
            continue
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
        if start == LFS_POINTER:
            raise SameDiffError(f"{path} {LFS_ADVICE}")
        if _NOT_RAW.fullmatch(path.suffix) and not start.startswith(b"\x93NUMPY"):
            raise SameDiffError(
                f"{path} is not a .npy or .npz file, a TensorProto or a raw binary. Write its "
                "numbers with np.save; if it does hold raw ones, name it .bin."
            )
        if path.suffix.lower() in (".npy", ".npz") or start.startswith((b"\x93NUMPY", ZIP)):
            arrays |= _read_numpy(path, name, names)
        elif path.suffix.lower() == ".pb":
            own, array = _read_tensor_proto(path)
            arrays[name or _owner(path, own, position, names, unread)] = array
        else:
            name = name or _only(path, names)
            arrays[name] = _read_raw(path, name, inputs[name])
        position += 1
    return {name: array for name, array in arrays.items() if name not in unread}


def _files(texts: Sequence[str], names: Sequence[str]) -> Iterator[tuple[str | None, Path]]:
    """Each file, and the input that was named for it. A folder stands for its input_N.pb files."""
    # TensorFlow calls the node x's tensor x:0.
    spellings = {f"{name}:0": name for name in names} | {name: name for name in names}
    for text in texts:
        starts = (each for each in spellings if text.startswith((f"{each}=", f"{each}:")))
        typed = max(starts, key=len, default=None)
        path = Path(text if typed is None else text[len(typed) + 1 :])
        if not path.exists():
            raise SameDiffError(
                f"There is no file {str(path)!r}. Write NAME=FILE, with a name from {list(names)}."
            )
        if not path.is_dir():
            yield None if typed is None else spellings[typed], path
        elif typed is None and (found := sorted(path.glob("input_*.pb"))):
            yield from ((None, each) for each in found)
        else:
            raise SameDiffError(
                f"{path} is a folder. Give a file, or with no name a folder that has input_0.pb."
            )


def _only(path: Path, names: Sequence[str]) -> str:
    if len(names) != 1:
        raise _unclear(path, names)
    return names[0]


def _unclear(path: Path, names: Sequence[str], cause: str = "") -> SameDiffError:
    return SameDiffError(
        f"{cause}Say which input {path} is for, as NAME={path}; the inputs are {list(names)}."
    )


def _read_numpy(path: Path, name: str | None, names: Sequence[str]) -> dict[str, HostArray]:
    try:
        loaded: Any = np.load(path, allow_pickle=False)
        loaded = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        if isinstance(loaded, dict) and any(isinstance(x, bytes) for x in loaded.values()):
            raise ValueError("it is an archive of other files")
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        reason = "" if "pickle" in str(error) else f" ({first_line(error)})"
        raise SameDiffError(
            f"{path} is not a .npy or .npz file of numbers{reason}. Write it with np.save."
        ) from None
    if isinstance(loaded, dict) and len(loaded) == 1 and (name or "arr_0" in loaded):
        (loaded,) = loaded.values()
    if not isinstance(loaded, dict):
        return {name or _only(path, names): loaded}
    if name is not None and name not in loaded:
        raise SameDiffError(f"{path} has no array {name!r}. {suggest(name, loaded)}")
    return loaded if name is None else {name: loaded[name]}


def _read_tensor_proto(path: Path) -> tuple[str, HostArray]:
    """The tensor's own name, which may be empty, and its values."""
    from samediff.onnx.tensors import read_tensor  # first, as it says how to install the others

    # isort: split
    import onnx
    from google.protobuf.message import DecodeError

    data = path.read_bytes()
    try:
        tensor = onnx.TensorProto.FromString(data)
    except DecodeError:
        tensor = onnx.TensorProto()
    if not tensor.data_type or tensor.HasField("segment") or min(tensor.dims, default=0) < 0:
        raise SameDiffError(
            f"{path} is not an ONNX TensorProto, or is cut short or damaged ({len(data):,} "
            "bytes). Download it again, or write it with onnx.save_tensor; name raw numbers .bin."
        )
    try:
        return tensor.name, read_tensor(tensor, path)
    except SameDiffError as error:
        cause = str(error).removesuffix(" Export the model again.").rstrip(".")
        raise SameDiffError(
            f"Cannot read {path}: {cause}. Give an ONNX TensorProto of numbers, or a .npy file."
        ) from None


def _owner(
    path: Path, own: str, position: int, names: Sequence[str], unread: Collection[str]
) -> str:
    """The input of the tensor's name, or else at the number in its file's, or at its position."""
    if own in names or own in unread:
        return own
    numbered = _NUMBERED.fullmatch(path.name)
    if own and not numbered:
        raise _unclear(path, names, f"The tensor's own name, {own!r}, is no input's. ")
    if unread:
        raise _unclear(path, names, f"The outputs do not need {list(unread)}, so positions shift. ")
    position = int(numbered[1]) if numbered else position
    if position >= len(names):
        raise _unclear(path, names, f"There is no input number {position}, counting from 0. ")
    return names[position]


def _read_raw(path: Path, name: str, wanted: Wanted) -> HostArray:
    """Values in row-major order with no header, as `ndarray.tofile` writes them."""
    dtype, shape = wanted.dtype, wanted.shape
    if dtype in NIBBLES:
        raise SameDiffError(f"The input {name!r} is {dtype}, which a raw file cannot give.")
    if shape.count(-1) > 1:
        if wanted.usual is None:
            raise SameDiffError(
                f"{path} is raw and so has no shape, and several dims of the input {name!r} vary. "
                f"Give --shapes {name}:DIMS."
            )
        shape = wanted.usual
    data = path.read_bytes()
    size, varies = math.prod(dim for dim in shape if dim != -1) * dtype.itemsize, -1 in shape
    count = max(1, len(data) // size) if varies and size else 1
    if len(data) != count * size:
        raise SameDiffError(
            f"{path} has {len(data):,} bytes, but the input {name!r}, as "
            f"{describe_type(dtype, shape)}, takes {'a multiple of ' * varies}{size:,}. "
            f"Write it with x.astype('{dtype}').tofile(path), or check --shapes."
        )
    if dtype == np.bool_ and data.strip(b"\0\1"):
        raise SameDiffError(f"{path} has bytes other than 0 and 1, but the input {name!r} is bool.")
    array = np.frombuffer(data, dtype).reshape([count if dim == -1 else dim for dim in shape])
    if varies:  # a file of another dtype fits too, with another size
        note(f"By its size, {path} is read as {describe_type(dtype, array.shape)}.")
    return array
