"""Activations, losses and local response normalisation."""

import numpy as np

from tests.tensorflow_.cases import case, floats, integers

X = floats(3, 5, low=-8, high=8)


def activations(tf, x):
    plain = tf.nn.relu6, tf.nn.elu, tf.nn.selu, tf.nn.leaky_relu, tf.nn.softplus, tf.nn.relu
    return [f(x) for f in plain], tf.nn.leaky_relu(x, 1.5), tf.nn.l2_loss(x)


case("activations", activations, X, any_batch=True)
case("edges", activations, np.float32([-np.inf, -200, 0, 6, 200, np.inf, np.nan]), gradients=False)
case("kinks", lambda tf, x: (tf.nn.relu6(x), tf.nn.leaky_relu(x), tf.nn.elu(x)), np.float32([0, 6]))
case("integers", lambda tf, x: (tf.nn.relu6(x), tf.nn.relu(x)), integers(9, low=-9, high=9))
case(
    "cross_entropy",
    lambda tf, x, p: tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=x, labels=tf.nn.softmax(p)),
    X,
    floats(3, 5),
    gradients=False,
)
case(
    "cross_entropy_slopes",
    lambda tf, x, p: tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(p), x),
    X,
    floats(3, 5),
    any_batch=True,
)
case(
    "shared_labels",
    lambda tf, x, p: tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=x, labels=p),
    X,
    floats(1, 5, low=0),
    gradients=False,
)
case(
    "sparse_cross_entropy",
    lambda tf, x, i: tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=i),
    X,
    integers(3),
    any_batch=True,
)
case(
    "local_response",
    lambda tf, x: (tf.nn.lrn(x), tf.nn.lrn(x, 1, 2.0, 0.3, 0.75), tf.nn.lrn(x, 0)),
    floats(2, 3, 2, 4),
    any_batch=True,
)
