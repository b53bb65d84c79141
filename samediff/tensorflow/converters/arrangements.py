"""Elements moved along their axes, or between space, depth and batch; and a few new arrays."""

from collections.abc import Sequence
from math import prod

from samediff.errors import SameDiffError
from samediff.graph import DType, SDVariable, Shape, cast
from samediff.graph.types import INT64, as_axis
from samediff.importing.values import Count, fixed, fixed_integers, is_number, scalar
from samediff.ops import array, cnn, math
from samediff.ops.array.sizes import as_size, as_sizes, dims_of
from samediff.ops.checks import checked
from samediff.tensorflow.layouts import Layout
from samediff.tensorflow.operands import entries
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable


@converter("OneHot")
def one_hot(node: Node, indices: V, depth: V, on: V, off: V, *, axis: int = -1) -> V:
    """An index out of range is on nowhere."""
    place = as_axis(axis, indices.ndim + 1)
    others = [a for a in range(indices.ndim + 1) if a != place]
    classes = array.expand_dims(array.arange(cast(scalar(depth), INT64)), others)
    return array.where(array.expand_dims(cast(indices, INT64), place) == classes, on, off)


@converter("LinSpace")
def linspace(node: Node, start: V, stop: V, count: V) -> V:
    return array.linspace(start, stop, scalar(count))


@converter("Empty")
def empty(node: Node, shape: V, *, dtype: DType, init: bool = False) -> V:
    return array.zeros(shape, dtype)


@converter("ParallelConcat")
def concatenate_rows(node: Node, *inputs: V, shape: Shape | None) -> V:
    return array.concatenate(inputs)


@converter("BroadcastArgs")
def broadcast_shapes(node: Node, a: V, b: V) -> V:
    """Entry by entry, so that the dims that are known stay so."""
    first, second = entries(a), entries(b)
    first, second = (
        [1] * (len(second) - len(first)) + first,
        [1] * (len(first) - len(second)) + second,
    )
    return cast(as_sizes(list(map(_broadcast_dim, first, second))), a.dtype)


def _broadcast_dim(m: Count, n: Count) -> Count:
    if is_number(m, 1) or is_number(n, 1):
        return n if is_number(m, 1) else m
    a, b = as_size(m), as_size(n)
    common = a if isinstance(m, int) else b if isinstance(n, int) else array.where(a == 1, b, a)
    return checked(common, (a != b) & (a != 1) & (b != 1), "the dim {} does not broadcast", b)


@converter("UnravelIndex")
def unravel(node: Node, indices: V, dims: V) -> V:
    is_bad = (indices < 0) | (indices >= math.prod(dims))
    indices = checked(indices, is_bad, "the index {} is out of range")
    strides = math.cumprod(dims, exclusive=True, reverse=True)
    spare = range(1, indices.ndim + 1)
    return indices // array.expand_dims(strides, spare) % array.expand_dims(dims, spare)


@converter("Roll")
def roll(node: Node, x: V, shifts: V, axes: V) -> V:
    for shift, axis in zip(entries(shifts), fixed_integers(axes, "the axes"), strict=True):
        x = array.roll(x, shift, axis)
    return x


@converter("Reverse")
def reverse_where(node: Node, x: V, chosen: V) -> V:
    return array.flip(x, fixed(chosen, "the axes").nonzero()[0].tolist())


@converter("ReverseSequence")
def reverse_sequence(node: Node, x: V, lengths: V, *, seq_dim: int, batch_dim: int = 0) -> V:
    return array.reverse_sequence(x, lengths, seq_dim, batch_dim)


@converter("SpaceToDepth", "DepthToSpace")
def move_depth(node: Node, x: V, *, block_size: int, data_format: str = "NHWC") -> V:
    layout = Layout.of(data_format)
    function = cnn.space_to_depth if node.op_type == "SpaceToDepth" else cnn.depth_to_space
    return layout.theirs(function(layout.ours(x), block_size))


def _blocks(
    x: V, block: V | Sequence[int], margins: V
) -> tuple[list[int], list[tuple[Count, Count]]]:
    """The margins are computed where a dilated convolution takes images of any size."""
    widths, ends = fixed_integers(block, "the block"), entries(margins.reshape(-1))
    if min(widths, default=1) < 1 or len(ends) != 2 * len(widths) or len(widths) >= x.ndim:
        raise SameDiffError(f"the block {widths} and the margins {margins} do not fit {x}")
    return widths, list(zip(ends[::2], ends[1::2], strict=True))


@converter("SpaceToBatchND")
def space_to_batch(node: Node, x: V, block: V | Sequence[int], paddings: V) -> V:
    widths, pairs = _blocks(x, block, paddings)
    rank = len(widths)
    x = array.pad(x, [(0, 0), *pairs, *[(0, 0)] * (x.ndim - rank - 1)])
    batch, *dims = dims_of(x)
    counts = [dim // width for dim, width in zip(dims, widths, strict=False)]
    parts = [dim for pair in zip(counts, widths, strict=True) for dim in pair]
    split = array.reshape(x, [batch, *parts, *dims[rank:]])
    offsets = range(2, 2 * rank + 1, 2)
    moved = array.transpose(split, [*offsets, *(a for a in range(split.ndim) if a not in offsets)])
    return array.reshape(moved, [batch * prod(widths), *counts, *dims[rank:]])


@converter("BatchToSpaceND")
def batch_to_space(node: Node, x: V, block: V | Sequence[int], crops: V) -> V:
    (widths, pairs), (batch, *dims) = _blocks(x, block, crops), dims_of(x)
    rank, batch = len(widths), batch // prod(widths)
    split = array.reshape(x, [*widths, batch, *dims])
    order = [axis for i in range(rank) for axis in (rank + 1 + i, i)]
    moved = array.transpose(split, [rank, *order, *range(2 * rank + 1, split.ndim)])
    sizes = [dim * width for dim, width in zip(dims, widths, strict=False)]
    kept = (slice(before, n - after) for n, (before, after) in zip(sizes, pairs, strict=True))
    return array.reshape(moved, [batch, *sizes, *dims[rank:]])[(slice(None), *kept)]


@converter("SpaceToBatch", "BatchToSpace")
def move_square_blocks(node: Node, x: V, margins: V, *, block_size: int) -> V:
    function = space_to_batch if node.op_type == "SpaceToBatch" else batch_to_space
    return function(node, x, [block_size] * 2, margins)
