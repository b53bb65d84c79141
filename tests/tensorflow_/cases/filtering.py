"""Results whose size the data decides."""

import numpy as np

from tests.tensorflow_.cases import case, floats, integers

X, IDS = floats(6, 3), np.int32([2, 0, 2, 1, 0, 2])

case(
    "where",
    lambda tf, x: [tf.where(c) for c in (x > 0, x > 9, x, [True, False])],
    X,
    any_batch=True,
)
case("mask", lambda tf, x: tf.boolean_mask(x, x[:, 0] > 0), X, any_batch=True)
case(
    "unique",
    lambda tf, x: (tf.unique(x), tf.unique_with_counts(x, tf.int64), tf.unique(x[:0])),
    IDS,
    any_batch=True,
)
case(
    "unique_floats",
    lambda tf, x: tf.unique_with_counts(x),
    np.float32([np.nan, 0, 3, np.nan, -0.0]),
    gradients=False,
)
case(
    "unique_slices",
    lambda tf, x: [
        tf.raw_ops.UniqueV2(x=x, axis=[0]),
        tf.raw_ops.UniqueWithCountsV2(x=x, axis=[-1]),
        tf.raw_ops.UniqueV2(x=x[:, 0], axis=np.int32([])),
    ],
    integers(12, 3, high=2)[:, [0, 1, 0, 2]],
)
case("unique_of_mask", lambda tf, x: tf.unique_with_counts(x[x > 0]), IDS)
case(
    "sums_by_unique",
    lambda tf, x, i: tf.math.unsorted_segment_sum(x, tf.unique(i).idx, tf.size(tf.unique(i).y)),
    X,
    IDS * 7,
)
case(
    "list_difference",
    lambda tf, x, y: [
        tf.raw_ops.ListDiff(x=x, y=y),
        tf.raw_ops.ListDiff(x=x, y=y[:0], out_idx=tf.int64),
    ],
    IDS,
    np.int32([0, 9]),
)
case(
    "known_difference",
    lambda tf, x: tf.reduce_sum(x, tf.raw_ops.ListDiff(x=tf.range(2), y=[0]).out),
    X,
)
case("partition", lambda tf, x, i: tf.dynamic_partition(x, i, 4), X, IDS, any_batch=True)
case(
    "partition_ranks",
    lambda tf, x, i: (tf.dynamic_partition(x, i, 2), tf.dynamic_partition(x, i[0, 0], 2)),
    X,
    integers(6, 3, high=2),
)
case(
    "stitch",
    lambda tf, x, i: tf.dynamic_stitch([i, 5, [[1], [7]]], [x[:3], x[3], x[4:, None]]),
    X,
    np.int32([4, 0, 2]),
)
case(
    "stitch_repeats",
    lambda tf, x, i: tf.dynamic_stitch([i, [0]], [x, x[:1]]),
    X,
    IDS,
    gradients=False,
)
case(
    "round_trip",
    lambda tf, x, i: tf.raw_ops.ParallelDynamicStitch(
        indices=tf.dynamic_partition(tf.range(6), i, 3), data=tf.dynamic_partition(x, i, 3)
    ),
    X,
    IDS,
)
case(
    "ragged_range",
    lambda tf, n: [
        tf.raw_ops.RaggedRange(starts=1, limits=n * 3, deltas=2),
        tf.raw_ops.RaggedRange(starts=n, limits=-1, deltas=-2, Tsplits=tf.int32),
        tf.raw_ops.RaggedRange(starts=0.5, limits=2.0, deltas=0.25),
    ],
    IDS,
    any_batch=True,
)
