"""Runs depthwise convolutions on a CPU as sums of shifted slices.

XLA's own make one small convolution for each channel there, which took 20 times as long.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from samediff.graph import DynamicCustomOp
from samediff.graph.rewrite import Variables, rewrite
from samediff.graph.types import at_least_float32, concrete
from samediff.graph.vjp import Vjp
from samediff.ops.cnn.convolution import Conv

# Each tap is a term to compile.
_MOST_TAPS = 49


class _SummedConv(Conv, _registered=False):
    op_name = "conv"

    def lower(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        wide = at_least_float32(x.dtype)
        taps = (kernel if self.maps_last else jnp.moveaxis(kernel, 0, -1))[..., 0, :].astype(wide)
        *window, maps = taps.shape
        places = self.placements(x.shape, window)
        widths = [(*pair, 0) for pair in ((0, 0), *(p.widths for p in places), (0, 0))]
        padded = jax.lax.pad(x.astype(wide), jnp.zeros((), wide), widths)
        padded = jnp.repeat(padded, maps // self.groups, -1)
        spans = [(p.windows - 1) * s + 1 for p, s in zip(places, self.stride, strict=True)]

        def term(tap: tuple[int, ...]) -> jax.Array:
            starts = np.multiply(tap, self.dilation)
            corners = (0, *starts, 0), (len(x), *(starts + spans), maps)
            return jax.lax.slice(padded, *corners, (1, *self.stride, 1)) * taps[tap]

        first, *others = map(term, np.ndindex(*window))
        return sum(others, first).astype(x.dtype)


def depthwise_sums(outputs: Variables) -> Variables:
    """Replaces each one that has its channels last, and its gradient."""

    def replace(op: DynamicCustomOp) -> Variables | None:
        conv = op.forward if isinstance(op, Vjp) else op
        if type(conv) is not Conv or not conv.channels_last or conv.maps_last:
            return None
        x, kernel, *gradient = op.args
        _, *window, per_group = concrete(kernel.shape)
        is_empty = 0 in (*x.shape, *conv.outputs[0].shape)
        if conv.groups == 1 or per_group > 1 or math.prod(window) > _MOST_TAPS or is_empty:
            return None
        summed = _SummedConv.node(x, kernel, **conv.attributes)
        results = summed.do_diff(gradient) if gradient else summed.outputs
        return [y for y in results if y is not None]

    return rewrite(outputs, replace)
