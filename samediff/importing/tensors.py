"""Gives a model's tensors their names in the graph, and its stored arrays their roles."""

import enum
from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import SDVariable, VariableType
from samediff.graph.graph import Graph
from samediff.graph.types import FLOATS, HostArray
from samediff.ops.array import identity

# No weight is this far below zero, but the entries of an attention mask are.
_MASKED = -1e4


class Role(enum.Enum):
    """What training does with a stored array."""

    WEIGHT = enum.auto()
    STATISTIC = enum.auto()
    CONSTANT = enum.auto()


def may_be_weights(array: HostArray) -> bool:
    """Whether the values alone allow it, for a format that does not say."""
    has_floats = array.dtype in FLOATS and array.ndim > 0 and array.size > 0
    return has_floats and float(np.min(array)) > _MASKED


def held(sd: Graph, array: HostArray, role: Role, name: str | None) -> SDVariable:
    """A new leaf. It has the `name`, whatever the scope, unless that is taken."""
    kind = VariableType.CONSTANT if role is Role.CONSTANT else VariableType.VARIABLE
    variable = sd._holding(array, kind, None)
    if name is not None and name not in sd:
        sd._names.add_unscoped(variable, name)
    variable._is_state = role is Role.STATISTIC
    return variable


def named(y: SDVariable, name: str, since: int, siblings: Container[str] = ()) -> SDVariable:
    """A node's result under its name. One from before the serial number `since` keeps its own."""
    if y.op is not None and y.op.op_name == "literal":
        y = y.sd._holding(y.op.attributes["value"], VariableType.CONSTANT, None)
    elif y._serial < since or y.op is None or y.name in siblings:
        y = identity(y)
    y.sd._names.add_unscoped(y, name)
    return y


def output_names(given: Any) -> list[str] | None:
    """The `outputs` that a user asks of an importer."""
    if given is None:
        return None
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not names or not all(isinstance(name, str) for name in names):
        raise SameDiffError(f"outputs is a list of at least one tensor's name, not {given!r}.")
    return list(dict.fromkeys(names))
