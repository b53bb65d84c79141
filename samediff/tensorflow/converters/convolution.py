"""Convolutions and pooling."""

from collections.abc import Sequence
from typing import Any

from samediff.errors import SameDiffError
from samediff.graph import SDVariable
from samediff.importing.values import at_least_zero, fixed_dim, fixed_integers
from samediff.ops import array, cnn
from samediff.ops.array.sizes import dims_of
from samediff.tensorflow.layouts import Layout
from samediff.tensorflow.operands import entries
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable


def _maps_first(kernel: V) -> V:
    """[*window, inputs, outputs] as [outputs, inputs, *window]."""
    return array.transpose(kernel, [kernel.ndim - 1, kernel.ndim - 2, *range(kernel.ndim - 2)])


def _steps(layout: Layout, strides: Sequence[int], dilations: Sequence[int]) -> dict[str, Any]:
    return {
        "stride": layout.spatial(strides, "a stride"),
        "dilation": layout.spatial(dilations, "a dilation") if dilations else 1,
    }


@converter("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def conv(
    node: Node, x: V, kernel: V, *, strides: Sequence[int], padding: str,
    explicit_paddings: Sequence[int] = (), data_format: str = "NHWC", dilations: Sequence[int] = (),
) -> V:  # fmt: skip
    layout = Layout.of(data_format)
    geometry = _steps(layout, strides, dilations) | layout.padding(padding, explicit_paddings)
    if node.op_type.startswith("Depthwise"):
        *window, groups, multiplier = (fixed_dim(kernel, axis) for axis in range(kernel.ndim))
        kernel = array.reshape(kernel, [*window, 1, groups * multiplier])
    else:
        channels = x.shape[-1 if layout.is_last else 1]
        groups = channels // fixed_dim(kernel, -2) if isinstance(channels, int) else 1
    return layout.theirs(cnn.conv(layout.ours(x), _maps_first(kernel), groups=groups, **geometry))


@converter("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def transposed_conv(
    node: Node, shape: V, kernel: V, x: V, *, strides: Sequence[int], padding: str,
    explicit_paddings: Sequence[int] = (), data_format: str = "NHWC", dilations: Sequence[int] = (),
) -> V:  # fmt: skip
    """The whole result, cut or filled up to the shape that it is given."""
    layout, sizes = Layout.of(data_format), entries(shape)
    steps, explicit = _steps(layout, strides, dilations), layout.padding(padding, explicit_paddings)
    channels = fixed_dim(kernel, -2)
    if node.op_type.startswith("Depthwise"):
        groups, kernel = channels, array.reshape(kernel, [*kernel.shape[:-2], 1, -1])
    else:
        wanted = sizes[-1 if layout.is_last else 1] if len(sizes) == x.ndim else channels
        groups = wanted // channels if isinstance(wanted, int) else 1
    y = cnn.deconv(layout.ours(x), _maps_first(kernel), groups=groups, **steps)
    parts, missing = [slice(None)] * 2, [(0, 0)] * 2
    lengths = layout.spatial(sizes) if len(sizes) == x.ndim else sizes
    for i, (whole, length) in enumerate(zip(dims_of(y)[2:], lengths, strict=True)):
        before = explicit["padding"][i][0] if "padding" in explicit else 0
        before = at_least_zero(whole - length) // 2 if padding == "SAME" else before
        missing.append((0, at_least_zero(before + length - whole)))  # type: ignore[arg-type]
        parts.append(slice(before, before + length))
    is_whole = all(isinstance(after, int) and not after for _, after in missing)
    return layout.theirs((y if is_whole else array.pad(y, missing))[tuple(parts)])


@converter("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def pool(
    node: Node, x: V, *, ksize: Sequence[int], strides: Sequence[int], padding: str,
    explicit_paddings: Sequence[int] = (), data_format: str = "NHWC",
) -> V:  # fmt: skip
    layout = Layout.of(data_format)
    function = cnn.max_pool if node.op_type.startswith("Max") else cnn.avg_pool
    if layout.is_last and ksize[-1] > 1 and {*ksize[:-1], *strides[:-1]} == {1}:
        if function is not cnn.max_pool or strides[-1] != ksize[-1]:
            raise SameDiffError("along the channels, only a maximum over whole groups is supported")
        return array.reshape(x, [*dims_of(x)[:-1], -1, ksize[-1]]).max(-1)
    window, stride = layout.spatial(ksize, "a window"), layout.spatial(strides, "a stride")
    return layout.theirs(
        function(layout.ours(x), window, stride, **layout.padding(padding, explicit_paddings))
    )


@converter("MaxPoolV2")
def pool_by_inputs(
    node: Node, x: V, ksize: V, strides: V, *, padding: str, data_format: str = "NHWC"
) -> V:
    window, stride = fixed_integers(ksize, "the window"), fixed_integers(strides, "the strides")
    return pool(node, x, ksize=window, strides=stride, padding=padding, data_format=data_format)
