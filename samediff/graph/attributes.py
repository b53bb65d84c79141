"""Op attributes: immutable plain data, which can be compared and saved."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph.types import as_dtype

if TYPE_CHECKING:
    from samediff.graph.op import DynamicCustomOp


class Structure:
    """An attribute that describes computation, and knows its own key."""

    @property
    def key(self) -> Hashable:
        """Equal for structures that compute the same thing in the same way."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class OpSpec(Structure):
    """An op without its inputs."""

    op_class: type[DynamicCustomOp]
    attributes: Mapping[str, Any]

    @property
    def key(self) -> Hashable:
        """The class and the attributes' values."""
        return self.op_class, *(attribute_key(value) for value in self.attributes.values())


def freeze(value: Any, name: str) -> Any:
    """`value` in the form that a node keeps."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str | np.dtype | Structure):
        return value
    if isinstance(value, tuple | list | range):
        return tuple(freeze(item, name) for item in value)
    if isinstance(value, np.ndarray):
        if value.flags.writeable:
            value = value.copy()
            value.flags.writeable = False
        return value
    if isinstance(value, type):
        return as_dtype(value)
    raise SameDiffError(
        f"attribute {name!r} is a {type(value).__name__}. Attributes are plain data (numbers, "
        "strings, dtypes, NumPy arrays, None, and tuples of them); pass variables as inputs"
    )


def attribute_key(value: Any) -> Hashable:
    """A key that tells apart values which Python finds equal, like 1 and 1.0, or 0.0 and -0.0."""
    if isinstance(value, tuple):
        return tuple(attribute_key(item) for item in value)
    if isinstance(value, np.ndarray):
        data = value.tobytes()
        return value.dtype, value.shape, data if len(data) < 256 else hashlib.sha256(data).digest()
    return value.key if isinstance(value, Structure) else repr(value)
