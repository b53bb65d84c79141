"""What a value can hold, which follows from its inputs."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from samediff.compiler.precision import kinds
from samediff.graph import DynamicCustomOp, SDVariable, VariableType, known_value
from samediff.graph.traversal import sorted_ops, sorted_variables
from samediff.graph.types import BOOL, FLOATS, HostArray, element_count
from samediff.ops.linalg.products import Product

# A constant outside these bounds may push an activation out of float16's range.
_LARGEST_CONSTANT, _SMALLEST_FACTOR, _SMALLEST_ARRAY = 16, 2**-8, 2**-14
_MOST_ELEMENTS_TO_COMPUTE = 2**22


class Size(enum.IntEnum):
    """How large a value's elements may be."""

    TINY = enum.auto()  # a constant that 16 bits would lose
    UNIT = enum.auto()  # about 1 at most, as a gate
    ORDINARY = enum.auto()  # a weight or an activation: the user's precision says that it fits
    WIDE = enum.auto()  # anything


class Holding(NamedTuple):
    """What is known of a value.

    Attributes:
        is_fixed: Whether it follows from weights and constants alone.
        is_whole: Whether its elements are whole numbers, as counts and positions are.
    """

    size: Size
    is_fixed: bool = False
    is_whole: bool = False

    @property
    def fits(self) -> bool:
        """Whether rounding it to 16 bits loses no more than rounding any activation does."""
        return self.size in (Size.UNIT, Size.ORDINARY)


class Holdings(dict[SDVariable, Holding]):
    """Knows leaves and constants by itself. A fed value or a loop's carry may be anything."""

    def __missing__(self, x: SDVariable) -> Holding:
        if x._static:
            self[x] = _of_constant(x)
        elif x.kind is VariableType.VARIABLE:
            self[x] = by_dtype(x, Holding(Size.ORDINARY, is_fixed=True))
        else:
            self[x] = by_dtype(x, Holding(Size.WIDE))
        return self[x]


def by_dtype(x: SDVariable, holding: Holding) -> Holding:
    """`holding`, unless the dtype says more."""
    if x.dtype in FLOATS:
        return holding
    size = Size.UNIT if x.dtype == BOOL else Size.ORDINARY if x.dtype.itemsize == 1 else Size.WIDE
    return Holding(size, holding.is_fixed, is_whole=True)


def result_of(op: DynamicCustomOp, holdings: Mapping[SDVariable, Holding]) -> Holding:
    """What the float outputs of a node with no body hold."""
    name = op.op_name
    data = [holdings[x] for x in (op.args if name == "cast" else kinds.float_data(op))]
    is_fixed = all(x._static or holdings[x].is_fixed for x in op.args)
    is_whole = all(each.is_whole for each in data) and (
        name in (kinds.LINEAR | kinds.MULTIPLYING) - {"avg_pool", "dropout", "mean", "resize"}
        or op.precision == "low"
    )
    largest = max((each.size for each in data), default=Size.WIDE)
    has_misfit = not all(each.fits for each in data)
    activations = sum(each.size >= Size.ORDINARY and not each.is_fixed for each in data)
    if name in kinds.BOUNDED:
        size = Size.UNIT
    elif name in kinds.NORMALISING:
        size = Size.ORDINARY
    elif op.precision == "low":
        is_square = isinstance(op, Product) and activations > 1
        size = Size.WIDE if is_square or counts(op, holdings) else Size.ORDINARY
    elif is_fixed:  # another weight, as in a folded batch norm with its epsilon
        is_scaled = has_misfit and name in ("divide", "multiply")
        size = Size.WIDE if is_scaled else max(largest, Size.ORDINARY)
    elif has_misfit or op.precision != "follow" or name in kinds.SUMMING:
        size = Size.WIDE
    elif name == "divide":
        size = largest if op.args[1]._static else Size.WIDE
    else:
        size = Size.WIDE if name in kinds.MULTIPLYING and activations > 1 else largest
    return Holding(size, is_fixed, is_whole)


def counts(product: DynamicCustomOp, holdings: Mapping[SDVariable, Holding]) -> bool:
    """Whether a product counts, or has an operand that is known exactly and would not stay so."""
    operands = [(x, holdings[x]) for x in product.args[:2]]
    return all(each.is_whole for _, each in operands) or any(
        not each.fits and (each.is_whole or x._static) for x, each in operands
    )


def _of_constant(x: SDVariable) -> Holding:
    def can_be_read(v: SDVariable) -> bool:
        return v.op is None or (element_count(v.shape) or 0) <= _MOST_ELEMENTS_TO_COMPUTE

    if any(op.op_name == "sd_dequantize" for op in sorted_ops([x])):  # stored weights
        return Holding(Size.ORDINARY, is_fixed=True)
    sources = [v for v in sorted_variables([x], can_be_read) if can_be_read(v)]
    sources = [v for v in sources if v is x or v.dtype in FLOATS]
    found = [_of_values(values) for values in map(known_value, sources) if values is not None]
    return max(found, default=Holding(Size.WIDE, is_fixed=True))


def _of_values(values: HostArray) -> Holding:
    finite = np.abs(values[np.isfinite(values)].astype(np.float32))
    largest, smallest = finite.max(initial=0), _SMALLEST_ARRAY
    if finite.size and largest == finite.min():
        smallest = _SMALLEST_FACTOR
    size = Size.TINY if 0 < largest < smallest else Size.UNIT
    is_whole = bool((finite == np.floor(finite)).all())
    return Holding(Size.WIDE if largest > _LARGEST_CONSTANT else size, True, is_whole)
