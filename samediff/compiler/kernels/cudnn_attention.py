"""cuDNN's flash attention. A mask costs it more than a flag or lengths do, so it gets the least."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from samediff.compiler.found_attention import extras_of, highest_fill
from samediff.compiler.kernels.cuda.launch import failure_of_a_launch
from samediff.compiler.kernels.front_keys import to_front
from samediff.compiler.kernels.kernel import Kernel, Refusal, Site
from samediff.compiler.kernels.masks import ABSORBING, Blind, Visibility, visibility
from samediff.graph import SDVariable, Shape, literal
from samediff.graph.types import BOOL, concrete
from samediff.ops.nn.attention import Attention

_LOWEST_BIAS = -3e4
# A single query leaves most of the device idle, unless the batch has this many keys in all.
_FEWEST_KEYS_FOR_ONE_QUERY = 32768


def require_matrix_units(op: Attention, site: Site) -> None:
    """Raises unless a 16-bit kernel for Ampere or a later card could take the node."""
    if not site.target.from_ampere:
        raise Refusal("it needs an NVIDIA GPU of compute capability 8.0 or more")
    if (dtype := op.args[0].dtype).itemsize != 2:
        raise Refusal(f"it needs float16 or bfloat16, not {dtype}")
    if "factors" in extras_of(op):
        raise Refusal("the weights are dropped or scaled after the softmax")
    if any(0 in x.shape for x in op.args):
        raise Refusal("the attention is empty")


class CudnnAttention(Kernel, _registered=False):
    """Attention whose fourth input, if it has one, is what `form` says.

    "lengths": how many of the first keys count in each row of the batch.
    "keys": which keys count there. They are moved to the front, so that lengths say it exactly.
    "mask": which keys each query sees.
    "bias": what is added to the scores.
    """

    op_name = "attention"
    implements, title, switch = Attention, "cuDNN", "gpu_kernels"
    differentiable = 3
    scale: float
    form: Literal["flags", "lengths", "keys", "mask", "bias"] = "flags"
    causal: bool = False
    window: int | None = None
    blind: str | None = None  # the name of a `Blind`

    @classmethod
    def replacing(cls, op: Attention, site: Site) -> Self:
        require_matrix_units(op, site)
        (batch, queries, _, size), (_, keys, _, value_size) = (
            concrete(op.args[i].shape) for i in (0, 2)
        )
        largest = 256 if site.target.capability == 9 else 128
        if size != value_size or size % 8 or size > largest:
            raise Refusal(f"it needs one head size, a multiple of 8 up to {largest}")
        if queries == 1 and batch * keys < _FEWEST_KEYS_FOR_ONE_QUERY:
            raise Refusal("XLA is faster for a single query")
        node = functools.partial(cls.node, *op.args[:3], scale=op.scale, site=site)
        if op.causal and queries == keys and len(op.args) == 3:
            return node(causal=True)
        if seen := visibility(op, site.constant):
            inputs, attributes = _least_mask(seen, keys)
            return node(*inputs, **attributes)
        if highest_fill(op) > ABSORBING:
            raise Refusal(f"a select puts {highest_fill(op)} among the scores")
        return node(extras_of(op)["mask"], form="bias", causal=op.causal)

    def description(self) -> str:
        given = {
            "lengths": "key lengths",
            "keys": "key lengths",
            "mask": "a mask",
            "bias": "a bias",
        }
        parts = ["causal"] * self.causal + [f"a window of {self.window}"] * bool(self.window)
        parts += [given[self.form]] if self.form in given else []
        return f"{self.title} ({', '.join(parts) or 'no mask'})"

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [input_shapes[0]]

    def run(self, *arrays: Array) -> Array:
        forms: dict[str, Callable[..., Array]] = {
            "flags": self._attend,
            "lengths": self._with_lengths,
            "keys": self._with_keys,
            "mask": self._with_mask,
            "bias": self._with_bias,
        }
        return forms[self.form](*arrays)

    def _with_lengths(self, q: Array, k: Array, v: Array, lengths: Array) -> Array:
        # cuDNN makes no promise for the gradients of the keys that it skips.
        k, v = (_first(x, lengths) if self.site.gradients else x for x in (k, v))
        return self._attend(q, k, v, lengths=lengths)

    def _with_keys(self, q: Array, k: Array, v: Array, seen: Array) -> Array:
        seen = jnp.broadcast_to(seen[:, 0, 0], k.shape[:2])
        counts = seen.sum(1, dtype=jnp.int32)
        # A row with no key gets all of them. Zeros as its keys or values then give what it should.
        lengths = jnp.where(counts == 0, k.shape[1], counts)
        zeroed = self.blind == Blind.MEAN.name, self.blind == Blind.ZERO.name
        if self._moves_in_place():
            k, v = to_front(k, v, seen, zeroed)
        else:
            order = jnp.argsort(~seen, axis=1, stable=True).astype(jnp.int32)
            pairs = zip((k, v), zeroed, strict=True)
            k, v = (_first(_reordered(x, order), counts if each else lengths) for x, each in pairs)
        return self._attend(q, k, v, lengths=lengths)

    def _moves_in_place(self) -> bool:
        site = self.site
        can_launch = not site.target.emulated and not site.is_mapped and not failure_of_a_launch()
        return site.in_engine and not site.gradients and can_launch

    def _with_mask(self, q: Array, k: Array, v: Array, seen: Array) -> Array:
        if self.blind is None:
            return self._attend(q, k, v, square=seen)
        is_blind = ~seen.any(-1, keepdims=True)
        y = self._attend(q, k, v, square=seen | is_blind)
        if self.blind == Blind.UNMASKED.name:
            return y
        mean = v.mean(1, jnp.float32, keepdims=True).repeat(q.shape[2] // v.shape[2], 2)
        instead = mean.astype(y.dtype) if self.blind == Blind.MEAN.name else 0
        return jnp.where(is_blind.swapaxes(1, 2), instead, y)

    def _with_bias(self, q: Array, k: Array, v: Array, mask: Array) -> Array:
        bias = jax.lax.stop_gradient(mask).astype(jnp.float32)
        if self.causal:
            bias = jnp.where(jnp.tri(q.shape[1], k.shape[1], dtype=bool), bias, -jnp.inf)
        # The bias must fit in 16 bits, and shifting a row leaves its softmax alone.
        peak = bias.max(-1, keepdims=True)
        bias = jnp.maximum(jnp.where(peak == -jnp.inf, 0, bias - peak), _LOWEST_BIAS)
        peak = peak.swapaxes(1, 2)
        y = self._attend(jnp.where(peak <= ABSORBING, 0, q), k, v, square=bias.astype(q.dtype))
        return jnp.where(peak == -jnp.inf, 0, y)

    def _attend(
        self,
        q: Array,
        k: Array,
        v: Array,
        lengths: Array | None = None,
        square: Array | None = None,
    ) -> Array:
        """Calls cuDNN. `square` is a mask or a bias, for each query and key."""
        queries, keys = q.shape[1], k.shape[1]
        is_causal, is_real = self.causal and queries == keys, not self.site.target.emulated
        is_mask = square is not None and square.dtype == BOOL
        if square is not None:
            square = jnp.broadcast_to(square, (*square.shape[:2], queries, keys))
        if self.site.gradients:  # for which JAX wants even lengths
            q, k, v = (_made_even(x, 1) for x in (q, k, v))
            if square is not None:
                square = _made_even(
                    _made_even(square, 3, False if is_mask else _LOWEST_BIAS), 2, is_mask
                )
            elif keys % 2 and lengths is None and not is_causal:
                lengths = jnp.array([keys])
        if lengths is not None:
            lengths = jnp.broadcast_to(lengths.astype(jnp.int32), len(q))
        attention: Callable[..., Array] = jax.nn.dot_product_attention
        y = attention(
            *(x if is_real else x.astype(jnp.float32) for x in (q, k, v)),
            bias=None if is_mask else square,
            mask=square if is_mask else None,
            scale=self.scale,
            is_causal=is_causal,
            key_value_seq_lengths=lengths,
            local_window_size=(self.window - 1, 0) if self.window else None,
            implementation="cudnn" if is_real else "xla",
        )
        return y[:, :queries].astype(q.dtype)


def _least_mask(seen: Visibility, keys: int) -> tuple[list[SDVariable], dict[str, Any]]:
    """The cheapest inputs and attributes that hide the same keys."""
    if seen.blind is None:
        if seen.fixed.all():
            return [], {}
        if width := seen.window():
            return [], {"causal": True, "window": width if width < keys else None}
        counts = seen.fixed.sum(-1, np.int32, keepdims=True)
        if seen.is_by_key and np.array_equal(seen.fixed, np.arange(keys) < counts):
            return [literal(counts.ravel())], {"form": "lengths"}
    blind = seen.blind and seen.blind.name
    if seen.is_by_key:
        return [seen.seen()], {"form": "keys", "blind": blind}
    # The flag saves half the work, but would keep a blind query from seeing every key.
    causal = seen.is_causal and seen.blind is not Blind.UNMASKED
    return [seen.seen()], {"form": "mask", "blind": blind, "causal": causal}


def _made_even(x: Array, axis: int, fill: float = 0) -> Array:
    widths = [(0, x.shape[a] % 2 if a == axis else 0) for a in range(x.ndim)]
    return jnp.pad(x, widths, constant_values=fill)


def _first(x: Array, lengths: Array) -> Array:
    """Keys or values, with zeros past each row's length."""
    return jnp.where(jnp.arange(x.shape[1])[:, None, None] < lengths[:, None, None, None], x, 0)


@jax.custom_vjp
def _reordered(x: Array, order: Array) -> Array:
    """Each row of the batch in another order. Its gradient is a gather too, and not a scatter."""
    rows = jnp.arange(len(x), dtype=order.dtype)[:, None]
    return x.at[rows, order].get(mode="promise_in_bounds", wrap_negative_indices=False)


_reordered.defvjp(
    lambda x, order: (_reordered(x, order), order),
    lambda order, g: (_reordered(g, jnp.argsort(order, axis=1).astype(order.dtype)), None),
)
