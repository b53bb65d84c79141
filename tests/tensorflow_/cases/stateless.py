"""Draws that their seed decides."""

import numpy as np

from tests.tensorflow_.cases import case, floats

for dtype in ("float16", "float32", "float64"):
    case(
        dtype,
        lambda tf, seed, dtype=dtype: [
            f(shape, seed, dtype=dtype)
            for f in (tf.random.stateless_uniform, tf.random.stateless_normal)
            for shape in ([3, 7], [])
        ],
        np.int32([-7, 12]),
    )
for dtype in ("int32", "int64"):
    case(
        dtype,
        lambda tf, seed, dtype=dtype: [
            tf.random.stateless_uniform([9], seed, -5, 1000, dtype),
            tf.random.stateless_uniform([9], seed, None, None, dtype, alg="philox"),
        ],
        np.int64([2**40, -1]),
    )
case("split", lambda tf, seed: tf.random.split(seed, 3), np.int32([1, 2]))
case(
    "dropout",
    lambda tf, x: tf.nn.experimental.stateless_dropout(x, 0.4, [1, 2]),
    floats(5, 3),
    any_batch=True,
)
case(
    "early_key",
    lambda tf, seed: tf.raw_ops.StatelessRandomGetKeyCounterAlg(seed=seed),
    np.int32([1, 2]),
)
