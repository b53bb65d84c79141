"""Shapes as values, and the broadcasts that take them."""

import functools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import (
    Dim,
    DType,
    DynamicCustomOp,
    Gradients,
    Operand,
    SDVariable,
    Shape,
    VariableType,
    as_variable,
    cast,
    known_dims,
    literal,
)
from samediff.graph.context import deriving
from samediff.graph.operands import as_integers, graph_of
from samediff.graph.registry import call
from samediff.graph.rewrite import Variables, rewrite
from samediff.graph.rules import (
    AxisRule,
    axis_for_axis,
    axis_rule,
)
from samediff.graph.traversal import sorted_variables
from samediff.graph.types import (
    INT64,
    DimName,
    HostArray,
    as_axes,
    as_int,
    is_concrete,
    may_broadcast_to,
    pad_rank,
    surely_equal,
)
from samediff.ops.linear import KeepsDType

__all__ = ["broadcast_to", "shape", "size"]

Size: TypeAlias = Dim | SDVariable
Sizes: TypeAlias = Size | Iterable[Size]


class ShapeOf(DynamicCustomOp):
    """The input's dims."""

    op_name, onnx_name, tensorflow_name = "shape_of", "Shape", "Shape"
    reads_only_shapes = True
    precision = "follow"

    def lower(self, x: jax.Array) -> jax.Array:
        return jnp.array(x.shape, INT64)

    def fold(self) -> HostArray:
        return np.array(self.args[0].shape, object)

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [INT64]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [(len(input_shapes[0]),)]

    def simplify(self) -> Sequence[SDVariable] | None:
        return [shape(self.args[0])] if is_concrete(self.args[0].shape) else None


def shape(x: Operand) -> SDVariable:
    """The dims of `x`, as an int64 vector. Arithmetic on it may size other arrays."""
    x = as_variable(x)
    return literal(x.shape, INT64) if is_concrete(x.shape) else ShapeOf.of(x)


def size(x: Operand, axis: int | Iterable[int] | None = None) -> SDVariable:
    """How many elements `x` has, in all or along `axis`, as an int64 scalar."""
    x = as_variable(x)
    axes = as_axes(axis, x.ndim)
    known = np.prod([dim for a in axes if isinstance(dim := x.shape[a], int)], dtype=INT64)
    factors = [shape(x)[a] for a in axes if not isinstance(x.shape[a], int)]
    if known != 1 or not factors:
        factors.append(literal(known))
    return functools.reduce(operator.mul, factors)


def dims_of(x: SDVariable) -> list[int | SDVariable]:
    """The dims of `x` for a new shape: numbers where known, and scalar variables elsewhere."""
    return [dim if isinstance(dim, int) else size(x, axis) for axis, dim in enumerate(x.shape)]


def as_size(dim: Size, near: SDVariable | None = None) -> SDVariable:
    """A size as an int64 scalar. A name is looked up in `near`, then among the placeholders."""
    if isinstance(dim, SDVariable):
        if dim.shape not in ((), (1,)):
            raise SameDiffError(f"A size must be a scalar, but got {dim}.")
        return cast(as_integers(dim[0] if dim.shape else dim, "Sizes"), INT64)
    if dim is None:
        raise SameDiffError("A new shape cannot hold None. Use sd.array.shape(x)[axis], or -1.")
    if not isinstance(dim, str):
        return literal(as_int(dim, "A size"), INT64)
    sd, sources = graph_of(), [near] if near is not None and dim in near.shape else []
    if not sources:
        sources = sorted_variables([] if near is None else [near])
        sources += (
            [sd[dim.placeholder]] if isinstance(dim, DimName) and dim.placeholder in sd else []
        )
    for source in sources:
        if dim in source.shape:
            return size(source, source.shape.index(dim))
    for source in sd.variables(VariableType.PLACEHOLDER):
        if dim in source.shape:
            return size(_as_long_as(source, source.shape.index(dim)), 0)
    raise SameDiffError(f"No placeholder has a dim named {dim!r}.")


def _as_long_as(placeholder: SDVariable, axis: int) -> SDVariable:
    """A vector with that dim. It stays outside any body, for `sized_by_needed_inputs` to find."""
    with deriving(placeholder.sd, "size"):
        vector = broadcast_to(literal(False), [size(placeholder, axis)])
    for each in sorted_variables([vector]):
        each._place = placeholder._place
    return vector


def sized_by_needed_inputs(outputs: Variables) -> Variables:
    """`outputs`, with each named size taken from a placeholder that they need anyway, if any is."""
    replace = sizes_of_needed_inputs(outputs)
    return rewrite(outputs, replace=replace) if replace else outputs


def sizes_of_needed_inputs(outputs: Variables) -> dict[SDVariable, SDVariable]:
    """The replacements that `sized_by_needed_inputs` makes."""

    def source_of(x: SDVariable) -> SDVariable | None:
        shape = x.op.args[0].op if x.op and x.op.op_name == "index" and not x.shape else None
        if isinstance(shape, ShapeOf) and shape.args[0].kind is VariableType.PLACEHOLDER:
            return shape.args[0] if isinstance(known_dims(x)[0], str) else None
        return None

    reached = sorted_variables(outputs, stop=lambda x: source_of(x) is not None)
    needed, replace = [x for x in reached if x.kind is VariableType.PLACEHOLDER], {}
    settled = {None, *needed}
    for x in (x for x in reached if source_of(x) not in settled):
        (name,) = known_dims(x)
        if (other := next((each for each in needed if name in each.shape), None)) is not None:
            with deriving(x.sd, x.name, x.location):
                replace[x] = size(other, other.shape.index(name))
    return replace


