"""Extremes, ranks, searches and running totals."""

import itertools

import numpy as np

from tests.tensorflow_.cases import case, floats, integers

X, TIED = floats(3, 4, 5), integers(3, 8)
WAYS = list(itertools.product((0, -1), (False, True), (False, True)))


def extremes(tf, x):
    return tf.argmax(x, -1), tf.argmin(x, 0, tf.int32), tf.argmin(x, 1)


case("extremes", extremes, X, any_batch=True)
case("tied_extremes", lambda tf, x: (extremes(tf, x), extremes(tf, x > 2)), TIED)
case("extremes_with_nan", extremes, np.float32([[1, np.nan, 3], [np.nan, 2, 1]]))
case(
    "running",
    lambda tf, x: [f(x, *way) for f in (tf.cumsum, tf.math.cumprod) for way in WAYS],
    X,
    any_batch=True,
)
case("narrow_running", lambda tf, x: tf.cumsum(x), integers(9, high=120, dtype="int8"))
case(
    "logarithms",
    lambda tf, x: [tf.math.cumulative_logsumexp(x, a, False, r) for a, _, r in WAYS[::3]],
    X,
    any_batch=True,
)
case(
    "exclusive_logarithms",
    lambda tf, x: tf.exp(tf.math.cumulative_logsumexp(x, 1, True)),
    X,
    gradients=False,
)
case(
    "norm",
    lambda tf, x: [
        tf.math.reduce_euclidean_norm(x, a, k)
        for a, k in ((None, False), ([0, -1], True), ([1], False))
    ],
    X,
)
case(
    "top_k",
    lambda tf, x, k: (tf.math.top_k(x, 2), tf.math.top_k(x, k)),
    X,
    np.int32(3),
    any_batch=True,
)
case(
    "tied_top_k",
    lambda tf, x: (tf.math.top_k(x, 5, index_type=tf.int64), tf.math.top_k(x, 0), tf.argsort(x)),
    TIED,
)
case(
    "nth_element",
    lambda tf, x, n: [tf.raw_ops.NthElement(input=x, n=n, reverse=r) for r in (False, True)],
    X,
    np.int32(1),
    any_batch=True,
)
case(
    "in_top_k",
    lambda tf, x, i: (tf.math.in_top_k(i, x, 1), tf.raw_ops.InTopK(predictions=x, targets=i, k=2)),
    np.float32([[1, 1, 0], [np.nan, 1, 2], [1, 2, 3], [np.inf, 1, 2], [1, 2, 3], [1, 2, 3]]),
    np.int32([1, 2, 7, 1, 1, -1]),
    any_batch=True,
)
case(
    "search",
    lambda tf, a, v: (tf.searchsorted(a, v), tf.searchsorted(a, v, "right", tf.int64)),
    np.sort(TIED),
    integers(3, 4, low=-1, high=7),
    any_batch=True,
)
case(
    "buckets",
    lambda tf, x, i: [
        tf.raw_ops.Bucketize(input=v, boundaries=b) for v in (x, i) for b in ([0, 1, 1, 2.5], [])
    ],
    X,
    TIED,
)
case(
    "permutation",
    lambda tf, x: tf.math.invert_permutation(x),
    np.int32([3, 0, 2, 4, 1]),
    any_batch=True,
)
