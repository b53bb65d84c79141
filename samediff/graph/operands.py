"""Turns what users pass to an op into variables, and promotes dtypes through explicit casts."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from samediff.errors import SameDiffError
from samediff.graph.context import building
from samediff.graph.data import host_copy
from samediff.graph.registry import call, find_op
from samediff.graph.types import (
    BOOL,
    FLOATS,
    INTEGERS,
    NARROW,
    NARROW_ADVICE,
    DType,
    HostArray,
    at_least_float32,
)
from samediff.graph.variable import SDVariable

if TYPE_CHECKING:
    from samediff.samediff import SameDiff

Operand: TypeAlias = SDVariable | float | np.generic | HostArray | jax.Array | Sequence[Any]


def graph_of(operands: Iterable[Any] = ()) -> SameDiff:
    """The graph being built, or else that of the first variable among `operands`."""
    if building.sd is not None:
        return building.sd
    for operand in operands:
        if isinstance(operand, SDVariable):
            return operand.sd
    raise SameDiffError("No operand belongs to a graph. Call the op through sd, as sd.math.exp.")


def as_variable(
    operand: Operand, dtype: DType | None = None, sd: SameDiff | None = None
) -> SDVariable:
    """A variable as it is, or data as a literal of `dtype`."""
    if isinstance(operand, SDVariable):
        return operand
    sd = sd or graph_of()
    value = host_copy(operand, dtype, sd.dtype, "An operand")
    return find_op("literal")(sd, value=value).outputs[0]


def cast(x: SDVariable, dtype: DType) -> SDVariable:
    """`x` with the given dtype, by a cast node if it has another."""
    return x if x.dtype == dtype else call("cast", x, dtype=dtype)


def widened(x: SDVariable) -> SDVariable:
    """`x` in float32 if it has 16 bits, for sensitive arithmetic."""
    return cast(x, at_least_float32(x.dtype))


def as_float(operand: Operand) -> SDVariable:
    """A variable of a float type; integers and booleans take the graph's default."""
    return promote(operand, to_float=True)[0]


def as_integers(operand: Operand, what: str) -> SDVariable:
    """A variable that must hold integers, such as indices."""
    is_empty_list = isinstance(operand, list | tuple) and not operand
    variable = as_variable(np.zeros(0, int) if is_empty_list else operand)
    if variable.dtype not in INTEGERS:
        raise SameDiffError(f"{what} must be integers, but got {variable}. Use astype('int32').")
    return variable


def promote(
    *operands: Operand, to_float: bool = False, sd: SameDiff | None = None
) -> list[SDVariable]:
    """Variables of one dtype, by JAX's rules. Python scalars and float data follow the others."""
    sd = sd or graph_of(operands)
    data = [x for x in operands if not isinstance(x, SDVariable)]
    dtypes = {x.dtype for x in operands if isinstance(x, SDVariable)}
    has_integer_scalar = False
    for item in data:
        if type(item) is int:
            has_integer_scalar = True
        elif (given := _data_dtype(item, sd)) in FLOATS:
            to_float = True
        else:
            dtypes.add(given)
    dtype = functools.reduce(_promote_types, dtypes) if dtypes else BOOL
    if to_float and dtype not in FLOATS:
        dtype = sd.dtype
    elif has_integer_scalar and dtype == BOOL:
        dtype = np.dtype(int)
    return [cast(as_variable(x, dtype, sd), dtype) for x in operands]


def _data_dtype(data: Any, sd: SameDiff) -> DType:
    if type(data) is float:
        return sd.dtype
    return host_copy(data, None, np.dtype(float), "An operand").dtype


@functools.cache
def _promote_types(a: DType, b: DType) -> DType:
    if a in NARROW or b in NARROW:
        raise SameDiffError(f"There is no common dtype for {a} and {b}. {NARROW_ADVICE}")
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        return np.dtype(jnp.promote_types(a, b))
