"""Pooling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samediff.graph import DType, Operand, SDVariable, Shape, as_float, as_variable
from samediff.graph.rules import AxisRule, axis_rule
from samediff.graph.types import INT64, at_least_float32, value_range
from samediff.ops.cnn.windows import (
    Padding,
    PerAxis,
    Windowed,
    per_axis,
    spatial_rank,
    window_attributes,
)
from samediff.ops.linear import Linear

__all__ = ["avg_pool", "global_avg_pool", "max_pool", "max_pool_with_argmax"]


class Pool(Windowed):
    """Combines each window of each channel into one number."""

    drops_padding_windows = True
    window: tuple[int, ...]

    def combine(self, x: jax.Array, padding_value: Any, operation: Callable[..., Any]) -> jax.Array:
        """Reduces the windows of `x`."""
        placements = self.placements(x.shape, self.window)
        widths = [each.widths for each in placements]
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


@axis_rule.register
def _pool_axes(op: Pool) -> AxisRule:
    axes = range(op.args[0].ndim)

    def reordered(places: Sequence[int]) -> dict[str, bool] | None:
        moves_channels_last = tuple(places) == (0, axes[-1], *axes[1:-1])
        return {"channels_last": True} if moves_channels_last and not op.channels_last else None

    mixed = op.mixing(op.args[0].shape, op.window)
    return AxisRule([axes], [axes], mixed, reordered=reordered)


class MaxPool(Pool):
    """The largest element of each window."""

    op_name, onnx_name, tensorflow_name = "max_pool", "MaxPool", "MaxPool"

    def lower(self, x: jax.Array) -> jax.Array:
        if x.dtype.itemsize < 8 and set(self.dilation) == {1}:
            return self.combine(x, _lowest(x), jax.lax.max)
        # Slower, but JAX cannot differentiate its own pooling with dilation, or twice in 64 bits.
        taps = self.taps(x, self.window, _lowest(x))
        return functools.reduce(lambda best, x: jnp.where(_beats(x, best), x, best), taps)


def _lowest(x: jax.Array) -> float:
    return value_range(x.dtype)[0]


def _beats(x: jax.Array, best: jax.Array) -> jax.Array:
    return (x > best) | (x != x)


class ArgMaxPool(Windowed):
    """Where in its flattened channel the first largest element of each window is."""

    op_name = "argmax_pool"
    drops_padding_windows = True
    window: tuple[int, ...]

    def lower(self, x: jax.Array) -> jax.Array:
        places = jnp.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:])
        taps = zip(
            self.taps(x, self.window, _lowest(x)), self.taps(places, self.window, -1), strict=True
        )
        best, found = jnp.array(_lowest(x), x.dtype), jnp.array(-1)
        for value, place in taps:
            wins = _beats(value, best) | (found < 0)
            best, found = jnp.where(wins, value, best), jnp.where(wins, place, found)
        return found

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [INT64]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [(*input_shapes[0][:2], *self.output_dims(input_shapes[0], self.window))]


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
        return jnp.divide(total, count.reshape(self.arrange(1, 1, count.shape))).astype(x.dtype)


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


def max_pool_with_argmax(
    x: Operand,
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    padding_mode: str = "explicit_round_down",
    dilation: PerAxis = 1,
) -> tuple[SDVariable, SDVariable]:
    """`max_pool`, and each maximum's index in its flattened channel (-1 if it is all padding)."""
    x = as_variable(x)
    geometry = _geometry(x, window, stride, padding, padding_mode, dilation)
    return MaxPool.of(x, **geometry), ArgMaxPool.of(x, **geometry)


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
