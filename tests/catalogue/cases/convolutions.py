import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from samediff.testing import RandomArray
from tests.catalogue.kit import case, floats, in_torch, one_of, public, sizes

MODES = (
    "explicit_round_down", "explicit_round_up", "same_upper", "same_lower", "caffe_round_down",
    "caffe_round_up",
)  # fmt: skip


class Layout(NamedTuple):
    size: tuple
    window: tuple
    keywords: dict


@st.composite
def layouts(draw, ranks=(2, 1, 1, 2, 3), modes=MODES):
    rank = draw(one_of(*ranks))

    def each(*values):
        return tuple(draw(one_of(*values)) for _ in range(rank))

    window, dilation = each(2, 1, 3) if rank < 3 else each(2, 1), each(1, 1, 2)
    extents = (1 + d * (w - 1) for w, d in zip(window, dilation, strict=True))
    size = tuple(extent + draw(one_of(2, 0, 1, 3)) for extent in extents)
    padding = tuple(zip(each(1, 0, 2), each(0, 1), strict=True))
    keywords = {"stride": each(2, 1, 3), "dilation": dilation, "padding": padding}
    return Layout(size, window, {**keywords, "padding_mode": draw(one_of(*modes))})


def places(size, window, stride, dilation, padding, mode, pooling):
    """Along one axis, the input position of each [tap, window], and the padded range."""
    extent, (pre, post) = 1 + dilation * (window - 1), padding
    if mode.startswith("same"):
        count = math.ceil(size / stride)
        total = max(0, (count - 1) * stride + extent - size)
        pre, post = (total // 2, math.ceil(total / 2))[:: 1 if mode == "same_upper" else -1]
    else:
        post = pre if mode.startswith("caffe") else post
        rounded = math.ceil if mode.endswith("up") else math.floor
        count = rounded((size + pre + post - extent) / stride) + 1
        if pooling and mode.startswith("caffe") and (count - 1) * stride >= size + pre:
            count -= 1
    return np.add.outer(np.arange(window) * dilation, np.arange(count) * stride - pre), (
        -pre,
        size + post,
    )


def windows(x, window, stride, dilation, padding, padding_mode, fill=0, beyond=None, pooling=False):
    """[N, C, *window, *output], with `fill` in the padding and `beyond` past it."""
    beyond, rank = fill if beyond is None else beyond, len(window)
    per_axis = zip(x.shape[2:], window, stride, dilation, padding, strict=True)
    found = [places(*each, padding_mode, pooling) for each in per_axis]
    result = np.empty((*x.shape[:2], *window, *(at.shape[1] for at, _ in found)), x.dtype)
    for index in np.ndindex(result.shape[2:]):
        point = [at[index[a], index[rank + a]] for a, (at, _) in enumerate(found)]
        if all(0 <= p < n for p, n in zip(point, x.shape[2:], strict=True)):
            result[:, :, *index] = x[:, :, *point]
        else:
            in_padding = all(p < end for p, (_, (_, end)) in zip(point, found, strict=True))
            result[:, :, *index] = fill if in_padding else beyond
    return result


def flat_windows(x, window, **keywords):
    found = windows(x, window, **keywords)
    return found.reshape(*x.shape[:2], math.prod(window), *found.shape[x.ndim :])


def correlation(x, kernel, bias=None, groups=1, **keywords):
    columns = np.split(flat_windows(x, kernel.shape[2:], **keywords), groups, 1)
    kernels = np.split(kernel.reshape(*kernel.shape[:2], -1), groups)
    pairs = zip(columns, kernels, strict=True)
    y = np.concatenate([np.einsum("ncw...,kcw->nk...", *pair) for pair in pairs], 1)
    return y if bias is None else y + bias.reshape(-1, *[1] * (x.ndim - 2))


def image(draw, layout, channels=None, **options):
    return RandomArray(
        (draw(one_of(2, 1, 2, 1, 0)), channels or draw(one_of(2, 1)), *layout.size), **options
    )


def kernel(*shape):
    return RandomArray(shape, -1, 1, known_axes=range(2, len(shape)))


@st.composite
def convolutions(draw, modes=MODES):
    layout, groups = draw(layouts(modes=modes)), draw(one_of(1, 2, 3))
    inner, maps = draw(one_of(2, 1)), groups * draw(one_of(2, 1))
    x, bias = image(draw, layout, groups * inner), draw(one_of(RandomArray((maps,)), None))
    weights = {"kernel": kernel(maps, inner, *layout.window), "bias": bias}
    return {"x": x, **weights, "groups": groups, **layout.keywords}


for mode in MODES:
    case(f"cnn.conv-{mode}", correlation, convolutions([mode]))


def depthwise(x, kernel, **keywords):
    return correlation(x, kernel, groups=x.shape[1], **keywords)


def separable(x, depthwise, pointwise, **keywords):
    maps = correlation(x, depthwise, groups=x.shape[1], **keywords)
    return np.einsum("nc...,kc->nk...", maps, pointwise.reshape(pointwise.shape[:2]))


@case("cnn.depthwise_conv", depthwise)
def _(draw):
    layout = draw(layouts())
    x = image(draw, layout, known_axes=[1])
    return {
        "x": x,
        "kernel": kernel(x.shape[1] * draw(one_of(2, 1)), 1, *layout.window),
        **layout.keywords,
    }


@case("cnn.separable_conv", separable)
def _(draw):
    layout = draw(layouts())
    x = image(draw, layout, 2, known_axes=[1])
    pointwise = kernel(3, 4, *[1] * len(layout.size))
    return {
        "x": x,
        "depthwise": kernel(4, 1, *layout.window),
        "pointwise": pointwise,
        **layout.keywords,
    }


def transposed(x, kernel, bias, groups, stride, dilation, padding, padding_mode, output_padding):
    function = in_torch(getattr(F, f"conv_transpose{x.ndim - 2}d"))
    y = function(x, kernel, None, stride, 0, 0, groups, dilation)
    for axis, (pre, post) in enumerate(padding, 2):
        full = y.shape[axis] + output_padding
        length = full - pre - (pre if padding_mode.startswith("caffe") else post)
        if padding_mode.startswith("same"):
            length = x.shape[axis] * stride[axis - 2]
            pre = (max(full - length, 0) + (padding_mode == "same_lower")) // 2
        y = np.pad(y, [(0, length * (a == axis)) for a in range(x.ndim)])
        y = y.take(range(pre, pre + length), axis)
    return y + bias.reshape(-1, *[1] * (x.ndim - 2))


@case("cnn.deconv", transposed)
def _(draw):
    layout, groups = draw(layouts()), draw(one_of(2, 1))
    channels, maps = groups * draw(one_of(2, 1)), draw(one_of(3, 1))
    x = image(draw, layout._replace(size=[draw(one_of(5, 6)) for _ in layout.size]), channels)
    weights = {
        "kernel": kernel(channels, maps, *layout.window),
        "bias": RandomArray((groups * maps,)),
    }
    return {
        "x": x,
        **weights,
        "groups": groups,
        "output_padding": draw(one_of(0, 1)),
        **layout.keywords,
    }


@st.composite
def pooled(draw, **extra):
    layout = draw(layouts())
    drawn = {name: draw(strategy) for name, strategy in extra.items()}
    return {"x": image(draw, layout), "window": layout.window, **layout.keywords, **drawn}


def largest(x, **keywords):
    values = flat_windows(x, fill=-np.inf, pooling=True, **keywords)
    numbers = np.broadcast_to(np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:]), x.shape)
    numbers = flat_windows(numbers, fill=-1, pooling=True, **keywords)
    return values.max(2), np.take_along_axis(numbers, values.argmax(2, keepdims=True), 2)[:, :, 0]


