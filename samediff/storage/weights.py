"""Weights alone, as safetensors keyed by the variables' names."""

from collections.abc import Iterable

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import VariableType
from samediff.graph.data import host_copy
from samediff.graph.graph import Graph
from samediff.storage.container import PathLike, file_kind, read_file, write_file


def save_weights(sd: Graph, path: PathLike) -> None:
    """See `SameDiff.save_weights`."""
    variables = sd.variables(VariableType.VARIABLE)
    write_file(path, "weights", {}, {v.name: np.asarray(v._stored()) for v in variables})


def load_weights(sd: Graph, path: PathLike, strict: bool) -> list[str]:
    """See `SameDiff.load_weights`."""
    is_graph = file_kind(path) == "graph"
    tensors = read_file(path, "graph" if is_graph else "weights").tensors
    variables = {v.name: v for v in sd.variables(VariableType.VARIABLE)}
    missing = [name for name in variables if name not in tensors]
    surplus = [] if is_graph else [name for name in tensors if name not in variables]
    if len(missing) == len(variables) and tensors:
        raise SameDiffError(
            f"No tensor in {path} has the name of a variable. The file has {_some(tensors)}, "
            f"and the graph {_some(variables)}."
        )
    if strict and (missing or surplus):
        raise SameDiffError(
            f"The names in {path} differ from the graph's. Only in the graph: {_some(missing)}. "
            f"Only in the file: {_some(surplus)}. Pass strict=False to load those that match."
        )
    arrays = {}
    for name, variable in variables.items():
        if name in tensors:
            what = f"The tensor {name!r} in {path}"
            arrays[name] = host_copy(tensors.pop(name), variable.dtype, variable.dtype, what)
            if arrays[name].shape != variable.shape:
                raise SameDiffError(
                    f"{what} has shape {arrays[name].shape}, but the variable has shape "
                    f"{variable.shape}. Rename the variable to leave it out."
                )
    for name, array in arrays.items():
        variables[name]._array = array
    return list(arrays)


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8) or "none"
