"""The tensors of 8-bit floats and 4-bit integers as bytes, which safetensors can hold."""

import math
from typing import Any

import numpy as np

from samediff.graph.types import NARROW, NIBBLES, HostArray

_BY_NAME = {dtype.name: dtype for dtype in NARROW}


def packed(array: HostArray) -> HostArray:
    """Its bytes. Of two 4-bit neighbours, the first is in the low bits, as in ONNX."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if array.dtype not in NIBBLES:
        return data
    halves = np.pad(data & 15, (0, data.size % 2))
    return np.asarray(halves[::2] | halves[1::2] << 4)


def unpacked(data: HostArray, dtype_name: str, shape: Any) -> HostArray:
    """Undoes `packed`. The result is read-only."""
    if (dtype := _BY_NAME[dtype_name]) in NIBBLES:
        data = np.stack([data & 15, data >> 4], 1).reshape(-1)[: math.prod(shape)]
    array = data.view(dtype).reshape(shape)
    array.flags.writeable = False
    return array
