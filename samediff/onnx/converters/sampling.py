"""Ops that read an image at places that are fed: GridSample, RoiAlign, MaxRoiPool, DeformConv."""

from collections.abc import Sequence

import numpy as np

from samediff.errors import SameDiffError, choice
from samediff.graph import SDVariable, cast, literal
from samediff.graph.types import FLOAT32, FLOAT64, FLOATS, INT64
from samediff.importing.values import fixed_dim
from samediff.onnx.registry import Node, converter
from samediff.ops import array, image, linalg, math
from samediff.ops.checks import Check
from samediff.ops.image.sampling import Taps, taps_at, weighted_neighbours
from samediff.ops.nn.dense import add_bias

V = SDVariable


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
    mode = mode if mode == "nearest" else f"bi{mode}"
    values = x if x.dtype in FLOATS else cast(x, FLOAT32)
    return cast(image.grid_sample(values, grid, mode, padding_mode, bool(align_corners)), x.dtype)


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

    def samples(axis: int, bins: int) -> tuple[Taps, V]:
        """The taps [2, rois, bins, samples] along one axis, and each region's count of samples."""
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
        positions, weights = taps_at(math.clip(position, 0, size - 1), "bilinear")
        return (positions, array.where(is_used, weights, 0)), count

    (rows, row_count), (columns, column_count) = samples(2, output_height), samples(3, output_width)
    taps = [
        (array.expand_dims(positions, others), array.expand_dims(weights, others))
        for (positions, weights), others in [(rows, (3, 5)), (columns, (2, 4))]
    ]
    terms = weighted_neighbours(x, array.expand_dims(images, range(1, 5)), taps)
    if choice("mode", mode, ("avg", "max")) == "avg":
        total = terms.sum((0, 1, 5, 6))
        return array.moveaxis(total / math.maximum(row_count * column_count, 1)[..., None], -1, 1)
    row, column = (array.arange(array.size(terms, axis)) for axis in (5, 6))
    is_taken = (row[:, None] < row_count) & (column < column_count)
    peaks = array.where(is_taken[:, None, None, :, :, None], terms.max((0, 1)), -np.inf)
    return array.moveaxis(
        array.where((row_count * column_count > 0)[..., None], peaks.max((3, 4)), 0), -1, 1
    )


@converter("MaxRoiPool")
def max_roi_pool(
    node: Node, x: V, rois: V, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> V:
    if x.ndim != 4 or len(pooled_shape) != 2:
        raise SameDiffError("only two spatial dims are supported")
    scaled = cast(rois[:, 1:], FLOAT32) * spatial_scale
    corners = math.sign(scaled) * math.floor(abs(scaled) + 0.5)  # halves round away from zero

    def covered(axis: int) -> V:
        """Which pixels along an axis each bin has: [rois, bins, pixels]."""
        start, end = (corners[:, column - axis, None, None] for column in (3, 5))
        bins = pooled_shape[axis - 2]
        # XLA multiplies by the reciprocal, which in float32 would move some edges by a pixel.
        step = cast(cast(math.maximum(end - start + 1, 1), FLOAT64) / bins, FLOAT32)
        edges = step * literal(np.arange(bins + 1)[:, None], FLOAT32)
        pixels = cast(array.arange(array.size(x, axis)), FLOAT32) - start
        return (pixels >= math.floor(edges[:, :-1])) & (pixels < math.ceil(edges[:, 1:]))

    rows, columns = covered(2), covered(3)
    images = array.take(x, cast(rois[:, 0], INT64), 0)
    strips = array.where(columns[:, None, None], images[:, :, :, None], -np.inf).max(4)
    peaks = array.where(rows[:, None, :, :, None], strips[:, :, None], -np.inf).max(3)
    has_pixels = math.any(rows, 2)[:, None, :, None] & math.any(columns, 2)[:, None, None]
    return array.where(has_pixels, peaks, 0)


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
    n, c, *spatial = (array.size(x, a) for a in range(4))
    maps, places = array.size(kernel, 0), int(np.prod(window))
    out = [array.size(offset, axis) for axis in (2, 3)]
    shifts = offset.reshape(n * offset_group, places, 2, *out)
    taps = []
    for axis, within in enumerate(np.indices(window, float).reshape(2, places, 1, 1)):
        starts = cast(array.arange(out[axis]) * strides[axis] - pads[axis], x.dtype)
        position = (
            shifts[:, :, axis] + within * dilations[axis] + array.expand_dims(starts, 1 - axis)
        )
        taps.append(taps_at(position, "bilinear"))
    images = array.arange(n * offset_group)[:, None, None, None]
    grouped = x.reshape(n * offset_group, c // offset_group, *spatial)
    patches = weighted_neighbours(grouped, images, taps).sum((0, 1))
    if mask is not None:
        patches = patches * mask.reshape(n * offset_group, places, *out, 1)
    columns = array.moveaxis(patches, -1, 1).reshape(n, group, c // group * places, out[0] * out[1])
    products = linalg.matmul(kernel.reshape(group, maps // group, c // group * places), columns)
    return add_bias(products.reshape(n, maps, *out), bias, 1)
