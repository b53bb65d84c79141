"""Arithmetic on shapes, followed entry by entry."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.compiler.padding.sizes import (
    EXACT_IN_NUMPY,
    CannotPad,
    Number,
    Size,
    Varying,
    apply,
    maximum,
    require,
    scalar,
    variable_of,
)
from samediff.compiler.padding.values import Padded, fixed_axes
from samediff.graph import DType, DynamicCustomOp, SDVariable, cast, known_value, literal
from samediff.graph.known import compute, run_now
from samediff.graph.types import FLOATS, INT64, HostArray
from samediff.ops import array
from samediff.ops.elementwise import Elementwise

_MOST_ENTRIES = 64
_MOVES = ("broadcast_to", "concatenate", "index", "pad", "reshape", "split", "take", "transpose")
_REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


class Numbers(Padded):
    """A few numbers, of which some vary. Nodes are made for them only if an op reads them."""

    def __init__(self, entries: HostArray, dtype: DType) -> None:
        self.entries, self.dtype = entries, dtype
        self.axes, self.zeros = fixed_axes(entries.shape), frozenset()

    @property
    def is_plain(self) -> bool:
        return False

    @functools.cached_property
    def array(self) -> SDVariable:  # type: ignore[override]
        parts = [cast(variable_of(entry), self.dtype) for entry in self.entries.flat]
        return array.stack(parts).reshape(self.entries.shape) if self.entries.ndim else parts[0]


def as_value(entries: Any, dtype: DType = INT64) -> Padded:
    """What stands for one number, or for an array of them."""
    entries = np.asarray(entries, object)
    if any(isinstance(entry, Varying) for entry in entries.flat):
        return Numbers(entries, dtype)
    return Padded(literal(entries.astype(dtype)))


def entries_of(x: Padded) -> HostArray | None:
    """The numbers that `x` holds, if they are few and follow from the sizes."""
    if isinstance(x, Numbers):
        return x.entries
    is_small = x.is_plain and np.prod(x.sizes) <= _MOST_ENTRIES
    if not is_small or (value := known_value(x.array)) is None:
        return None
    entries = np.empty(value.shape, object)
    for place in np.ndindex(value.shape):
        entries[place] = scalar(value[place])
    return entries


def known_numbers(x: Padded) -> list[Number]:
    """The entries of an input that decides shapes."""
    if (entries := entries_of(x)) is None:
        raise CannotPad("it takes a size that is no arithmetic on other sizes")
    return list(entries.flat)


def known_integers(x: Padded) -> list[Size]:
    """The same, as int64."""
    return [as_integer(entry) for entry in known_numbers(x)]


def known_sizes(x: Padded) -> list[Size]:
    """The same, for numbers that must not be negative."""
    return [as_size(entry) for entry in known_integers(x)]


def as_integer(number: Number) -> Size:
    """A number as an int64."""
    if not isinstance(number, Varying):
        return int(number)
    return number.grid.mapped(
        "as_integer",
        lambda table: table.astype(INT64),
        (number,),
        lambda: cast(number.variable, INT64),
    )


def as_size(number: Size) -> Size:
    """A number that must not be negative."""
    require(number >= 0, "gets a negative size")
    return maximum(number, 0)


def follow_numbers(op: DynamicCustomOp, inputs: Sequence[Padded]) -> list[Padded] | None:
    """The node's outputs, if it is arithmetic on numbers that vary."""
    if not any(isinstance(x, Numbers) for x in inputs):
        return None
    if not isinstance(op, Elementwise) and op.op_name not in (*_MOVES, *_REDUCTIONS):
        return None
    known = [entries for x in inputs if (entries := entries_of(x)) is not None]
    if len(known) < len(inputs):
        return None
    if isinstance(op, Elementwise):
        results = [np.frompyfunc(functools.partial(_entry, op), len(known), 1)(*known)]
    elif op.op_name in _REDUCTIONS and op.args[0].dtype not in FLOATS:
        combine = np.frompyfunc(
            functools.partial(apply, _REDUCTIONS[op.op_name]), 2, 1, identity=None
        )
        results = [
            combine.reduce(known[0], op.attributes["axes"], keepdims=op.attributes["keepdims"])
        ]
    elif op.op_name not in _MOVES or (results := _moved(op, inputs, known)) is None:  # type: ignore[assignment]
        return None
    return [as_value(entries, y.dtype) for entries, y in zip(results, op.outputs, strict=True)]


def _entry(op: DynamicCustomOp, *given: Number) -> Number:
    # NumPy's loop over objects makes Python's scalars of its own, which lose their dtypes.
    operands = tuple(
        x if isinstance(x, Varying) else scalar(np.asarray(x, arg.dtype))
        for x, arg in zip(given, op.args, strict=True)
    )
    if op.op_name == "identity":
        return operands[0]
    if op.op_name in EXACT_IN_NUMPY and not any(x.dtype in FLOATS for x in op.args):
        return apply(op.op_name, *operands)

    def at_all_sizes(*tables: Any) -> HostArray:
        if op.op_name == "cast" and op.args[0].dtype not in FLOATS:
            return np.asarray(tables[0].astype(op.outputs[0].dtype))
        return run_now(op, list(tables))[0].astype(op.outputs[0].dtype)

    for x in operands:
        if isinstance(x, Varying):
            # A run looks the result up, since a device may round floats in another way.
            return x.grid.mapped(op.key, at_all_sizes, operands)
    return scalar(at_all_sizes(*map(np.asarray, operands)))


def _moved(
    op: DynamicCustomOp, inputs: Sequence[Padded], known: Sequence[HostArray]
) -> list[Any] | None:
    """Runs the node on the entries' serial numbers. Number 0 is what a pad adds."""
    count = len(inputs) if op.op_name == "concatenate" else 1
    if any(isinstance(x, Numbers) for x in inputs[count:]):
        return None
    everything, serials = [scalar(np.zeros((), op.args[0].dtype))], []
    for entries in known[:count]:
        serials.append(np.arange(entries.size).reshape(entries.shape) + len(everything))
        everything += list(entries.flat)
    others = [known_value(x.array) for x in inputs[count:]]
    moved = compute(op, [*serials, *others])  # type: ignore[list-item]
    if any(each.size > _MOST_ENTRIES for each in moved):
        return None
    return [np.array(everything, object)[each] for each in moved]
