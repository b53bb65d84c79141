"""Brings the keys that a fed mask shows to the front, in place."""

import math

import jax
import jax.numpy as jnp

from samediff.compiler.kernels.cuda.launch import Launch, filled

_WARP, _THREADS, _PACK_BYTES = 32, 512, 16


def to_front(
    k: jax.Array, v: jax.Array, seen: jax.Array, zeroed: tuple[bool, bool]
) -> list[jax.Array]:
    """Keys and values whose first places are those `seen`, in some order.

    In a row that has none, the keys or the values become zeros, as `zeroed` says.
    """
    batch, keys, heads, size = k.shape
    places, counts = jnp.arange(keys, dtype=jnp.int32), seen.sum(1, jnp.int32, keepdims=True)
    # The first hole gets the last key that is seen, the second the one before, and so on.
    order = jnp.argsort(~seen, axis=1, stable=True).astype(jnp.int32)
    fillers = jnp.take_along_axis(order, counts - jnp.cumsum(~seen, 1, jnp.int32), 1, mode="clip")
    sources = jnp.where(seen | (places >= counts), places, fillers)
    code = filled(
        "front_keys.cu",
        places=batch * keys,
        keys=keys,
        packs=heads * size * k.dtype.itemsize // _PACK_BYTES,
        threads=_THREADS,
    )
    launch = Launch("front_keys", code, math.ceil(batch * keys * _WARP / _THREADS), _THREADS)
    inputs = [k, v, *(jnp.where(each & (counts == 0), -1, sources) for each in zeroed)]
    return launch(inputs, [jax.ShapeDtypeStruct(k.shape, k.dtype)] * 2, in_place=2)
