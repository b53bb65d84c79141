"""Reshaping, joining, splitting and padding."""

from collections.abc import Sequence

from samediff.errors import SameDiffError
from samediff.graph import Dim, SDVariable, known_dims, known_value
from samediff.graph.types import as_axes, as_axis
from samediff.importing.values import (
    Count,
    Integers,
    at_least_zero,
    counts,
    fixed_dim,
    fixed_integers,
    is_number,
    scalar,
)
from samediff.onnx.registry import Node, converter
from samediff.ops import array, cnn
from samediff.ops.array.joining import Split
from samediff.ops.array.sizes import as_sizes, dims_of

V = SDVariable


@converter("Shape")
def shape_of(node: Node, x: V, *, start: int = 0, end: int | None = None) -> V:
    return array.shape(x) if not start and end is None else array.shape(x)[start:end]


@converter("Size")
def size_of(node: Node, x: V) -> V:
    return array.size(x)


@converter("Reshape")
def reshape(node: Node, x: V, shape: V, *, allowzero: int = 0) -> V:
    fixed_dim(shape, 0)
    dims = known_dims(shape)
    if allowzero or not {0, None} & set(dims[: x.ndim]):
        return array.reshape(x, shape)

    def entry(axis: int, count: Count) -> Count:
        """A 0 stands for the input's dim."""
        if axis >= x.ndim or dims[axis] not in (0, None):
            return count
        own = array.size(x, axis)
        return array.where(count == 0, own, count) if isinstance(count, V) else own

    return array.reshape(x, [entry(*each) for each in enumerate(counts(shape))])


@converter("Expand")
def expand(node: Node, x: V, shape: V) -> V:
    sizes = counts(shape)
    x, missing = array.expand_dims(x, range(len(sizes) - x.ndim)), max(x.ndim - len(sizes), 0)
    dims: list[Dim] = [*[1] * missing, *known_dims(shape)]

    def entry(axis: int, wanted: Count) -> Count:
        """Either side may be the 1 that stretches."""
        own = x.shape[axis]
        if own == 1 or (isinstance(wanted, int) and wanted != 1):
            return wanted
        if isinstance(wanted, int) or isinstance(own, int) or (own and own == dims[axis]):
            return array.size(x, axis)
        return array.where(wanted == 1, array.size(x, axis), wanted)

    return array.broadcast_to(x, [entry(*each) for each in enumerate([*[1] * missing, *sizes])])


@converter("Flatten")
def flatten(node: Node, x: V, *, axis: int = 1) -> V:
    cut = axis if axis == x.ndim else as_axis(axis, x.ndim)
    return array.reshape(x, [array.size(x, range(cut)), array.size(x, range(cut, x.ndim))])


@converter("Squeeze")
def squeeze(node: Node, x: V, axes: Integers | None = None) -> V:
    if axes is None:
        return array.squeeze(x, [axis for axis in range(x.ndim) if fixed_dim(x, axis) == 1])
    return array.squeeze(x, fixed_integers(axes, "its axes"))


@converter("Unsqueeze")
def unsqueeze(node: Node, x: V, axes: Integers) -> V:
    return array.expand_dims(x, fixed_integers(axes, "its axes"))


@converter("Transpose")
def transpose(node: Node, x: V, *, perm: Sequence[int] | None = None) -> V:
    return array.transpose(x, perm)


@converter("Concat")
def concatenate(node: Node, *parts: V, axis: int) -> V:
    return array.concatenate(parts, axis)


@converter("Split")
def split(
    node: Node,
    x: V,
    split: Integers | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> Sequence[V]:
    axis, parts = as_axis(axis, x.ndim), num_outputs or len(node.outputs)
    if split is None:
        total = dims_of(x)[axis]
        most = (total + parts - 1) // parts
        lengths = [*[most] * (parts - 1), total - most * (parts - 1)]
    else:
        lengths = counts(split)
    return Split.node(x, as_sizes(lengths), axis=axis).outputs


@converter("Tile")
def tile(node: Node, x: V, repeats: V) -> V:
    return array.tile(x, counts(repeats))


@converter("Pad")
def pad(
    node: Node, x: V, pads: Integers, value: V | float | None = None, axes: V | None = None,
    *, mode: str = "constant",
) -> V:  # fmt: skip
    chosen = as_axes(None if axes is None else fixed_integers(axes, "its axes"), x.ndim)
    amounts = counts(pads)
    if len(amounts) != 2 * len(chosen):
        raise SameDiffError(f"{len(chosen)} axes need {2 * len(chosen)} pads, not {len(amounts)}")
    pairs: list[tuple[Count, Count]] = [(0, 0)] * x.ndim
    for i, axis in enumerate(chosen):
        pairs[axis] = amounts[i], amounts[i + len(chosen)]
    if not pairs:
        return x
    widths = [tuple(map(at_least_zero, pair)) for pair in pairs]
    if mode != "constant":
        return array.pad(_cropped(x, pairs), widths, mode)
    if isinstance(value, V):
        is_zero = (known := known_value(value)) is not None and not known.any()
        value = None if is_zero else scalar(value)
    return _cropped(array.pad(x, widths, mode, 0 if value is None else value), pairs)


def _cropped(x: V, pads: Sequence[tuple[Count, Count]]) -> V:
    """`x` without what the negative ones among `pads` take off."""
    for axis, (before, after) in enumerate(pads):
        start, surplus = at_least_zero(-before), at_least_zero(-after)
        if not is_number(start, 0) or not is_number(surplus, 0):
            x = x[(slice(None),) * axis + (slice(start, array.size(x, axis) - surplus),)]
    return x


@converter("DepthToSpace")
def depth_to_space(node: Node, x: V, *, blocksize: int, mode: str = "DCR") -> V:
    return cnn.depth_to_space(x, blocksize, mode)


@converter("SpaceToDepth")
def space_to_depth(node: Node, x: V, *, blocksize: int, mode: str = "DCR") -> V:
    return cnn.space_to_depth(x, blocksize, mode)
