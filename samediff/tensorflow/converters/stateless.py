"""Draws that their seed decides, with TensorFlow's very numbers: those of Philox 4x32-10.

Each 32-bit word is held in a uint64, which has room for a product of two.
"""

from math import prod

import jax.numpy as jnp
import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import DType, SDVariable, cast, literal
from samediff.graph.types import FLOAT32, FLOAT64, INT32, INT64
from samediff.ops import array, math
from samediff.ops.array.sizes import as_size
from samediff.ops.bitwise import left_shift, right_shift
from samediff.ops.bitwise.bitcast import reinterpreted
from samediff.ops.checks import checked
from samediff.tensorflow.operands import entries, fixed_integer
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable

_UINT64, _WORD = np.dtype("uint64"), 2**32 - 1
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_SEED_KEY = 0x02461E29_3EC8F720  # under which a seed is scrambled
_PHILOX, _AUTOMATIC = 1, 3
_LEAST_UNIFORM = 1e-7  # keeps the logarithm of a normal draw finite


def _halves(x: V) -> list[V]:
    return [x & _WORD, right_shift(x, 32)]


def _joined(low: V, high: V) -> V:
    return low | left_shift(high, 32)


def _philox(key: V, low: V, high: V) -> list[V]:
    """Four words for each counter, which is given by its two halves."""
    keys, (a, b, c, d) = _halves(key), [*_halves(low), *_halves(high)]
    for _ in range(10):
        (a_low, a_high), (c_low, c_high) = (
            _halves(a * _MULTIPLIERS[0]),
            _halves(c * _MULTIPLIERS[1]),
        )
        a, b, c, d = c_high ^ b ^ keys[0], c_low, a_high ^ d ^ keys[1], a_low
        keys = [(word + step) & _WORD for word, step in zip(keys, _KEY_STEPS, strict=True)]
    return [a, b, c, d]


@converter("StatelessRandomGetKeyCounter", "StatelessRandomGetKeyCounterAlg")
def scramble(node: Node, seed: V) -> dict[str, V]:
    first, second = array.unstack(reinterpreted(cast(seed, INT64), _UINT64), 0, 2)
    a, b, c, d = _philox(literal(_SEED_KEY, _UINT64), first, second)
    found = {"key": _joined(a, b)[None], "counter": array.pad(_joined(c, d)[None], (1, 0))}
    return found | {"alg": algorithm(node)} if node.op_type.endswith("Alg") else found


@converter("StatelessRandomGetAlg")
def algorithm(node: Node) -> V:
    return literal(_PHILOX, INT32)


def _words(shape: V, key: V, counter: V, alg: V, dtype: DType) -> V:
    """[blocks, 4]: a word for each element of `shape`, or two if `dtype` has 64 bits."""
    if (chosen := fixed_integer(alg, "the algorithm")) not in (_PHILOX, _AUTOMATIC):
        raise SameDiffError(f"alg={chosen} is not supported. Export the model with alg='philox'")
    count = _count(shape) * (2 if dtype.itemsize == 8 else 1)
    low = counter[0] + cast(array.arange((count + 3) // 4), _UINT64)
    return array.stack(_philox(key[0], low, counter[1] + cast(low < counter[0], _UINT64)), 1)


def _count(shape: V) -> V:
    return as_size(prod(entries(shape)))


def _shaped(draws: V, shape: V) -> V:
    return array.reshape(array.flatten(draws)[: _count(shape)], entries(shape))


def _uniform(words: V, dtype: DType) -> V:
    """The low bits are the fraction of a number from 1 to 2."""
    bits = _joined(words[:, 1::2], words[:, ::2]) if dtype == FLOAT64 else words
    digits = jnp.finfo(dtype).nmant
    return cast(bits & (2**digits - 1), dtype) * 2.0**-digits


@converter("StatelessRandomUniformV2")
def uniform(node: Node, shape: V, key: V, counter: V, alg: V, *, dtype: DType = FLOAT32) -> V:
    return _shaped(_uniform(_words(shape, key, counter, alg, dtype), dtype), shape)


@converter("StatelessRandomNormalV2")
def normal(node: Node, shape: V, key: V, counter: V, alg: V, *, dtype: DType = FLOAT32) -> V:
    """Two at a time, by Box and Muller's transform."""
    units = _uniform(
        _words(shape, key, counter, alg, dtype), FLOAT64 if dtype == FLOAT64 else FLOAT32
    )
    radius = math.sqrt(-2 * math.log(math.maximum(units[:, ::2], _LEAST_UNIFORM)))
    angle = 2 * np.pi * units[:, 1::2]
    pairs = array.stack([radius * math.sin(angle), radius * math.cos(angle)], -1)
    return cast(_shaped(pairs, shape), dtype)


@converter("StatelessRandomUniformFullIntV2")
def bits(node: Node, shape: V, key: V, counter: V, alg: V, *, dtype: DType = _UINT64) -> V:
    words = _words(shape, key, counter, alg, dtype)
    words = _joined(words[:, ::2], words[:, 1::2]) if dtype.itemsize == 8 else words
    return reinterpreted(cast(_shaped(words, shape), np.dtype(f"u{dtype.itemsize}")), dtype)


@converter("StatelessRandomUniformIntV2")
def integers(
    node: Node, shape: V, key: V, counter: V, alg: V, low: V, high: V, *, dtype: DType
) -> V:
    high = checked(high, high <= low, "the upper bound {} is not above the lower")
    unsigned = np.dtype(f"u{dtype.itemsize}")
    drawn = bits(node, shape, key, counter, alg, dtype=unsigned)
    return low + reinterpreted(drawn % reinterpreted(high - low, unsigned), dtype)
