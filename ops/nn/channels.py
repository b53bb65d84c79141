"""Batch norm in training, as one op, so that its gradient takes two sums instead of four."""

from collections.abc import Sequence

import jax

from samediff.graph import Gradients, SDVariable, cast
from samediff.ops.array import size
from samediff.ops.math import rsqrt
from samediff.ops.nn.normalization import Normalize


class NormalizeChannels(Normalize):
    """`Normalize`, then a scale and an offset that are shaped and typed like the mean."""

    op_name = "normalize_channels"
    promotion = None  # type: ignore[assignment]

    def lower(self, x: jax.Array, scale: jax.Array, offset: jax.Array) -> Sequence[jax.Array]:  # type: ignore[override]
        _, mean, variance = super().lower(x)
        factor = scale * jax.lax.rsqrt(variance + self.epsilon)
        return ((x.astype(mean.dtype) - mean) * factor + offset).astype(x.dtype), mean, variance

    def do_diff(self, gradients: Sequence[SDVariable]) -> Gradients:
        return self.pull_back(gradients, [True] * 3)

    def pull_back(self, gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
        (x, scale, _), (_, mean, variance), g = self.args, self.outputs, gradients[0]
        has_more = any(each is not None for each in gradients[1:])
        (through_statistics,) = (
            super().pull_back([None, *gradients[1:]], wanted) if has_more else [None]
        )
        if g is None:
            return [through_statistics, None, None]
        g, centered = cast(g, mean.dtype), cast(x, mean.dtype) - mean
        count, inverse = cast(size(x, self.axes), mean.dtype), rsqrt(variance + self.epsilon)
        for_offset = g.sum(self.axes, True)
        for_scale = (g * centered).sum(self.axes, True) * inverse
        level = g - for_offset / count - centered * (for_scale * inverse / count)
        for_x = cast(scale * inverse * level, x.dtype)
        return [
            for_x if through_statistics is None else for_x + through_statistics,
            for_scale,
            for_offset,
        ]
