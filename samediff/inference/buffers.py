"""Arrays in the place of TensorRT's pointers."""

import math
import sys
from typing import Any

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph.data import AnyArray, as_array
from samediff.inference.plan import Binding


def input_view(data: Any, binding: Binding, shape: tuple[int, ...]) -> AnyArray:
    """An input of `shape`, from an array of that shape or the front of a flat one."""
    return _shaped(as_array(data, binding.dtype, f"The binding {binding.name!r}"), binding, shape)


def output_view(buffer: Any, binding: Binding, shape: tuple[int, ...]) -> AnyArray:
    """The part of `buffer` that an output of `shape` fills."""
    if (
        not isinstance(buffer, np.ndarray)
        or not buffer.flags.writeable
        or buffer.dtype != binding.dtype
    ):
        raise SameDiffError(
            f"The output {binding.name!r} needs a writable NumPy array of {binding.dtype}."
        )
    return _shaped(buffer, binding, shape)


def _shaped(array: AnyArray, binding: Binding, shape: tuple[int, ...]) -> AnyArray:
    if array.shape == shape:
        return array
    if array.ndim != 1 or array.size < math.prod(shape):
        raise SameDiffError(
            f"The binding {binding.name!r} has shape {shape} in this context, but its array has "
            f"shape {array.shape}. Pass that shape, or a flat array that is large enough."
        )
    return array[: math.prod(shape)].reshape(shape)


def private_copy(data: Any) -> Any:
    """`data`, safe from what the caller does to it next."""
    torch = sys.modules.get("torch")
    if torch and isinstance(data, torch.Tensor):
        return data.detach().clone()
    return data
