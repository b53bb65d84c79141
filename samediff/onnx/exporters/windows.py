"""Convolution and pooling. Our padding modes become explicit widths, which every runtime has."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from samediff.graph import SDVariable, literal
from samediff.graph.types import FLOATS, concrete, value_range
from samediff.importing.values import Count, at_least_zero, is_number
from samediff.onnx.writer import Value, Writer, exporter
from samediff.ops import array
from samediff.ops.array.sizes import as_sizes, dims_of
from samediff.ops.cnn.windows import Windowed

V = SDVariable


class _Margin(NamedTuple):
    """The padding of one axis, and what more a last window that overhangs needs."""

    before: Count
    after: Count
    overhang: Count = 0


def _margins(op: Windowed, x: V, window: Sequence[int]) -> list[_Margin]:
    def margin(axis: int, size: Count) -> _Margin:
        if isinstance(size, int):
            place = op.place(axis, size, window[axis])
            return _Margin(place.before, place.after, max(place.overhang, 0))
        stride = op.stride[axis]
        mode = op.padding_mode
        reach = op.dilation[axis] * (window[axis] - 1)
        if mode.startswith("same"):
            total = reach if stride == 1 else at_least_zero(reach - (size - 1) % stride)
            before = total // 2 if mode == "same_upper" else total - total // 2
            return _Margin(before, total - before)
        before, after = op.padding[axis]
        return _Margin(
            before,
            before if mode.startswith("caffe") else after,
            (stride - 1) * mode.endswith("up"),
        )

    return [margin(*each) for each in enumerate(dims_of(x)[2:])]


def _widths(margins: Sequence[_Margin]) -> list[Count]:
    return [*(each.before for each in margins), *(each.after + each.overhang for each in margins)]


def _padded(w: Writer, x: Value, widths: Sequence[Count], fill: V) -> str:
    # Naming the axes keeps onnxruntime 1.30 from fusing this into a pool that it then refuses.
    return w.add("Pad", x, as_sizes(widths), fill, as_sizes(range(2, 2 + len(widths) // 2)))


def _strides(op: Windowed) -> dict[str, Any]:
    return {"strides": op.stride, "dilations": op.dilation}


@exporter("conv")
def conv(w: Writer, op: Any, x: V, kernel: V) -> Value:
    widths = _widths(_margins(op, x, concrete(kernel.shape[2:])))
    if all(isinstance(width, int) for width in widths):
        return w.add("Conv", x, kernel, group=op.groups, pads=widths, **_strides(op))
    return w.add(
        "Conv", _padded(w, x, widths, literal(0, x.dtype)), kernel, group=op.groups, **_strides(op)
    )


@exporter("deconv")
def deconv(w: Writer, op: Any, x: V, kernel: V) -> Value:
    window = concrete(kernel.shape[2:])
    crops = [
        op.dilation[axis] * (width - 1) - op.margins(axis, width)[side]
        for side in (0, 1)
        for axis, width in enumerate(window)
    ]
    y = w.add(
        "ConvTranspose", x, kernel, group=op.groups, pads=[max(n, 0) for n in crops], **_strides(op)
    )
    return y if min(crops) >= 0 else _padded(w, y, [max(-n, 0) for n in crops], literal(0, x.dtype))


@exporter("avg_pool", "max_pool")
def pool(w: Writer, op: Any, x: V) -> Value:
    margins, is_max = _margins(op, x, op.window), op.op_name == "max_pool"
    widths, geometry = _widths(margins), {"kernel_shape": op.window, **_strides(op)}
    is_plain = all(
        isinstance(n, int) and n < size for n, size in zip(widths, op.window * 2, strict=True)
    )
    y: Value
    if x.dtype not in FLOATS:  # ONNX pools hardly any integers
        y = _patches(op, x, value_range(x.dtype)[0]).max(range(2, x.ndim))
    elif is_plain and is_max:
        y = w.add("MaxPool", x, pads=widths, **geometry)
    elif is_max:
        lowest = literal(value_range(x.dtype)[0], x.dtype)
        y = w.add("MaxPool", _padded(w, x, widths, lowest), **geometry)
        # Runtimes start from the lowest finite number.
        is_empty = w.add("Equal", y, literal(np.nextafter(x.dtype.type(-np.inf), x.dtype.type(0))))
        y = w.add("Where", is_empty, lowest, y)
    elif is_plain and all(is_number(each.overhang, 0) for each in margins):
        y = w.add(
            "AveragePool", x, pads=widths, count_include_pad=int(op.count_padding), **geometry
        )
    else:  # the mean of the padded input, over the share of each window that counts
        zero, one = literal(0, x.dtype), literal(1, x.dtype)
        counted = _padded(
            w,
            array.ones_like(x[:1, :1]),
            _widths([each._replace(overhang=0) for each in margins]),
            one if op.count_padding else zero,
        )
        counted = _padded(
            w, counted, _widths([_Margin(0, each.overhang) for each in margins]), zero
        )
        share = w.add(
            "Max", w.add("AveragePool", counted, **geometry), one / int(np.prod(op.window))
        )
        y = w.add("Div", w.add("AveragePool", _padded(w, x, widths, zero), **geometry), share)
    if not op.padding_mode.startswith("caffe"):
        return y
    ends = [_caffe_count(op, axis, size, margins[axis]) for axis, size in enumerate(dims_of(x)[2:])]
    return w.add(
        "Slice", y, w.integers([0] * len(ends)), as_sizes(ends), w.integers(range(2, x.ndim))
    )


def _caffe_count(op: Any, axis: int, size: Count, margin: _Margin) -> Count:
    """How many windows are left once a last one that starts in the padding is dropped."""
    if isinstance(size, int):
        return int(op.place(axis, size, op.window[axis]).windows)
    reach, stride = op.dilation[axis] * (op.window[axis] - 1), op.stride[axis]
    last = (size + margin.before + margin.after + margin.overhang - reach - 1) // stride
    return array.where(last * stride >= size + margin.before, last, last + 1)


@exporter("im2col")
def im2col(w: Writer, op: Any, x: V) -> Value:
    return _patches(op, x, 0)


def _patches(op: Any, x: V, fill: float) -> V:
    """[N, C, *window, *places]."""
    margins = _margins(op, x, op.window)
    widths = [(0, 0), (0, 0), *((each.before, each.after + each.overhang) for each in margins)]
    y = array.pad(x, widths, constant_values=fill)
    for axis in reversed(range(len(margins))):
        taps = np.arange(op.window[axis]) * op.dilation[axis]
        starts = array.arange(0, array.size(y, 2 + axis) - int(taps[-1]), op.stride[axis])
        y = array.take(y, starts + taps[:, None], 2 + axis)
    return y.transpose(0, 1, *range(2, y.ndim, 2), *range(3, y.ndim, 2))
