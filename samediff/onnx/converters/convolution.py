"""Convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any

from samediff.errors import SameDiffError, choice
from samediff.graph import SDVariable
from samediff.graph.types import may_equal
from samediff.importing.values import counts, fixed_dim, fixed_integers
from samediff.onnx.registry import Node, converter
from samediff.ops import array, cnn
from samediff.ops.array.indexing import positions
from samediff.ops.array.sizes import dims_of

V = SDVariable
Ints = Sequence[int]


def _geometry(
    x: V, auto_pad: str, dilations: Ints, pads: Ints, strides: Ints, ceil_mode: int = 0
) -> dict[str, Any]:
    """ONNX's attributes as the keywords of our windowed ops."""
    mode = choice("auto_pad", auto_pad or "notset", ("notset", "valid", "same_upper", "same_lower"))
    rank = x.ndim - 2
    if mode != "notset" or not pads:
        pads = [0] * 2 * rank
    if len(pads) != 2 * rank:
        raise SameDiffError(f"{rank} spatial dims need {2 * rank} pads, not {len(pads)}")
    if not mode.startswith("same"):
        mode = "explicit_round_up" if ceil_mode else "explicit_round_down"
    padding = list(zip(pads[:rank], pads[rank:], strict=True))
    return {
        "stride": strides or 1,
        "dilation": dilations or 1,
        "padding": padding,
        "padding_mode": mode,
    }


def _check_window(kernel: V, kernel_shape: Ints) -> None:
    if kernel_shape and not may_equal(kernel.shape[2:], tuple(kernel_shape)):
        raise SameDiffError(f"its kernel_shape is {kernel_shape}, but its kernel is {kernel}")


@converter("Conv")
def conv(
    node: Node, x: V, kernel: V, bias: V | None = None, *, auto_pad: str = "", dilations: Ints = (),
    group: int = 1, kernel_shape: Ints = (), pads: Ints = (), strides: Ints = (),
) -> V:  # fmt: skip
    _check_window(kernel, kernel_shape)
    return cnn.conv(
        x, kernel, bias, groups=group, **_geometry(x, auto_pad, dilations, pads, strides)
    )


@converter("ConvTranspose")
def deconv(
    node: Node, x: V, kernel: V, bias: V | None = None, *, auto_pad: str = "", dilations: Ints = (),
    group: int = 1, kernel_shape: Ints = (), output_padding: Ints = (), output_shape: Ints = (),
    pads: Ints = (), strides: Ints = (),
) -> V:  # fmt: skip
    _check_window(kernel, kernel_shape)
    geometry, rank = _geometry(x, auto_pad, dilations, pads, strides), x.ndim - 2
    extra = list(output_padding or [0] * rank)
    for axis, wanted in enumerate(output_shape[-rank:]):
        stride, dilation = (each[axis] if each else 1 for each in (strides, dilations))
        reach = dilation * (fixed_dim(kernel, 2 + axis) - 1)
        surplus = stride * (fixed_dim(x, 2 + axis) - 1) + extra[axis] + reach + 1 - wanted
        total, extra[axis] = max(surplus, 0), extra[axis] + max(-surplus, 0)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        geometry["padding"][axis] = (before, total - before)
        geometry["padding_mode"] = "explicit_round_down"
    return cnn.deconv(x, kernel, bias, groups=group, output_padding=extra, **geometry)


def _inside(y: V, x: V, geometry: dict[str, Any]) -> V:
    """`y` without a last window that rounding up starts in the padding after `x`."""
    if geometry["padding_mode"] != "explicit_round_up":
        return y
    strides = [1] * (x.ndim - 2) if geometry["stride"] == 1 else geometry["stride"]
    triples = zip(dims_of(x)[2:], geometry["padding"], strides, strict=True)
    return y[
        (..., *(slice((size + before - 1) // stride + 1) for size, (before, _), stride in triples))
    ]


@converter("AveragePool")
def average_pool(
    node: Node, x: V, *, kernel_shape: Ints, auto_pad: str = "", ceil_mode: int = 0,
    count_include_pad: int = 0, dilations: Ints = (), pads: Ints = (), strides: Ints = (),
) -> V:  # fmt: skip
    geometry = _geometry(x, auto_pad, dilations, pads, strides, ceil_mode)
    return _inside(
        cnn.avg_pool(x, kernel_shape, count_padding=bool(count_include_pad), **geometry),
        x,
        geometry,
    )


@converter("LpPool")
def norm_pool(
    node: Node, x: V, *, kernel_shape: Ints, auto_pad: str = "", ceil_mode: int = 0,
    dilations: Ints = (), p: int = 2, pads: Ints = (), strides: Ints = (),
) -> V:  # fmt: skip
    geometry = _geometry(x, auto_pad, dilations, pads, strides, ceil_mode)
    sums = cnn.im2col(abs(x) ** p, kernel_shape, **geometry).sum(range(2, x.ndim))
    return _inside(sums ** (1 / p), x, geometry)


@converter("MaxPool")
def max_pool(
    node: Node, x: V, *, kernel_shape: Ints, auto_pad: str = "", ceil_mode: int = 0,
    dilations: Ints = (), pads: Ints = (), storage_order: int = 0, strides: Ints = (),
) -> Sequence[V]:  # fmt: skip
    geometry = _geometry(x, auto_pad, dilations, pads, strides, ceil_mode)
    if not any(node.outputs[1:]):
        return [_inside(cnn.max_pool(x, kernel_shape, **geometry), x, geometry)]
    y, places = (
        _inside(each, x, geometry) for each in cnn.max_pool_with_argmax(x, kernel_shape, **geometry)
    )
    area = array.size(x, range(2, x.ndim))
    if storage_order:  # column-major within each channel
        places = array.take(array.arange(area).reshape(dims_of(x)[:1:-1]).T, places)
    return y, (positions(y, 0) * array.size(x, 1) + positions(y, 1)) * area + places


@converter("MaxUnpool")
def max_unpool(
    node: Node,
    x: V,
    indices: V,
    output_shape: V | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> V:
    dims = dims_of(x)
    for axis, window in enumerate(kernel_shape):
        stride, padding = strides[axis] if strides else 1, sum(pads[axis :: x.ndim - 2])
        dims[2 + axis] = (dims[2 + axis] - 1) * stride + window - padding
    dims = dims if output_shape is None else counts(output_shape)
    blank = array.flatten(array.zeros(dims, x.dtype))
    return array.scatter(blank, array.flatten(indices), array.flatten(x)).reshape(dims)


@converter("GlobalAveragePool")
def global_average_pool(node: Node, x: V) -> V:
    return x.mean(range(2, x.ndim), keepdims=True)


@converter("GlobalMaxPool")
def global_max_pool(node: Node, x: V) -> V:
    return x.max(range(2, x.ndim), keepdims=True)


@converter("GlobalLpPool")
def global_norm_pool(node: Node, x: V, *, p: int = 2) -> V:
    return (abs(x) ** p).sum(range(2, x.ndim), keepdims=True) ** (1 / p)


@converter("Col2Im")
def col2im(
    node: Node,
    x: V,
    image: V,
    block: V,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> V:
    sizes, window = counts(image), fixed_integers(block, "its block shape")
    batch, channels = dims_of(x)[0], dims_of(x)[1] // math.prod(window)
    blank = array.zeros([batch, channels, *sizes], x.dtype)
    geometry = _geometry(blank, "", dilations, pads, strides)
    return cnn.col2im(
        x.reshape(array.shape(cnn.im2col(blank, window, **geometry))), sizes, **geometry
    )
