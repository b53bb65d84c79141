"""Elements in another arrangement, and a few new arrays."""

import numpy as np

from tests.tensorflow_.cases import case, floats, integers

X, IMAGES = floats(3, 4, 5), floats(4, 4, 6, 8)

case(
    "one_hot",
    lambda tf, i, n: [
        tf.one_hot(i, 4),
        tf.one_hot(i, n, 7, -1, 0),
        tf.one_hot(tf.cast(i, tf.uint8), 300, True, False, 1),
    ],
    integers(3, 2, low=-1, high=6),
    np.int32(3),
    any_batch=True,
)
case(
    "linspace",
    lambda tf, a: (
        [tf.raw_ops.LinSpace(start=a, stop=-3.0, num=n) for n in (1, 7)] + [tf.linspace(a, 4.0, 5)]
    ),
    np.float32(1.5),
    gradients=False,
)
case("empty", lambda tf: tf.raw_ops.Empty(shape=[2, 3], dtype=tf.int32, init=True))
case("parallel_stack", lambda tf, x: tf.parallel_stack([x, -x]), X, gradients=False)
case(
    "broadcast_shapes",
    lambda tf, x, n: [
        tf.broadcast_dynamic_shape([n, 1], [5, 1, 3]),
        tf.broadcast_dynamic_shape(tf.shape(n), tf.shape(n)),
        tf.broadcast_to(x, tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(x[None, :, :1]))),
    ],
    X,
    np.int32(4),
    any_batch=True,
)
case(
    "unravel",
    lambda tf, i: (tf.unravel_index(i, [2, 3, 4]), tf.unravel_index(i[0], [5, 6])),
    integers(5, high=24),
)
case(
    "roll",
    lambda tf, x, n: (
        tf.roll(x, 7, 0),
        tf.roll(x, [1, -2, 4], [-1, 1, 2]),
        tf.roll(x, n, 1),
        tf.roll(x[:, :0], 1, 1),
    ),
    X,
    np.int32(-5),
    any_batch=True,
)
case(
    "reverse",
    lambda tf, x: [
        tf.raw_ops.Reverse(tensor=x, dims=d) for d in ([True, False, True], [False] * 3)
    ],
    X,
)
case(
    "reverse_sequence",
    lambda tf, x, n: (tf.reverse_sequence(x, n, 2), tf.reverse_sequence(tf.transpose(x), n, 1, 2)),
    X,
    np.int32([0, 4, 2]),
    any_batch=True,
)
case(
    "depth",
    lambda tf, x: (tf.nn.space_to_depth(x, 2), tf.nn.depth_to_space(x, 2)),
    IMAGES,
    any_batch=True,
)
case(
    "batch",
    lambda tf, x: [
        tf.space_to_batch(x, [3], [[1, 1]]),
        tf.space_to_batch(x, [2, 1, 3], [[0, 2], [1, 0], [1, 0]]),
        tf.batch_to_space(x, [2], [[1, 2]]),
        tf.batch_to_space(x, [2, 2], [[0, 0], [3, 0]]),
        tf.raw_ops.SpaceToBatch(input=x, paddings=[[0, 0], [1, 1]], block_size=2),
        tf.raw_ops.BatchToSpace(input=x, crops=[[0, 1], [1, 1]], block_size=2),
    ],
    IMAGES,
    any_batch=True,
)
case(
    "dilated_convolution_of_any_height",
    lambda tf, x: tf.nn.atrous_conv2d(tf.transpose(x, [1, 0, 2, 3]), floats(3, 3, 3, 2), 2, "SAME"),
    floats(5, 2, 6, 3),
    any_batch=True,
)
