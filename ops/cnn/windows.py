"""The geometry of a window that slides over the spatial axes, in all six padding modes."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from samediff.errors import SameDiffError, choice
from samediff.graph import Dim, Shape
from samediff.graph.rules import AxisRule, axis_rule, own_labels, unrelated
from samediff.graph.types import as_int, concrete
from samediff.ops.linear import KeepsDType

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]]

PADDING_MODES = (
    "explicit_round_down", "explicit_round_up", "same_upper", "same_lower",
    "caffe_round_down", "caffe_round_up",
)  # fmt: skip


class WindowPlacement(NamedTuple):
    """How the windows lie along one axis."""

    windows: int
    before: int
    after: int
    overhang: int  # how far the last window reaches past the padding

    @property
    def widths(self) -> tuple[int, int]:
        """The padding that makes room for every window."""
        return self.before, self.after + max(self.overhang, 0)


class Windowed(KeepsDType):
    """An op over windows of [N, C, *spatial], or with `channels_last` of [N, *spatial, C]."""

    drops_padding_windows: ClassVar[bool] = False
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    padding_mode: str = "explicit_round_down"
    channels_last: bool = False

    def spatial(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """The entries of a shape that the window slides over."""
        return tuple(shape[1:-1] if self.channels_last else shape[2:])

    def channels(self, shape: Shape) -> Dim:
        """The channel dim of a shape."""
        return shape[-1 if self.channels_last else 1]

    def arrange(self, batch: Any, channels: Any, spatial: Sequence[Any]) -> tuple[Any, ...]:
        """One entry per axis, in this op's layout."""
        return (batch, *spatial, channels) if self.channels_last else (batch, channels, *spatial)

    def place(self, axis: int, size: int, window: int) -> WindowPlacement:
        """The windows along one spatial axis."""
        stride, mode = self.stride[axis], self.padding_mode
        extent = 1 + self.dilation[axis] * (window - 1)
        if mode.startswith("same"):
            count = -(-size // stride)
            total = max(0, (count - 1) * stride + extent - size)
            before = total // 2 if mode == "same_upper" else total - total // 2
            return WindowPlacement(count, before, total - before, 0)
        before, after = self.padding[axis]
        after = before if mode.startswith("caffe") else after
        slack = size + before + after - extent
        count = 1 + (-(-slack // stride) if mode.endswith("up") else slack // stride)
        if mode.startswith("caffe") and self.drops_padding_windows:
            count -= (count - 1) * stride >= size + before
        if count < 1:
            raise SameDiffError(
                f"a window that spans {extent} does not fit in spatial axis {axis}, of size {size} "
                f"with padding {before} and {after}. Pad more, or use a same_* padding_mode"
            )
        return WindowPlacement(count, before, after, (count - 1) * stride - slack)

    def placements(self, shape: Sequence[int], window: Sequence[int]) -> list[WindowPlacement]:
        """The windows along each spatial axis of an input."""
        pairs = enumerate(zip(self.spatial(shape), window, strict=True))
        return [self.place(axis, size, width) for axis, (size, width) in pairs]

    def mixing(self, shape: Shape, window: Shape) -> list[int]:
        """The axes along which a result reads other places than its own."""
        pairs = enumerate(zip(self.spatial(range(len(shape))), concrete(window), strict=True))
        return [
            axis
            for i, (axis, width) in pairs
            if (width, self.stride[i], self.place(i, 10**9, width).widths) != (1, 1, (0, 0))
        ]

    def taps(self, x: jax.Array, window: Sequence[int], fill: float) -> Iterator[jax.Array]:
        """For each place in the window, the elements of `x` that it meets as the window slides."""
        placements, whole = self.placements(x.shape, window), slice(None)
        widths = self.arrange((0, 0), (0, 0), [each.widths for each in placements])
        padded = jnp.pad(x, widths, constant_values=np.array(fill, x.dtype))
        for offsets in np.ndindex(*window):
            steps = zip(offsets, self.dilation, self.stride, placements, strict=True)
            parts = [slice(o * d, o * d + p.windows * s, s) for o, d, s, p in steps]
            yield padded[self.arrange(whole, whole, parts)]

    def output_dims(self, shape: Shape, window: Shape) -> list[Dim]:
        """The spatial dims of the output."""
        dims: list[Dim] = []
        for axis, (size, width) in enumerate(
            zip(self.spatial(shape), concrete(window, "The window"), strict=True)
        ):
            if isinstance(size, int):
                dims.append(self.place(axis, size, width).windows)
            else:
                large = 10**9
                keeps_size = self.place(axis, large, width).windows == large
                dims.append(size if keeps_size else None)
        return dims


@axis_rule.register
def _windowed_axes(op: Windowed) -> AxisRule:
    """The batch passes through, and with no kernel so do the channels."""
    kept = [0] if op.args[1:] or op.channels_last else [0, 1]
    outputs = [[*kept, *own_labels("result", y.ndim - len(kept))] for y in op.outputs]
    return AxisRule([range(op.args[0].ndim), *unrelated(op.args[1:])], outputs)


def per_axis(value: PerAxis, rank: int, what: str, minimum: int = 1) -> tuple[int, ...]:
    """One integer per spatial axis, from one for all or one each."""
    values = value if isinstance(value, Sequence) else [value] * rank
    if len(values) != rank:
        raise SameDiffError(f"The {what} must be one number or {rank}, but is {value}.")
    return tuple(as_int(each, f"The {what}", minimum) for each in values)


def spatial_rank(shape: Shape) -> int:
    """How many spatial axes an input has."""
    if not 3 <= len(shape) <= 5:
        raise SameDiffError(f"Expected [batch, channels] and 1 to 3 spatial dims, but got {shape}.")
    return len(shape) - 2


def padding_pairs(padding: Padding, rank: int) -> list[tuple[int, int]]:
    """One (pre, post) pair per spatial axis."""
    if isinstance(padding, str):
        raise SameDiffError(
            f"The padding is numbers, not {padding!r}. To keep the size, pass "
            "padding_mode='same_upper'."
        )
    entries = padding if isinstance(padding, Sequence) else [padding] * rank
    if rank == 1 and len(entries) == 2 and not isinstance(entries[0], Sequence):
        entries = [entries]  # type: ignore[list-item]
    pairs = [entry if isinstance(entry, Sequence) else (entry, entry) for entry in entries]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise SameDiffError(
            f"The padding must be one number, or a number or (pre, post) pair for each of {rank} "
            f"spatial dims, but is {padding}."
        )
    return [(as_int(pre, "Padding", 0), as_int(post, "Padding", 0)) for pre, post in pairs]


def window_attributes(
    rank: int, stride: PerAxis, dilation: PerAxis, padding: Padding, mode: str
) -> dict[str, Any]:
    """The attributes of a `Windowed` op, from what the user wrote."""
    return {
        "stride": per_axis(stride, rank, "stride"),
        "dilation": per_axis(dilation, rank, "dilation"),
        "padding": padding_pairs(padding, rank),
        "padding_mode": choice("padding_mode", mode, PADDING_MODES),
    }
