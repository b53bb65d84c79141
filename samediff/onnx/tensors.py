"""ONNX's data types, shapes and tensors as ours."""

import math
import re
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from samediff.errors import SameDiffError, first_line
from samediff.graph import Dim, DType, Shape
from samediff.graph.types import DTYPES, NIBBLES, HostArray
from samediff.importing.files import LFS_ADVICE, LFS_POINTER, lies_with
from samediff.storage.narrow import unpacked

TYPE_CODES: dict[DType, int] = {dtype: helper.np_dtype_to_tensor_dtype(dtype) for dtype in DTYPES}
_DTYPES = {code: dtype for dtype, code in TYPE_CODES.items()}
# What exporters write for a dim that has no name. As names, they would make such dims agree.
_NAMELESS = re.compile(
    r"[\W_]*|-\d+|none|null|unk(nown)?|any|dyn(amic)?(dimension)?", re.IGNORECASE
)


def type_name(code: int) -> str:
    """ONNX's name for a data type."""
    is_known = code in onnx.TensorProto.DataType.values()
    return onnx.TensorProto.DataType.Name(code).lower() if is_known else f"number {code}"


def dtype_of(code: int) -> DType:
    """The dtype with this number in ONNX."""
    if code not in _DTYPES:
        raise SameDiffError(f"the data type {type_name(code)} is not supported")
    return _DTYPES[code]


def declared_shape(value: onnx.ValueInfoProto) -> Shape:
    """The shape of a graph's input."""

    def dim(entry: onnx.TensorShapeProto.Dimension) -> Dim:
        if entry.HasField("dim_value"):
            return entry.dim_value if entry.dim_value >= 0 else None
        return None if _NAMELESS.fullmatch(entry.dim_param) else entry.dim_param

    return tuple(map(dim, value.type.tensor_type.shape.dim))


def describe(name: str, dtype: DType, shape: Shape) -> onnx.ValueInfoProto:
    """The declaration of a tensor."""
    return helper.make_tensor_value_info(name, TYPE_CODES[dtype], shape)


def read_tensor(tensor: onnx.TensorProto | onnx.SparseTensorProto, path: Path | None) -> HostArray:
    """A tensor of the model in the file `path`, as a read-only array."""
    if isinstance(tensor, onnx.SparseTensorProto):
        values, indices = read_tensor(tensor.values, path), read_tensor(tensor.indices, path)
        array = np.zeros(tuple(tensor.dims), values.dtype)
        array.flat[
            indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)
        ] = values
    elif external_data_helper.uses_external_data(tensor):
        array = _read_external(tensor, path)
    else:
        dtype_of(tensor.data_type)
        try:
            array = numpy_helper.to_array(tensor)
        except ValueError as error:
            raise SameDiffError(
                f"The data of the tensor {tensor.name!r} does not fill its shape "
                f"{tuple(tensor.dims)} ({first_line(error)}). Export the model again."
            ) from None
    array.flags.writeable = False
    return array


def _read_external(tensor: onnx.TensorProto, path: Path | None) -> HostArray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), entries.get("offset", "0")
    what = f"The tensor {tensor.name!r} keeps its external data in {location!r}"
    if path is None:
        raise SameDiffError(f"{what}. Pass the model's path, so that this file can be found.")
    file = (path.parent / location).resolve()
    if not lies_with(file, path):
        raise SameDiffError(
            f"{what}, which is outside the model's folder, and so is refused. Save the model "
            "again with its data beside it."
        )
    if not file.is_file():
        raise SameDiffError(f"{what}, which is missing. Put that file beside {str(path)!r}.")
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    size = math.ceil(math.prod(shape) * (0.5 if dtype in NIBBLES else dtype.itemsize))
    if not offset.isdecimal() or entries.get("length", str(size)) != str(size):
        raise SameDiffError(f"{what}, at a place that does not fit it. Export the model again.")
    with file.open("rb") as stream:
        if stream.read(len(LFS_POINTER)) == LFS_POINTER:
            raise SameDiffError(f"{what}, which {LFS_ADVICE}")
        if not 0 <= size <= file.stat().st_size - int(offset):
            raise SameDiffError(f"{what}, which is cut short. Download or export it again.")
        stream.seek(int(offset))
        if dtype in NIBBLES:
            return unpacked(np.frombuffer(stream.read(size), np.uint8), dtype.name, shape)
        return np.frombuffer(stream.read(size), dtype).reshape(shape)
