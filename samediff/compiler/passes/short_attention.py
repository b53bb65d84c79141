"""Serves small attention with a kernel of our own.

cuDNN's takes three launches, as it wants the merged projections split and a counter cleared. On a
short sequence those take longer than the attention does.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from samediff.compiler import pallas_attention
from samediff.compiler.passes.patterns import differentiated_inputs
from samediff.graph import DynamicCustomOp, SDVariable, Shape
from samediff.graph.rewrite import Variables, transform, with_args
from samediff.graph.types import BOOL, concrete
from samediff.ops.array import reshape
from samediff.ops.array.joining import Split
from samediff.ops.array.shapes import Reshape
from samediff.ops.linear import KeepsDType
from samediff.ops.nn.attention import Attention

_HEAD_SIZES = (16, 32, 64, 128)
_MOST_KEYS, _MOST_QUERIES = 256, 1024  # the queries of a whole batch


class ShortAttention(KeepsDType, _registered=False):
    """`Attention` on the heads of its first three inputs that start at `first_heads`."""

    op_name = "short_attention"
    first_heads: tuple[int, ...]
    heads: int
    key_heads: int
    scale: float
    causal: bool

    def lower(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        if mask is not None:
            mask = (jnp.where(mask, 0, -jnp.inf) if mask.dtype == BOOL else mask).astype("float32")
        return pallas_attention.attend((q, k, v), mask, **self.attributes)

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        batch, queries, _, size = input_shapes[0]
        return [(batch, queries, self.heads, size)]


def short_attention(outputs: Variables) -> Variables:
    """Replaces each small 16-bit attention that is not differentiated."""
    differentiated = differentiated_inputs(outputs)

    def replace(old: DynamicCustomOp, args: Variables) -> Variables:
        op = with_args(old, args)
        if not isinstance(op, Attention) or old.args in differentiated or not _suits(op):
            return op.outputs
        sources, first_heads = zip(*map(_before_split, args[:3]), strict=True)
        return ShortAttention.node(
            *sources,
            *args[3:],
            first_heads=first_heads,
            heads=args[0].shape[2],
            key_heads=args[1].shape[2],
            scale=op.scale,
            causal=op.causal,
        ).outputs

    return transform(outputs, replace)


def _suits(op: Attention) -> bool:
    q, k, v = (concrete(arg.shape) for arg in op.args[:3])
    is_small = 0 < q[0] * q[1] <= _MOST_QUERIES and 0 < k[1] <= _MOST_KEYS and q[2] > 0
    has_plain_heads = op.args[0].dtype.itemsize == 2 and q[3] == v[3] and q[3] in _HEAD_SIZES
    return is_small and has_plain_heads and pallas_attention.is_available()


def _before_split(x: SDVariable) -> tuple[SDVariable, int]:
    """The heads that those of `x` were split from, and where among them they start."""
    batch, length, heads, size = concrete(x.shape)
    part = x.op.args[0] if isinstance(x.op, Reshape) else x
    split = part.op
    if isinstance(split, Split) and split.axis == part.ndim - 1 and part.shape[-1] == heads * size:
        widths = [concrete(each.shape)[-1] for each in split.outputs]
        if not any(width % size for width in widths):
            whole = reshape(split.args[0], (batch, length, sum(widths) // size, size))
            return whole, sum(widths[: part._index]) // size
    return x, 0
