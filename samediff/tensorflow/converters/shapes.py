"""Shapes, the same elements in another arrangement, and new arrays."""

from collections.abc import Sequence

from samediff.errors import SameDiffError
from samediff.graph import DType, SDVariable, Shape, cast, known_value, literal
from samediff.graph.types import FLOATS, INT32, as_axis, may_equal
from samediff.importing.values import Count, fixed_dim, fixed_integers, is_number, scalar
from samediff.ops import array
from samediff.ops.array.joining import Split
from samediff.ops.array.sizes import as_sizes, dims_of
from samediff.ops.checks import checked
from samediff.tensorflow.operands import entries, fixed_integer
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable


@converter("Shape", "VariableShape")
def shape(node: Node, x: V, *, out_type: DType = INT32) -> V:
    return cast(array.shape(x), out_type)


@converter("ShapeN")
def shapes(node: Node, *inputs: V, out_type: DType = INT32) -> list[V]:
    return [shape(node, x, out_type=out_type) for x in inputs]


@converter("Size")
def size(node: Node, x: V, *, out_type: DType = INT32) -> V:
    return cast(array.size(x), out_type)


@converter("Rank")
def rank(node: Node, x: V) -> V:
    return literal(x.ndim, INT32)


@converter("EnsureShape")
def ensure_shape(node: Node, x: V, *, shape: Shape | None) -> V:
    if shape is None:
        return x
    if not may_equal(x.shape, shape):
        raise SameDiffError(f"it expects the shape {shape}, but its input is {x}")
    for axis in (a for a, n in enumerate(shape) if isinstance(n, int) and n != x.shape[a]):
        size = array.size(x, axis)
        x = checked(x, size != shape[axis], f"axis {axis} has size {{}}, not {shape[axis]}", size)
    dims = [dim if n is None else n for n, dim in zip(shape, dims_of(x), strict=True)]
    return (
        x
        if all(n in (None, d) for n, d in zip(shape, x.shape, strict=True))
        else array.reshape(x, dims)
    )


@converter("Cast")
def convert(node: Node, x: V, *, DstT: DType, Truncate: bool = False) -> V:
    if Truncate and {x.dtype, DstT} <= FLOATS and DstT.itemsize < x.dtype.itemsize:
        raise SameDiffError("Truncate=True is not supported. Export the model with a plain cast")
    return cast(x, DstT)


@converter("Reshape")
def reshape(node: Node, x: V, shape: V) -> V:
    return array.reshape(x, shape if shape.ndim else shape[None])


@converter("ExpandDims")
def expand_dims(node: Node, x: V, axis: V) -> V:
    return array.expand_dims(x, fixed_integer(axis, "the axis"))


@converter("Squeeze")
def squeeze(node: Node, x: V, *, squeeze_dims: Sequence[int] = ()) -> V:
    axes = squeeze_dims or [axis for axis in range(x.ndim) if fixed_dim(x, axis) == 1]
    return array.squeeze(x, sorted({as_axis(axis, x.ndim) for axis in axes}))


@converter("Transpose", "ConjugateTranspose")
def transpose(node: Node, x: V, axes: V) -> V:
    return array.transpose(x, fixed_integers(axes, "the permutation"))


@converter("ReverseV2")
def reverse(node: Node, x: V, axes: V) -> V:
    found = fixed_integers(axes, "the axes")
    return array.flip(x, found) if found else x


@converter("BroadcastTo")
def broadcast_to(node: Node, x: V, shape: V) -> V:
    return array.broadcast_to(x, shape)


@converter("Tile")
def tile(node: Node, x: V, multiples: V) -> V:
    return array.tile(x, entries(multiples))


@converter("Pack")
def pack(node: Node, *inputs: V, axis: int = 0) -> V:
    return array.stack(inputs, axis)


@converter("Unpack")
def unpack(node: Node, x: V, *, num: int, axis: int = 0) -> list[V]:
    return list(array.unstack(x, axis, num))


@converter("ConcatV2", "Concat")
def concatenate(node: Node, *inputs: V) -> V:
    axis, parts = (inputs[0], inputs[1:]) if node.op_type == "Concat" else (inputs[-1], inputs[:-1])
    return array.concatenate(parts, fixed_integer(axis, "the axis"))


@converter("Split")
def split(node: Node, axis: V, x: V, *, num_split: int) -> list[V]:
    return array.split(x, num_split, fixed_integer(axis, "the axis"))


@converter("SplitV")
def split_by_sizes(node: Node, x: V, sizes: V, axis: V, *, num_split: int) -> list[V]:
    place, lengths = as_axis(fixed_integer(axis, "the axis"), x.ndim), entries(sizes)
    rest = dims_of(x)[place] - sum(n for n in lengths if not is_number(n, -1))
    lengths = [rest if is_number(n, -1) else n for n in lengths]
    return Split.node(x, as_sizes(lengths), axis=place).output_variables()


def _pairs(paddings: V) -> list[tuple[Count, Count]]:
    widths = entries(paddings.reshape(-1))
    return list(zip(widths[::2], widths[1::2], strict=True))


@converter("Pad", "PadV2")
def pad(node: Node, x: V, paddings: V, value: V | None = None) -> V:
    is_zero = value is None or known_value(value) == 0
    filler = 0 if value is None or is_zero else value
    return array.pad(x, _pairs(paddings), constant_values=filler) if x.ndim else x


@converter("MirrorPad")
def mirror_pad(node: Node, x: V, paddings: V, *, mode: str) -> V:
    return array.pad(x, _pairs(paddings), mode.lower()) if x.ndim else x


@converter("Fill")
def fill(node: Node, dims: V, value: V, *, index_type: DType = INT32) -> V:
    return array.full(dims if dims.ndim else dims[None], scalar(value))


@converter("ZerosLike", "OnesLike")
def filled_like(node: Node, x: V) -> V:
    return array.full_like(x, int(node.op_type == "OnesLike"))


@converter("Range")
def arange(node: Node, start: V, limit: V, delta: V) -> V:
    return array.arange(scalar(start), scalar(limit), scalar(delta), start.dtype)
