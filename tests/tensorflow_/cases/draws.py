"""Random ops. Their numbers are not TensorFlow's, so rounded moments are compared."""

import numpy as np

from tests.tensorflow_.cases import case

COUNT = 40_000


def moments(tf, x):
    wide = tf.cast(x, tf.float32)
    found = [tf.reduce_mean(wide, 0), tf.math.reduce_variance(wide, 0)]
    return tf.shape(x), tf.zeros_like(x[:1]), tf.round(2 * tf.stack(found))


case("uniform", lambda tf: moments(tf, tf.random.uniform([COUNT, 2], 1, 7, seed=3)))
case("normal", lambda tf: moments(tf, tf.random.normal([COUNT], 1, dtype=tf.float64)))
case("truncated", lambda tf: moments(tf, tf.random.truncated_normal([COUNT], 0, 2)))
case(
    "integers", lambda tf, n: moments(tf, tf.random.uniform([n], -1, 4, tf.int32)), np.int32(COUNT)
)
case("gamma", lambda tf: moments(tf, tf.random.gamma([COUNT], [0.5, 2.0])))
case("poisson", lambda tf: moments(tf, tf.random.poisson([COUNT], [0.5, 2.0])))
case(
    "classes",
    lambda tf, x: moments(tf, tf.transpose(tf.random.categorical(x, COUNT, tf.int32))),
    np.float32([[0, -np.inf, 0], [-np.inf, -np.inf, 3]]),
    gradients=False,
    any_batch=True,
)
case(
    "shuffle",
    lambda tf, x: (
        tf.sort(y := tf.random.shuffle(x)),
        tf.reduce_any(x != y),
        tf.random.shuffle(x[0]),
    ),
    np.arange(50),
)
case("scalar", lambda tf: tf.random.uniform([]) < 1)