def average(x, count_padding, **keywords):
    counted = flat_windows(np.ones_like(x), fill=count_padding, beyond=0, pooling=True, **keywords)
    return flat_windows(x, pooling=True, **keywords).sum(2) / np.maximum(counted.sum(2), 1)


def distinct(arguments):
    """Inputs that do not tie in 16 bits, where it is open which of them gets the gradient."""

    def ranked(x):
        """Any 250 neighbours differ."""
        order = np.argsort(np.sin(np.arange(251) * (1 + x.sum())))
        return (np.resize(order, x.shape) - 125) / 64

    return arguments.map(lambda a: a | {"x": RandomArray(a["x"].shape, transform=ranked)})


case("cnn.max_pool", lambda **keywords: largest(**keywords)[0], distinct(pooled()))
case("cnn.max_pool_with_argmax", largest, distinct(pooled()))
case("cnn.avg_pool", average, pooled(count_padding=st.booleans()))
case("cnn.im2col", windows, pooled())
case(
    "cnn.global_avg_pool",
    lambda x: x.mean(tuple(range(2, x.ndim))),
    floats(min_rank=3, max_rank=5, least=1),
)


def folded(columns, size, **keywords):
    numbers = np.arange(math.prod(shape := (*columns.shape[:2], *size))).reshape(shape)
    targets = windows(numbers, columns.shape[2 : 2 + len(size)], fill=-1, **keywords)
    total = np.zeros(numbers.size + 1)
    np.add.at(total, targets, columns)
    return total[:-1].reshape(shape)


