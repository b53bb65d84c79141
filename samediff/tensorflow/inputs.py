"""The inputs of a model. TensorFlow's dims have no names, and `padded_dims` needs some."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from samediff.errors import SameDiffError, suggest
from samediff.graph import Dim, SDVariable, Shape
from samediff.graph.types import as_shape, may_equal
from samediff.tensorflow.graphs import Operation
from samediff.tensorflow.saved_models import Keys
from samediff.tensorflow.tensors import dtype_of, shape_of

if TYPE_CHECKING:
    from samediff.samediff import SameDiff

GivenShapes = Mapping[str, Iterable[Dim]]


class ModelInputs:
    """Those that the outputs need: a signature's by key, and other placeholders by name."""

    def __init__(self, keys: Keys, nodes: Collection[Operation], given: GivenShapes | None) -> None:
        self._types = {key: x.dtype for key, x in keys.inputs.items()}
        declared = {key: shape_of(x.tensor_shape) for key, x in keys.inputs.items()}
        for node in nodes:
            shape: Any = node.attributes.get("shape")
            self._types[node.name] = getattr(node.attributes.get("dtype"), "type", 0)
            declared[node.name] = shape and shape_of(shape.shape)
        if not isinstance(given := given or {}, Mapping):
            raise SameDiffError("shapes is a dict such as {'x': ('batch', 224, 224, 3)}.")
        batched = [name for name, dims in declared.items() if dims and dims[0] is None]
        self._shapes = {k: _named(k, dims or (), [k] == batched) for k, dims in declared.items()}
        for name, dims in given.items():
            if name not in declared:
                raise SameDiffError(
                    f"The outputs need no input {name!r}. {suggest(name, declared)}"
                )
            self._shapes[name] = as_shape(dims)
            if (own := declared[name]) is not None and not _refines(self._shapes[name], own):
                raise SameDiffError(
                    f"The input {name!r} has the shape {own}, so it cannot be {dims}."
                )
        self.unranked = [k for k, dims in declared.items() if dims is None and k not in given]

    def placeholder(self, sd: SameDiff, name: str) -> SDVariable:
        """One that declares no rank is a scalar, as a rate or a flag is."""
        return sd.placeholder(name, self._shapes[name], dtype_of(self._types[name]))


def _named(name: str, dims: Shape, is_batch: bool) -> Shape:
    """Several inputs need not have one batch size, so only a lone first dim is called so."""
    names = ["batch" if is_batch and not axis else f"{name}_{axis}" for axis in range(len(dims))]
    return tuple(each if dim is None else dim for dim, each in zip(dims, names, strict=True))


def _refines(new: Shape, old: Shape) -> bool:
    return may_equal(new, old) and all(b in (None, a) for a, b in zip(new, old, strict=True))
