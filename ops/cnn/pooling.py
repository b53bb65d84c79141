"""Pooling."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samediff.graph import Operand, SDVariable, Shape, as_float, as_variable
from samediff.graph.types import FLOATS, at_least_float32
from samediff.ops.cnn.windows import (
    Padding,
    PerAxis,
    Windowed,
    per_axis,
    spatial_rank,
    window_attributes,
)
from samediff.ops.linear import Linear

__all__ = ["avg_pool", "global_avg_pool", "max_pool"]


class Pool(Windowed):
    """Combines each window of each channel into one number."""

    drops_padding_windows = True
    window: tuple[int, ...]

    def combine(self, x: jax.Array, padding_value: Any, operation: Callable[..., Any]) -> jax.Array:
        """Reduces the windows of `x`."""
        placements = self.placements(x.shape, self.window)
        widths = [(each.before, each.after + max(each.overhang, 0)) for each in placements]
        result: jax.Array = jax.lax.reduce_window(
            x,
            np.array(padding_value, x.dtype),
            operation,
            self.arrange(1, 1, self.window),
            self.arrange(1, 1, self.stride),
            self.arrange((0, 0), (0, 0), widths),
            window_dilation=self.arrange(1, 1, self.dilation),
        )
        return result[
            self.arrange(slice(None), slice(None), [slice(p.windows) for p in placements])
        ]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        (x,) = input_shapes
        return [self.arrange(x[0], self.channels(x), self.output_dims(x, self.window))]


class MaxPool(Pool):
    """The largest element of each window."""

    op_name, onnx_name, tensorflow_name = "max_pool", "MaxPool", "MaxPool"

    def lower(self, x: jax.Array) -> jax.Array:
        lowest = -np.inf if x.dtype in FLOATS else np.iinfo(x.dtype).min
        if x.dtype.itemsize == 8 or set(self.dilation) != {1}:
            return self._by_slices(x, lowest)
        return self.combine(x, lowest, jax.lax.max)

    def _by_slices(self, x: jax.Array, lowest: float) -> jax.Array:
        """Slower, but JAX cannot differentiate its own pooling with dilation, or twice in 64 bits."""
        placements = self.placements(x.shape, self.window)
        widths = [(each.before, each.after + max(each.overhang, 0)) for each in placements]
        padded = jnp.pad(x, self.arrange((0, 0), (0, 0), widths), constant_values=lowest)

        def tap(offsets: tuple[int, ...]) -> jax.Array:
            steps = zip(offsets, self.dilation, self.stride, placements, strict=True)
            parts = [slice(o * d, o * d + (p.windows - 1) * s + 1, s) for o, d, s, p in steps]
            return padded[self.arrange(slice(None), slice(None), parts)]

        taps = map(tap, np.ndindex(*self.window))
        return functools.reduce(lambda best, x: jnp.where((x > best) | (x != x), x, best), taps)


class AvgPool(Pool, Linear):
    """The mean of each window."""

    op_name, onnx_name, tensorflow_name = "avg_pool", "AveragePool", "AvgPool"
    promotion = "float"
    count_padding: bool = False

    def lower(self, x: jax.Array) -> jax.Array:
        total = self.combine(x.astype(at_least_float32(x.dtype)), 0, jax.lax.add)
        counts = []
        for axis, (size, p) in enumerate(
            zip(self.spatial(x.shape), self.placements(x.shape, self.window), strict=True)
        ):
            starts = np.arange(p.windows) * self.stride[axis] - p.before
            taps = starts[:, None] + np.arange(self.window[axis]) * self.dilation[axis]
            low, high = (-p.before, size + p.after) if self.count_padding else (0, size)
            counts.append(((taps >= low) & (taps < high)).sum(1))
        count = np.maximum(functools.reduce(np.multiply.outer, counts), 1).astype(total.dtype)
        return (total / count.reshape(self.arrange(1, 1, count.shape))).astype(x.dtype)


def _geometry(
    x: SDVariable,
    window: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    mode: str,
    dilation: PerAxis,
) -> dict[str, Any]:
    rank = spatial_rank(x.shape)
    geometry = window_attributes(
        rank, window if stride is None else stride, dilation, padding, mode
    )
    return {"window": per_axis(window, rank, "window"), **geometry}


def max_pool(
    x: Operand,
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    padding_mode: str = "explicit_round_down",
    dilation: PerAxis = 1,
) -> SDVariable:
    """The maximum of each window of [N, C, *spatial]. The stride defaults to the window."""
    x = as_variable(x)
    return MaxPool.of(x, **_geometry(x, window, stride, padding, padding_mode, dilation))


def avg_pool(
    x: Operand,
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    padding_mode: str = "explicit_round_down",
    dilation: PerAxis = 1,
    count_padding: bool = False,
) -> SDVariable:
    """The mean of each window of [N, C, *spatial]; padding counts only with `count_padding`."""
    x = as_float(x)
    geometry = _geometry(x, window, stride, padding, padding_mode, dilation)
    return AvgPool.of(x, count_padding=count_padding, **geometry)


def global_avg_pool(x: Operand) -> SDVariable:
    """The mean of each channel: [N, C, *spatial] to [N, C]."""
    x = as_float(x)
    return x.mean(range(2, 2 + spatial_rank(x.shape)))
