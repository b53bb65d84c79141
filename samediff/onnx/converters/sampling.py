"""Ops that read an image between its pixels: GridSample, RoiAlign and DeformConv."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from samediff.errors import SameDiffError, choice
from samediff.graph import SDVariable, cast, literal
from samediff.graph.types import FLOAT32, FLOATS, INT64
from samediff.onnx.converters.resize import cubic_weight
from samediff.onnx.registry import Node, converter
from samediff.onnx.values import fixed_dim
from samediff.ops import array, linalg, math
from samediff.ops.checks import Check
from samediff.ops.nn.dense import add_bias

V = SDVariable
Tap = tuple[V, V]  # a whole position along one axis, and its weight


def _taps(position: V, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [(math.round(position), array.ones_like(position))]
    low = math.floor(position)
    part = position - low
    if mode == "linear":
        return [(low, 1 - part), (low + 1, part)]
    distances = {-1: 1 + part, 0: part, 1: 1 - part, 2: 2 - part}
    return [(low + step, cubic_weight(distance, -0.75)) for step, distance in distances.items()]


def _terms(x: V, images: V, taps: Sequence[Sequence[Tap]]) -> Iterator[V]:
    """Each weighted neighbour [..., C] in the given images of [N, C, *spatial]; zero outside."""
    pixels = array.moveaxis(x, 1, -1)

    def bounded(axis: int, position: V, weight: V) -> Tap:
        inside = (position >= 0) & (position < array.size(x, axis))
        return cast(array.where(inside, position, 0), INT64), array.where(inside, weight, 0)

    per_axis = [[bounded(axis, *tap) for tap in each] for axis, each in enumerate(taps, 2)]
    for corner in itertools.product(*per_axis):
        indices, weights = zip(*corner, strict=True)
        yield (
            pixels[(images, *indices)]
            * cast(functools.reduce(operator.mul, weights), x.dtype)[..., None]
        )


def _reflected(position: V, low: float, high: V) -> V:
    span = high - low
    return high - abs((position - low) % array.where(span == 0, 1, 2 * span) - span) * (span != 0)


@converter("GridSample")
def grid_sample(
    node: Node,
    x: V,
    grid: V,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> V:
    mode = choice("mode", mode.removeprefix("bi"), ("nearest", "linear", "cubic"))
    padding = choice("padding mode", padding_mode, ("zeros", "border", "reflection"))

    def taps(axis: int) -> list[Tap]:
        last = cast(array.size(x, axis) - 1, grid.dtype)
        unit = (grid[..., x.ndim - 1 - axis] + 1) / 2
        margin = 0.0 if align_corners else 0.5

        def padded(position: V) -> V:
            if padding == "reflection":
                position = _reflected(position, -margin, last + margin)
            return position if padding == "zeros" else math.clip(position, 0, last)

        position = unit * (last + 2 * margin) - margin
        if mode == "cubic":
            return [(padded(tap), weight) for tap, weight in _taps(position, mode)]
        return _taps(padded(position), mode)

    images = array.expand_dims(array.arange(array.size(x, 0)), range(1, x.ndim - 1))
    values = x if x.dtype in FLOATS else cast(x, FLOAT32)
    total = functools.reduce(
        operator.add, _terms(values, images, [taps(a) for a in range(2, x.ndim)])
    )
    return cast(array.moveaxis(total, -1, 1), x.dtype)


@converter("RoiAlign")
def roi_align(
    node: Node,
    x: V,
    rois: V,
    images: V,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> V:
    mapping = coordinate_transformation_mode or (
        "half_pixel" if node.opset >= 16 else "output_half_pixel"
    )
    is_aligned = (
        choice("coordinate mode", mapping, ("half_pixel", "output_half_pixel")) == "half_pixel"
    )
    corners = rois * spatial_scale - 0.5 * is_aligned

    def samples(axis: int, bins: int) -> tuple[list[Tap], V]:
        """The taps [rois, bins, samples] along one axis, and how many samples each region takes."""
        start, end = (corners[:, column - axis, None, None] for column in (3, 5))
        step = (end - start if is_aligned else math.maximum(end - start, 1)) / bins
        size = array.size(x, axis)
        if sampling_ratio > 0:
            most, count = literal(sampling_ratio, INT64), array.full_like(step, sampling_ratio)
        else:  # the count follows the data, so room is made for the image's size and a margin
            most, count = size // bins + 2, math.ceil(step)
            message = (
                "a region far larger than the image needs {} samples a bin. Set sampling_ratio"
            )
            count = Check.of(count, count > most, cast(count, INT64), message=message)
        sample = cast(array.arange(most), x.dtype)
        count = math.maximum(count, 0)
        position = start + step * (
            np.arange(float(bins))[:, None] + (sample + 0.5) / math.maximum(count, 1)
        )
        is_used = (sample < count) & (position >= -1) & (position <= size)
        taps = _taps(math.clip(position, 0, size - 1), "linear")
        return [(tap, array.where(is_used, weight, 0)) for tap, weight in taps], count

    (rows, row_count), (columns, column_count) = samples(2, output_height), samples(3, output_width)
    taps = [
        [(tap[:, :, None, :, None], weight[:, :, None, :, None]) for tap, weight in rows],
        [(tap[:, None, :, None, :], weight[:, None, :, None, :]) for tap, weight in columns],
    ]
    terms = list(_terms(x, array.expand_dims(images, range(1, 5)), taps))
    if choice("mode", mode, ("avg", "max")) == "avg":
        total = functools.reduce(operator.add, terms).sum((3, 4))
        return array.moveaxis(total / math.maximum(row_count * column_count, 1)[..., None], -1, 1)
    row, column = (array.arange(array.size(terms[0], axis)) for axis in (3, 4))
    is_taken = (row[:, None] < row_count) & (column < column_count)
    peaks = array.where(
        is_taken[:, None, None, :, :, None], functools.reduce(math.maximum, terms), -np.inf
    )
    return array.moveaxis(
        array.where((row_count * column_count > 0)[..., None], peaks.max((3, 4)), 0), -1, 1
    )


@converter("DeformConv")
def deform_conv(
    node: Node,
    x: V,
    kernel: V,
    offset: V,
    bias: V | None = None,
    mask: V | None = None,
    *,
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (0, 0, 0, 0),
    strides: Sequence[int] = (1, 1),
) -> V:
    if x.ndim != 4:
        raise SameDiffError("only two spatial dims are supported")
    window = [fixed_dim(kernel, 2), fixed_dim(kernel, 3)]
    n, c, *image = (array.size(x, a) for a in range(4))
    maps, places = array.size(kernel, 0), int(np.prod(window))
    out = [array.size(offset, axis) for axis in (2, 3)]
    shifts = offset.reshape(n * offset_group, places, 2, *out)
    taps = []
    for axis, within in enumerate(np.indices(window, float).reshape(2, places, 1, 1)):
        starts = cast(array.arange(out[axis]) * strides[axis] - pads[axis], x.dtype)
        position = (
            shifts[:, :, axis] + within * dilations[axis] + array.expand_dims(starts, 1 - axis)
        )
        taps.append(_taps(position, "linear"))
    images = array.arange(n * offset_group)[:, None, None, None]
    grouped = x.reshape(n * offset_group, c // offset_group, *image)
    patches = functools.reduce(operator.add, _terms(grouped, images, taps))
    if mask is not None:
        patches = patches * mask.reshape(n * offset_group, places, *out, 1)
    columns = array.moveaxis(patches, -1, 1).reshape(n, group, c // group * places, out[0] * out[1])
    products = linalg.matmul(kernel.reshape(group, maps // group, c // group * places), columns)
    return add_bias(products.reshape(n, maps, *out), bias, 1)
