"""Ops that slide or stretch: a window sees the op's own padding where the real entries end."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.compiler.padding.sizes import (
    CannotPad,
    Size,
    Varying,
    maximum,
    most,
    require,
    variable_of,
)
from samediff.compiler.padding.values import Axis, Padded, along
from samediff.compiler.padding.walk import Walk, padding_rule
from samediff.errors import SameDiffError
from samediff.graph import SDVariable, cast, widened
from samediff.graph.types import at_least_float32, concrete, value_range
from samediff.ops import array, math
from samediff.ops.cnn.convolution import Conv
from samediff.ops.cnn.deconvolution import Deconv
from samediff.ops.cnn.patches import Im2Col
from samediff.ops.cnn.pooling import AvgPool, MaxPool
from samediff.ops.cnn.windows import Windowed, WindowPlacement
from samediff.ops.image.filters import resized_by_products
from samediff.ops.image.resizing import Resize


def _placement(op: Windowed, i: int, size: Size, width: int) -> WindowPlacement:
    """`op.place` for a size that varies."""
    if not isinstance(size, Varying):
        return op.place(i, size, width)

    @functools.cache
    def place(each: int) -> Sequence[int]:
        try:
            return op.place(i, each, width)
        except SameDiffError:
            return -1, op.place(i, 10**9, width).before, 0, 0

    def field(n: int) -> Size:
        compute = np.vectorize(lambda each: place(int(each))[n], [np.int64])
        return size.grid.mapped((op.key, i, width, n), compute, (size,))

    windows, before, after = map(field, range(3))
    require(windows >= 0, f"has a window that does not fit in spatial axis {i}")
    return WindowPlacement(maximum(windows, 0), before, after, 0)


def _slid(
    op: Windowed, x: Padded, window: Sequence[int], fill: Any
) -> tuple[Padded, dict[str, Any], list[WindowPlacement]]:
    """The input and the attributes with which the node gives as many windows as any size has."""
    padding, placements = [], []
    for i, (a, width) in enumerate(zip(op.spatial(range(len(x.axes))), window, strict=True)):
        placements.append(place := _placement(op, i, x.sizes[a], width))
        reach = (max(most(place.windows), 1) - 1) * op.stride[i] + (width - 1) * op.dilation[i] + 1
        if isinstance(place.before, Varying):
            x, before = x.shifted(a, place.before, Axis.of(reach), fill), 0
        else:
            x, before = x.compact([a]).filled(fill, [a]), place.before
        padding.append((before, max(reach - before - x.axes[a].room, 0)))
    return x, {"padding": padding, "padding_mode": "explicit_round_down"}, placements


def _result(
    op: Windowed, y: SDVariable, batch: Axis, channels: Axis, sizes: Sequence[Size]
) -> Padded:
    spatial = list(map(Axis.of, sizes, op.spatial(concrete(y.shape))))
    result = Padded(y, op.arrange(batch, channels, spatial))
    for a, size in zip(op.spatial(range(y.ndim)), sizes, strict=True):
        result = result.resized(a, size)
    return result


def _with_kernel(
    op: Conv | Deconv, inputs: Sequence[Padded]
) -> tuple[Padded, SDVariable, Axis | None]:
    """The input and the kernel, with zeros for padded channels; and then the kernel's maps."""
    x, kernel = inputs
    if not kernel.padded_axes and not x.axes[-1 if op.channels_last else 1].is_padded:
        return x, kernel.array, None
    if op.groups > 1 or op.channels_last or max(kernel.padded_axes, default=0) > 1:
        raise CannotPad("its window, or the channels of its groups, would vary")
    channels = int(isinstance(op, Conv))
    kernel = kernel.arranged(channels, x.axes[1]).filled(0, [channels])
    return x.filled(0, [1]), kernel.array, kernel.axes[1 - channels]


@padding_rule.register
def _convolve(op: Conv, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    x, kernel, maps = _with_kernel(op, inputs)
    x, geometry, places = _slid(op, x, op.spatial(concrete(kernel.shape)), 0)
    y = op.rebuilt([x.array, kernel], **geometry).outputs[0]
    maps = maps or Axis.of(op.channels(y.shape))
    return [_result(op, y, x.axes[0], maps, [p.windows for p in places])]


@padding_rule.register
def _unfold(op: Im2Col, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    x, geometry, places = _slid(op, inputs[0], op.window, 0)
    y = op.rebuilt([x.array], **geometry).outputs[0]
    windows = map(Axis.of, (p.windows for p in places), concrete(y.shape)[-len(places) :])
    return [Padded(y, [*x.axes[:2], *map(Axis.of, op.window), *windows])]


@padding_rule.register
def _resize(op: Resize, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    x, sizes = inputs
    if sizes.is_plain and max(x.padded_axes) < len(x.axes) - sizes.sizes[0]:
        y = op.rebuilt([x.array, sizes.array]).outputs[0]
        return [
            Padded(
                y, [a if a.is_padded else Axis.of(n) for a, n in zip(x.axes, y.shape, strict=True)]
            )
        ]
    image, wanted = op.args
    y = resized_by_products(op, image, wanted, at_least_float32(image.dtype))
    return walk.follow([y], {image: x, wanted: sizes})


@padding_rule.register
def _deconvolve(op: Deconv, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    (x, kernel, maps), spatial, sizes = _with_kernel(op, inputs), range(2, len(inputs[0].axes)), []
    x = x.compact(spatial).filled(0, spatial)
    for i, (size, width) in enumerate(zip(x.sizes[2:], concrete(kernel.shape[2:]), strict=True)):
        reach = (size - 1) * op.stride[i] + 1 + sum(op.margins(i, width))
        reach -= op.dilation[i] * (width - 1)
        require((size > 0) & (reach > 0), f"leaves nothing of spatial axis {i}")
        sizes.append(maximum(reach, 0))
    y = op.rebuilt([x.array, kernel]).outputs[0]
    return [_result(op, y, x.axes[0], maps or Axis.of(y.shape[1]), sizes)]


@padding_rule.register
def _pool(op: MaxPool | AvgPool, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    (whole,), dtype = inputs, op.outputs[0].dtype
    spatial = op.spatial(range(len(whole.axes)))
    channels: Any = op.channels(whole.axes)  # type: ignore[arg-type]
    if set(whole.padded_axes).isdisjoint(spatial):
        y = op.rebuilt([whole.array]).outputs[0]
        return [_result(op, y, whole.axes[0], channels, op.spatial(y.shape))]
    is_mean = isinstance(op, AvgPool)
    x, geometry, places = _slid(op, whole, op.window, 0 if is_mean else value_range(dtype)[0])
    if not is_mean:
        y = op.rebuilt([x.array], **geometry).outputs[0]
    else:  # the mean with zeros, over the share of each window that counts
        y = op.rebuilt([widened(x.array)], **geometry, count_padding=True).outputs[0]
        for i, (a, place) in enumerate(zip(spatial, places, strict=True)):
            low, high = 0, whole.sizes[a]
            if op.attributes["count_padding"]:
                low, high = -place.before, high + place.after
            starts = array.arange(y.shape[a]) * op.stride[i] - variable_of(place.before)
            taps = starts[:, None] + np.arange(op.window[i]) * op.dilation[i]
            count = ((taps >= variable_of(low)) & (taps < variable_of(high))).sum(1)
            y = y * along(op.window[i] / cast(math.maximum(count, 1), y.dtype), a, y.ndim)
    return [_result(op, cast(y, dtype), x.axes[0], channels, [p.windows for p in places])]
