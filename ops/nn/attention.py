"""Scaled dot-product attention."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, Shape, as_variable, cast, promote
from samediff.graph.types import (
    BOOL,
    as_int,
    at_least_float32,
    concrete,
    is_misaligned,
    may_broadcast_to,
    unify,
)
from samediff.ops.array import expand_dims
from samediff.ops.linear import KeepsDType

__all__ = ["dot_product_attention"]

_LOWEST_BIAS = -3e4


class Attention(KeepsDType):
    """softmax(scale q kᵀ + mask) v, per head. The optional mask is added, or says what is kept."""

    op_name = "attention"
    precision = "low"
    scale: float
    causal: bool = False
    cudnn: bool = False  # set by the compiler

    def lower(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        if self.cudnn:
            return self._lower_to_cudnn(q, k, v, mask)
        (batch, length, heads, _), groups = q.shape, k.shape[2]
        wide = at_least_float32(q.dtype)
        # With the heads in front, XLA need not transpose the scores, the largest of these arrays.
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        keys, group_rows = k.shape[2], (batch, groups, heads // groups * length)
        scores = jnp.matmul(q.reshape(*group_rows, q.shape[3]), k.mT, preferred_element_type=wide)
        scores = scores.reshape(batch, heads, length, keys) * self.scale
        if mask is not None:
            scores = (
                jnp.where(mask, scores, -jnp.inf)
                if mask.dtype == BOOL
                else scores + mask.astype(wide)
            )
        if self.causal:
            scores = jnp.where(jnp.tri(length, keys, dtype=bool), scores, -jnp.inf)
        peak = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=np.finfo(wide).min))
        # XLA may fuse the scale into the subtraction, which for huge scores then misses 0 by far.
        gaps = scores - peak
        powers = jnp.exp(gaps - jax.lax.stop_gradient(jnp.where(scores == peak, gaps, 0)))
        total = powers.sum(-1, keepdims=True)
        weights = (powers / jnp.where(total == 0, 1, total)).astype(v.dtype)
        attended = weights.reshape(*group_rows, keys) @ v
        return attended.reshape(batch, heads, length, v.shape[3]).swapaxes(1, 2)

    def fits_cudnn(self) -> bool:
        """Whether cuDNN's flash attention takes these types."""
        q, k, v = (concrete(arg.shape) for arg in self.args[:3])
        has_plain_heads = q[3] == v[3] and q[3] % 8 == 0 and q[3] <= 128
        has_plain_lengths = q[1] % 2 == k[1] % 2 == 0 and not (self.causal and q[1] != k[1])
        is_half = self.args[0].dtype.itemsize == 2
        return is_half and has_plain_heads and has_plain_lengths and 0 not in q + k

    def _lower_to_cudnn(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None
    ) -> jax.Array:
        attend = functools.partial(
            jax.nn.dot_product_attention,
            q,
            k,
            v,
            scale=self.scale,
            is_causal=self.causal,
            implementation="cudnn",
        )
        if mask is None:
            return attend()
        bias = jnp.where(mask, 0, -jnp.inf) if mask.dtype == BOOL else jax.lax.stop_gradient(mask)
        bias = jnp.broadcast_to(bias.astype("float32"), (*bias.shape[:2], q.shape[1], k.shape[1]))
        if self.causal:
            bias = jnp.where(jnp.tri(q.shape[1], dtype=bool), bias, -jnp.inf)
        # The bias must fit in 16 bits, and shifting a row leaves its softmax alone.
        peak = bias.max(-1, keepdims=True)
        is_blind = peak == -jnp.inf
        bias = jnp.maximum(jnp.where(is_blind, 0, bias - peak), _LOWEST_BIAS).astype(q.dtype)
        return jnp.where(is_blind.swapaxes(1, 2), 0, attend(bias=bias))

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        q, k, v, *mask = input_shapes
        if not len(q) == len(k) == len(v) == 4:
            raise SameDiffError("query, key and value must be [batch, length, heads, size]")
        (batch,), (keys, groups) = unify(q[:1], k[:1], v[:1]), unify(k[1:3], v[1:3])
        unify(q[3:], k[3:])
        if isinstance(q[2], int) and isinstance(groups, int) and (not groups or q[2] % groups):
            raise SameDiffError(f"{groups} key heads do not divide the {q[2]} query heads")
        if mask and not may_broadcast_to(mask[0], (batch, q[2], q[1], keys)):
            raise SameDiffError(f"the mask must broadcast to {(batch, q[2], q[1], keys)}")
        return [(batch, q[1], q[2], v[3])]


def dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> SDVariable:
    """Attention of query [B, T, H, D] over key [B, S, G, D] and value [B, S, G, E]: [B, T, H, E].

    G divides H; fewer key heads than query heads is grouped-query attention. `mask` broadcasts to
    [B, H, T, S]: floats are added to the scores, and booleans say which keys count. With `causal`,
    query t sees keys 0 to t. A query that sees no key gives zeros. `scale` defaults to 1/sqrt(D).
    """
    inputs = promote(query, key, value, to_float=True)
    if mask is not None:
        given = as_variable(mask)
        given = given if given.dtype.kind in "fV" else cast(given, BOOL)
        q, k = (x.shape for x in inputs[:2])
        if len(q) == len(k) == 4 and is_misaligned(given.shape, scores := (q[0], q[2], q[1], k[1])):
            raise SameDiffError(
                f"The mask {given} would meet the last dims of the scores, {scores}. Give it those "
                "axes: for padding, mask[:, None, None, :]."
            )
        inputs.append(expand_dims(given, range(4 - given.ndim)))
    if scale is None:
        scale = 1 / math.sqrt(as_int(inputs[0].shape[-1], "With no scale given, the head size", 1))
    return Attention.of(*inputs, scale=float(scale), causal=bool(causal))
