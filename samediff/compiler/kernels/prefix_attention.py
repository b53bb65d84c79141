"""Attention over a cache that is mostly empty. On a CPU, reading its keys is most of the work."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from samediff.compiler.found_attention import extras_of
from samediff.compiler.kernels.kernel import Kernel, Refusal, Site
from samediff.graph import SDVariable, Shape
from samediff.graph.attributes import OpSpec
from samediff.graph.context import deriving
from samediff.graph.types import BOOL, concrete
from samediff.ops.array.shapes import Reshape, Transpose
from samediff.ops.nn.attention import Attention

_FEWEST_KEYS, _GROWTH = 128, 4


class PrefixAttention(Kernel, _registered=False):
    """Runs `plain` on the first 128, 512, 2,048, ... keys: the fewest that the mask allows."""

    op_name = "prefix_attention"
    implements, title, switch = Attention, "a prefix of the keys", "prefix_attention"
    only_in_engines = True
    plain: OpSpec
    mask_position: int

    @classmethod
    def replacing(cls, op: Attention, site: Site) -> Self:
        extras = extras_of(op)
        queries, keys = (concrete(x.shape)[1] for x in op.args[:2])
        if not site.target.is_cpu or site.is_mapped:
            raise Refusal("it is for a CPU, outside maps")
        if keys < max(2 * _FEWEST_KEYS, _GROWTH * queries):
            raise Refusal("it is for few queries on many keys")
        if "mask" not in extras or extras["mask"]._static or extras["mask"].shape[-1:] != (keys,):
            raise Refusal("no mask says in each run which keys count")
        return cls.node(
            *op.args, plain=op.spec, mask_position=list(extras).index("mask"), site=site
        )

    def run(self, *arrays: jax.Array) -> jax.Array:
        q, k, v, *extras = arrays
        with deriving(self.sd, self.name, self.location):
            plain = self.plain.op_class.node(*self.args, **self.plain.attributes)
        keys, mask = k.shape[1], extras[self.mask_position]
        is_seen = (mask if mask.dtype == BOOL else mask != -jnp.inf).reshape(-1, keys).any(0)
        needed = jnp.where(is_seen, jnp.arange(1, keys + 1), 0).max()
        lengths = [
            n for i in range(keys.bit_length()) if 2 * (n := _FEWEST_KEYS * _GROWTH**i) <= keys
        ]

        # A branch must get the cache as it lies, and an imported one has the heads in front.
        axis = 1 + all(map(_is_transposed, self.args[1:3]))
        cache = jax.lax.optimization_barrier([x.swapaxes(1, axis) for x in (k, v)])

        def attend(length: int, *cache: jax.Array) -> Any:
            k, v = (jax.lax.slice_in_dim(x, 0, length, axis=axis).swapaxes(1, axis) for x in cache)
            return plain.lower(q, k, v, *(x[..., :length] if x.ndim else x for x in extras))

        branches = [functools.partial(attend, length) for length in (*lengths, keys)]
        result: jax.Array = jax.lax.switch((needed > jnp.array(lengths)).sum(), branches, *cache)
        return result

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [(*input_shapes[0][:3], input_shapes[2][3])]


def _is_transposed(x: SDVariable) -> bool:
    return isinstance((x.op.args[0] if isinstance(x.op, Reshape) else x).op, Transpose)