class DataSize(KeepsDType):
    """Passes on sizes that only a run can tell. A second input is a bound for a single one.

    With a bound, arrays of that size are padded to it. With none, the program runs in phases.
    """

    op_name = "sd_data_size"
    precision = "declared"

    def lower(self, sizes: jax.Array, bound: HostArray | None = None) -> jax.Array:
        return sizes

    def static_inputs(self) -> Collection[int]:
        return range(1, len(self.args))

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [input_shapes[0]]

    def simplify(self) -> Sequence[SDVariable] | None:
        return self.args[:1] if self.args[0]._static else None

    def do_diff(self, gradients: Sequence[SDVariable]) -> Gradients:
        return [None] * len(self.args)


@axis_rule.register
def _data_size_axes(op: DataSize) -> AxisRule:
    return axis_for_axis(op)


def data_size(count: SDVariable, *bound: SDVariable) -> SDVariable:
    """A size that follows from the data, as an int64 scalar. It must not pass its `bound`."""
    count = cast(count, INT64)
    return count if count._static else DataSize.of(count, *bound)


def size_for(ids: SDVariable) -> SDVariable:
    """The least size that holds these indices."""
    none = literal([-1], INT64)
    return data_size(call("concatenate", none, cast(ids, INT64).reshape(-1), axis=0).max() + 1)


def as_sizes(dims: Sizes, near: SDVariable | None = None) -> SDVariable:
    """A shape, written with numbers, names or variables, as an int64 vector."""
    if isinstance(dims, SDVariable) and dims.ndim == 1:
        return cast(as_integers(dims, "Sizes"), INT64)
    is_one = isinstance(dims, str | SDVariable) or not isinstance(dims, Iterable)
    entries: list[Size] = [dims] if is_one else list(dims)  # type: ignore[arg-type, list-item]
    if not any(entry is None or isinstance(entry, str | SDVariable) for entry in entries):
        return literal([as_int(entry, "A size") for entry in entries], INT64)
    return call("concatenate", *(as_size(entry, near)[None] for entry in entries), axis=0)


def declared_shape(sizes: SDVariable) -> Shape:
    """What is known of a shape given as a value."""
    dims = known_dims(sizes)
    if any(isinstance(dim, int) and dim < 0 for dim in dims):
        raise SameDiffError(f"shape {dims} has a negative dim")
    return dims


class Resizing(KeepsDType):
    """Gives its first input the shape that is its second."""

    def static_inputs(self) -> Collection[int]:
        return (1,)

    def simplify(self) -> Sequence[SDVariable] | None:
        return self.args[:1] if surely_equal(self.args[0].shape, self.outputs[0].shape) else None


class BroadcastTo(Resizing):
    """Repeats the input along new axes and axes of size 1."""

    op_name, onnx_name, tensorflow_name = "broadcast_to", "Expand", "BroadcastTo"

    def lower(self, x: jax.Array, sizes: HostArray) -> jax.Array:
        return jnp.broadcast_to(x, sizes.tolist())

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        target = declared_shape(self.args[1])
        if not may_broadcast_to(input_shapes[0], target):
            raise SameDiffError(f"shape {input_shapes[0]} does not broadcast to {target}")
        return [target]

    def do_diff(self, gradients: Sequence[SDVariable]) -> Gradients:
        return [gradients[0], None]


def broadcast_to(x: Operand, shape: Sizes) -> SDVariable:
    """`x` stretched to `shape`."""
    x = as_variable(x)
    return BroadcastTo.of(x, as_sizes(shape, x))


class SumTo(Resizing):
    """Undoes a broadcast. It picks its axes late, as an unknown dim may turn out to be 1."""

    op_name = "sum_to"

    def lower(self, x: jax.Array, sizes: HostArray) -> jax.Array:
        target = tuple(sizes.tolist())
        axes = [axis for axis, dim in enumerate(pad_rank(target, x.ndim)) if dim != x.shape[axis]]
        return jnp.sum(x, axes).astype(x.dtype).reshape(target)

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        target = declared_shape(self.args[1])
        if not may_broadcast_to(target, input_shapes[0]):
            raise SameDiffError(f"shape {input_shapes[0]} is no broadcast of {target}")
        return [target]

    def do_diff(self, gradients: Sequence[SDVariable]) -> Gradients:
        return [BroadcastTo.of(gradients[0], shape(self.args[0])), None]


@axis_rule.register
def _broadcast_axes(op: BroadcastTo | SumTo) -> AxisRule:
    ranks = op.args[0].ndim, op.outputs[0].ndim
    x, y = (range(max(ranks) - rank, max(ranks)) for rank in ranks)
    return AxisRule([x, ["shape"]], [y], sizes={1: y})
