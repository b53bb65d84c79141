"""Turns users' data into arrays of a given dtype, refusing casts that lose meaning."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import ml_dtypes
import numpy as np

from samediff.errors import SameDiffError, first_line
from samediff.graph.device import current_device, use_jax
from samediff.graph.types import DTYPES, FLOATS, SIZE_ADVICE, DimName, DType, HostArray, value_range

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
    if _has_masked_entries(data):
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


def _has_masked_entries(data: Any, depth: int = 64) -> bool:
    """NumPy drops the masks of the arrays in a list. No array has more than 64 axes."""
    if not isinstance(data, list | tuple) or not depth:
        return bool(np.ma.isMaskedArray(data) and np.ma.is_masked(data))
    is_plain = {int, float, bool}.issuperset(map(type, data))
    return not is_plain and any(_has_masked_entries(item, depth - 1) for item in data)


def _from_dlpack(data: Any) -> AnyArray:
    with jax.enable_x64(True):
        return _usable(jax.numpy.from_dlpack(data))


def _usable(array: jax.Array) -> AnyArray:
    return np.asarray(array) if _is_stranded(array) else array


def _is_stranded(array: jax.Array) -> bool:
    """An array on another device is no use to a program as it is."""
    devices = array.devices()
    return len(devices) == 1 and current_device() not in devices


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
            return _as_float(array, dtype, what)
    source = np.asarray(array)
    with np.errstate(all="ignore"):
        if dtype in FLOATS:
            return _as_float(source, dtype, what)
        result = source.astype(dtype)
    if (changed := result != source).any():
        raise SameDiffError(
            f"{what} holds {source[changed].flat[0]}, which {dtype} cannot represent. "
            "Round or cast it yourself, or use another dtype."
        )
    return result


def _as_float(array: AnyArray, dtype: DType, what: str) -> AnyArray:
    result, library = array.astype(dtype), np if isinstance(array, np.ndarray) else jax.numpy
    if _largest(array.dtype) > _largest(dtype) and library.isinf(result).any():
        source = np.asarray(array)
        if (lost := source[np.isinf(np.asarray(result)) & np.isfinite(source)]).size:
            raise SameDiffError(
                f"{what} holds {np.abs(lost).max()}, which is too large for {dtype}. Use a wider "
                "dtype."
            )
    return result


def _largest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).max if dtype in FLOATS else value_range(dtype)[1])


def host_copy(data: Any, dtype: DType | None, default_float: DType, what: str) -> HostArray:
    """A private copy of `data`; float data with no `dtype` takes `default_float`."""
    array = np.asarray(read_array(data, what))
    if dtype is None:
        dtype = default_float if array.dtype in FLOATS else array.dtype
    result = np.array(as_array(array, dtype, what), order="C")
    result.flags.writeable = False
    return result


class Packed(NamedTuple):
    """The arrays of several variables, kept as one. `cut` gives each its own, and does so once."""

    cut: Callable[[], Mapping[Any, jax.Array]]


def to_device(array: AnyArray) -> jax.Array:
    """`array` on the default device, 64-bit types included."""
    use_jax()
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        result: jax.Array = jax.device_put(array)
    return result
