"""Shapes, slices, gathers and products."""

import numpy as np

from tests.tensorflow_.cases import case, floats, integers

X = floats(3, 4, 5)

case(
    "slices",
    lambda tf, x: (x[..., 1::2, None], x[-1, ::-1], x[:, None, -2:0:-1, 2], x[1:9]),
    X,
    any_batch=True,
)
case(
    "computed_index",
    lambda tf, x, i: (x[:, i, None, 1:], x[..., i - 2], x[i, ..., i]),
    X,
    np.int32(1),
)
case(
    "slice",
    lambda tf, x, i: (tf.slice(x, [1, 0, 2], [-1, 2, 3]), tf.slice(x, [i, 1, i], [1, 2, 2])),
    X,
    np.int32(2),
)
case(
    "split",
    lambda tf, x: (tf.split(x, [1, -1, 2], -1), tf.split(x, 2, 1), tf.unstack(x, axis=1)),
    X,
    any_batch=True,
)
case(
    "shape_arithmetic",
    lambda tf, x: tf.reshape(x, [tf.shape(x)[0] * 2, -1]) * tf.cast(tf.size(x), x.dtype),
    X,
    any_batch=True,
)
case(
    "pads",
    lambda tf, x: [
        tf.pad(x, [[0, 1], [2, 0], [1, 1]], m, 3) for m in ("CONSTANT", "REFLECT", "SYMMETRIC")
    ],
    X,
)
case("tile_and_flip", lambda tf, x: tf.reverse(tf.tile(x, [2, 1, 3]), [0, -1]), X, any_batch=True)
case(
    "ensure_shape",
    lambda tf, x: tf.squeeze(tf.ensure_shape(x, [1, None])),
    floats(1, 3),
    any_batch=True,
)
case(
    "gather",
    lambda tf, x, i: [
        tf.gather(x, i, axis=a, batch_dims=b) for a, b in ((0, 0), (1, 1), (2, 1), (-1, 0))
    ],
    X,
    integers(3, 2, high=3),
)
case(
    "gather_nd",
    lambda tf, x, i: (tf.gather_nd(x, i), tf.gather_nd(x, i[:, :0])),
    X,
    integers(6, 2, high=3),
    gradients=False,
)
case(
    "select_rows", lambda tf, c, a: tf.compat.v1.where(c, a, -a), [True, False, True], floats(3, 3)
)
case(
    "ranges", lambda tf, n: (tf.range(n), tf.range(1.5, -2, -0.5), tf.fill([n, 2], 7)), np.int32(4)
)
case(
    "reductions",
    lambda tf, x: [
        f(x, [0, -1], keepdims=True)
        for f in (tf.reduce_sum, tf.reduce_mean, tf.reduce_prod, tf.reduce_max)
    ],
    X,
    any_batch=True,
)
case(
    "integer_reductions",
    lambda tf, x: (tf.reduce_mean(x, 1), tf.reduce_sum(x), tf.reduce_max(x[:0], 0)),
    integers(5, 4, low=-99, high=60, dtype="int16"),
)
case(
    "products",
    lambda tf, a, b: (
        tf.matmul(a, b, transpose_b=True),
        tf.matmul(a[0], b, transpose_a=True),
        tf.einsum("...ij,kj->...ki", a, b),
    ),
    X,
    floats(4, 5),
    any_batch=False,
)
case("stop_gradient", lambda tf, x: x * tf.stop_gradient(x), X)
case(
    "dense_einsums",
    lambda tf, x: [
        tf.einsum(equation, x, floats(*dims))
        for equation, dims in {
            "abc,cde->abde": (4, 2, 3), "abc,bce->ae": (3, 4, 5), "...c,cde->...de": (4, 1, 2),
            "abc,cbe->ae": (4, 3, 2), "abc,cbe->abe": (4, 3, 2), "abc,cde->abed": (4, 2, 2),
        }.items()
    ],
    floats(2, 3, 4),
    any_batch=True,
)  # fmt: skip