@case("cnn.col2im", folded)
def _(draw):
    layout = draw(layouts())
    shape = windows(np.zeros(image(draw, layout).shape), layout.window, **layout.keywords).shape
    columns = RandomArray(shape, known_axes=range(2, 2 + len(layout.size)))
    return {"columns": columns, "size": layout.size, **layout.keywords}


def dilated(x, kernel, **keywords):
    found = flat_windows(x, kernel.shape[1:], fill=-np.inf, **keywords)
    return (found + kernel.reshape(len(kernel), -1, *[1] * (x.ndim - 2))).max(2)


@case("cnn.dilate", dilated)
def _(draw):
    layout = draw(layouts())
    x = image(draw, layout)
    element = RandomArray((x.shape[1], *layout.window), known_axes=range(1, 4))
    return {"x": x, "kernel": element, **layout.keywords}


def response_norm(x, size, alpha, beta, bias):
    # torch has an even window's odd channel before the centre.
    return torch.flip(F.local_response_norm(torch.flip(x, [1]), size, alpha, beta, bias), [1])


case(
    "cnn.local_response_norm",
    in_torch(response_norm),
    st.tuples(
        floats(min_rank=3, max_rank=4),
        one_of(3, 2, 5, 1),
        one_of(0.5, 1e-4),
        one_of(0.75, 1.0),
        one_of(1.0, 2.0),
    ),
)


def phases(x, block):
    """The sub-images at each offset within a block."""
    return [x[:, :, *map(slice, at, x.shape[2:], block)] for at in np.ndindex(block)]


def to_depth(x, block, mode):
    y = np.stack(phases(x, block), 1 if mode == "dcr" else 2)
    return y.reshape(len(x), y.shape[1] * y.shape[2], *y.shape[3:])


def to_batch(x, block, padding):
    return np.concatenate(phases(np.pad(x, [(0, 0), (0, 0), *padding]), block))


def inverse_of(forward, shape, x, *arguments):
    numbers = forward(np.arange(1, 1 + math.prod(shape)).reshape(shape), *arguments)
    result = np.zeros(1 + math.prod(shape))
    result[numbers] = x
    return result[1:].reshape(shape)


@st.composite
def blocked(draw, padded):
    block = tuple(draw(one_of(2, 3, 1)) for _ in range(draw(one_of(2, 1, 3))))
    padding = tuple(draw(one_of((1, 0), (0, 0), (0, 1))) if padded else (0, 0) for _ in block)
    size = [b * draw(one_of(2, 3)) - sum(p) for b, p in zip(block, padding, strict=True)]
    x = RandomArray((draw(sizes()), draw(one_of(2, 1)), *size))
    return x, block, padding if padded else draw(one_of("dcr", "crd"))


for name, forward in (("depth", to_depth), ("batch", to_batch)):
    case(f"cnn.space_to_{name}", forward, blocked(padded=name == "batch"))

    @case(
        f"cnn.{name}_to_space",
        lambda *args, forward=forward: inverse_of(forward, *args),
        function=lambda sd, shape, *args, name=name: public(f"cnn.{name}_to_space")(sd, *args),
    )
    def _(draw, forward=forward):
        x, *rest = draw(blocked(padded=forward is to_batch))
        return x.shape, RandomArray(forward(np.zeros(x.shape), *rest).shape), *rest


case(
    "cnn.upsample",
    lambda x, block: np.kron(x, np.ones(block)),
    blocked(padded=False).map(lambda args: args[:2]),
)
