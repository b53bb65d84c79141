"""Moving blocks of pixels between the spatial axes and the channels or the batch."""

import functools
import operator
from collections.abc import Iterable, Sequence

from samediff.errors import SameDiffError, choice
from samediff.graph import Operand, SDVariable, as_variable
from samediff.ops.array import pad, repeat, reshape, transpose
from samediff.ops.array.sizes import dims_of
from samediff.ops.cnn.windows import Padding, PerAxis, padding_pairs, per_axis, spatial_rank

__all__ = ["batch_to_space", "depth_to_space", "space_to_batch", "space_to_depth", "upsample"]

V = SDVariable


def _product(factors: Iterable[int | V]) -> int | V:
    return functools.reduce(operator.mul, factors)


def _divided(dim: int | V, divisor: int | V, x: V) -> int | V:
    if isinstance(dim, int) and dim % divisor:
        raise SameDiffError(f"The block, of {divisor}, does not divide the dim {dim} of {x}.")
    return dim // divisor


def _block(x: V, block: PerAxis) -> tuple[int, ...]:
    return per_axis(block, spatial_rank(x.shape), "block")


def _from_space(x: V, block: Sequence[int], place: int, merged_with: int) -> V:
    """Puts the offsets within blocks at axis `place`, and merges them with a neighbour."""
    dims = dims_of(x)
    counts = [_divided(dim, width, x) for dim, width in zip(dims[2:], block, strict=True)]
    split = reshape(x, dims[:2] + [dim for pair in zip(counts, block, strict=True) for dim in pair])
    order = [0, 1, *range(2, split.ndim, 2)]
    order[place:place] = range(3, split.ndim, 2)
    dims[merged_with] *= _product(block)
    return reshape(transpose(split, order), dims[:2] + counts)


def _to_space(x: V, block: Sequence[int], place: int, merged_with: int) -> V:
    """The inverse of `_from_space`."""
    dims, rank = dims_of(x), len(block)
    dims[merged_with] = _divided(dims[merged_with], _product(block), x)
    split = reshape(x, [*dims[:place], *block, *dims[place:]])
    offsets = range(place, place + rank)
    rest = [axis for axis in range(split.ndim) if axis not in offsets]
    order = rest[:2] + [axis for pair in zip(rest[2:], offsets, strict=True) for axis in pair]
    sizes = [dim * width for dim, width in zip(dims[2:], block, strict=True)]
    return reshape(transpose(split, order), dims[:2] + sizes)


def _depth_place(mode: str) -> int:
    return 1 if choice("mode", mode, ("dcr", "crd")) == "dcr" else 2


def space_to_depth(x: Operand, block: PerAxis, mode: str = "dcr") -> V:
    """[N, C, H, W] to [N, C·b·b, H/b, W/b], and likewise in 1 or 3 dims.

    The new channels run over (offset, channel) in mode "dcr", and (channel, offset) in "crd".
    """
    x = as_variable(x)
    return _from_space(x, _block(x, block), _depth_place(mode), 1)


def depth_to_space(x: Operand, block: PerAxis, mode: str = "dcr") -> V:
    """The inverse of `space_to_depth`. Mode "crd" is torch's pixel shuffle."""
    x = as_variable(x)
    return _to_space(x, _block(x, block), _depth_place(mode), 1)


def space_to_batch(x: Operand, block: PerAxis, padding: Padding = 0) -> V:
    """[N, C, H, W], padded with zeros, to [b·b·N, C, H/b, W/b], and likewise in 1 or 3 dims."""
    x = as_variable(x)
    padded = pad(x, [(0, 0), (0, 0), *padding_pairs(padding, spatial_rank(x.shape))])
    return _from_space(padded, _block(x, block), 0, 0)


def batch_to_space(x: Operand, block: PerAxis, crops: Padding = 0) -> V:
    """The inverse of `space_to_batch`; `crops` are the padding to take off again."""
    x = as_variable(x)
    kept = [slice(pre, -post or None) for pre, post in padding_pairs(crops, spatial_rank(x.shape))]
    return _to_space(x, _block(x, block), 0, 0)[(..., *kept)]


def upsample(x: Operand, factor: PerAxis) -> V:
    """[N, C, *spatial] with each pixel repeated `factor` times along each spatial axis."""
    x = as_variable(x)
    for axis, count in enumerate(per_axis(factor, spatial_rank(x.shape), "factor"), 2):
        x = repeat(x, count, axis)
    return x
