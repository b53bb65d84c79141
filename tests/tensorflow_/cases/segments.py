"""Reductions by id, and counts."""

import numpy as np

from tests.tensorflow_.cases import case, floats, integers

X, SORTED, MIXED = floats(6, 3), np.int32([0, 0, 2, 2, 2, 3]), np.int64([3, -1, 0, 3, 1, 0])
KINDS = "sum", "prod", "max", "min"


def in_order(tf, x, ids):
    return [getattr(tf.math, f"segment_{kind}")(x, ids) for kind in (*KINDS, "mean")]


def in_any_order(tf, x, ids, count=5):
    return [getattr(tf.math, f"unsorted_segment_{kind}")(x, ids, count) for kind in KINDS]


case("sorted", in_order, X, SORTED, gradients=False, any_batch=True)
case(
    "sorted_slopes",
    lambda tf, x, i: (
        tf.math.segment_sum(x, i),
        tf.math.segment_max(x, i),
        tf.math.segment_mean(x, i),
    ),
    X,
    SORTED,
)
case("sorted_integers", in_order, integers(6, 3, low=-5, dtype="int16"), SORTED)
case("sorted_empty", in_order, X[:0], SORTED[:0], gradients=False)
case("unsorted", in_any_order, X, MIXED, any_batch=True)
case("unsorted_count", in_any_order, X, integers(6, 3, low=-1), np.int32(7))
case("unsorted_integers", in_any_order, integers(6, 3, low=-5, dtype="int8"), MIXED)
case(
    "unsorted_none",
    lambda tf, x, i: (in_any_order(tf, x, i * 0 - 1, 0), in_any_order(tf, x[:0], i[:0])),
    X,
    MIXED,
    gradients=False,
)
case("unsorted_mean", lambda tf, x, i: tf.math.unsorted_segment_mean(x, i, 4), X, MIXED)
case(
    "chosen_rows",
    lambda tf, x, i, ids: [
        f(x, i, ids, count)
        for f in (tf.sparse.segment_sum, tf.sparse.segment_mean, tf.sparse.segment_sqrt_n)
        for count in (None, 6)
    ],
    X,
    integers(6),
    SORTED,
)
case(
    "bincount",
    lambda tf, i, w: [
        tf.math.bincount(i),
        tf.math.bincount(i, w, maxlength=3),
        tf.math.bincount(i, w, minlength=7, axis=-1),
        tf.math.bincount(i, binary_output=True, axis=-1),
        tf.raw_ops.Bincount(arr=i, size=0, weights=w),
    ],
    integers(6, 3),
    X,
    gradients=False,
    any_batch=True,
)
case(
    "histogram",
    lambda tf, x, i: (
        tf.histogram_fixed_width(x, [-1.0, 1.5], 5),
        tf.histogram_fixed_width(i, [0, 49], 7),
        tf.histogram_fixed_width(tf.cast(i, tf.float32) / 8, [0.0, 1.0], 10),
    ),
    np.append(X, np.float32([np.inf, -np.inf, 1.5])),
    np.arange(-3, 60, dtype="int32"),
)
