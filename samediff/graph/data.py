"""Turns users' data into arrays of a given dtype, refusing casts that lose meaning."""

import sys
from typing import Any, TypeAlias

import jax
import numpy as np

from samediff.errors import SameDiffError, first_line
from samediff.graph.types import DTYPES, FLOATS, SIZE_ADVICE, DimName, DType, HostArray

AnyArray: TypeAlias = HostArray | jax.Array


def read_array(data: Any, what: str) -> AnyArray:
    """`data` as a NumPy array, or as a JAX array if it is on a device already."""
    if isinstance(data, jax.Array):
        return _usable(data)
    if isinstance(data, DimName):
        raise SameDiffError(f"{what} is the name of the dim {data!r}. {SIZE_ADVICE}")
    torch = sys.modules.get("torch")
    if torch and isinstance(data, torch.Tensor):
        data = data.detach()
        if data.is_cuda or data.dtype == torch.bfloat16:
            return _from_dlpack(data.contiguous())
    elif hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray):
        return _from_dlpack(data)
    if np.ma.isMaskedArray(data) and np.ma.is_masked(data):
        raise SameDiffError(f"{what} has masked entries. Fill them first, with .filled(value).")
    try:
        array = np.asarray(data)
        if array.dtype == object:  # as pandas gives for mixed or nullable columns
            array = np.array(array.tolist())
    except (TypeError, ValueError) as error:
        raise SameDiffError(f"{what} is not an array of numbers: {first_line(error)}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in DTYPES:
        raise SameDiffError(
            f"{what} must hold real numbers or booleans, but is a {type(data).__name__} "
            f"with elements of type {array.dtype}."
        )
    return array


def _from_dlpack(data: Any) -> AnyArray:
    with jax.enable_x64(True):
        return _usable(jax.numpy.from_dlpack(data))


def _usable(array: jax.Array) -> AnyArray:
    return np.asarray(array) if _is_stranded(array) else array


def _is_stranded(array: jax.Array) -> bool:
    """An array in the host's memory is no use to a GPU program as it is."""
    return bool(jax.default_backend() != "cpu" == next(iter(array.devices())).platform)


def can_be_fed(data: Any, dtype: DType) -> bool:
    """Whether `as_array` would give `data` itself. It is quick, for each request to ask."""
    if type(data) is np.ndarray:
        return bool(data.dtype == dtype)
    return isinstance(data, jax.Array) and data.dtype == dtype and not _is_stranded(data)


def as_array(data: Any, dtype: DType, what: str) -> AnyArray:
    """`data` with the given dtype. It may share memory with `data`."""
    array = read_array(data, what)
    if array.dtype == dtype:
        return array
    if isinstance(array, jax.Array) and dtype in FLOATS:
        with jax.enable_x64(True):
            return array.astype(dtype)
    source = np.asarray(array)
    try:
        with np.errstate(over="raise", invalid="ignore"):
            result = source.astype(dtype)
    except FloatingPointError:
        largest = np.abs(source[np.isfinite(source)]).max()
        raise SameDiffError(
            f"{what} holds {largest}, which is too large for {dtype}. Use a wider dtype."
        ) from None
    if dtype not in FLOATS and (changed := result != source).any():
        raise SameDiffError(
            f"{what} holds {source[changed].flat[0]}, which {dtype} cannot represent. "
            "Round or cast it yourself, or use another dtype."
        )
    return result


def host_copy(data: Any, dtype: DType | None, default_float: DType, what: str) -> HostArray:
    """A private copy of `data`; float data with no `dtype` takes `default_float`."""
    array = np.asarray(read_array(data, what))
    if dtype is None:
        dtype = default_float if array.dtype in FLOATS else array.dtype
    result = np.array(as_array(array, dtype, what), order="C")
    result.flags.writeable = False
    return result


def to_device(array: AnyArray) -> jax.Array:
    """`array` on the default device, 64-bit types included."""
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        result: jax.Array = jax.device_put(array)
    return result
