"""Convolutions, pooling and norms."""

import itertools

from tests.tensorflow_.cases import case, floats

IMAGE, VECTOR = floats(2, 7, 8, 4), floats(4, low=0.5)
EXPLICIT = [[0, 0], [1, 2], [0, 1], [0, 0]]

for name, padding in {"same": "SAME", "valid": "VALID", "explicit": EXPLICIT}.items():
    for stride, rate in ((1, 1), (2, 1), (3, 1), (1, 2)):

        def convolutions(tf, x, k, padding=padding, stride=stride, rate=rate):
            depthwise = (
                tf.raw_ops.DepthwiseConv2dNative if rate == 1 and padding != EXPLICIT else None
            )
            steps = [1, stride, stride, 1]
            y = tf.nn.conv2d(x, k, stride, padding, dilations=rate)
            return [
                y,
                *(
                    [depthwise(input=x, filter=k, strides=steps, padding=padding)]
                    if depthwise
                    else []
                ),
            ]

        def transposed(tf, x, k, padding=padding, stride=stride):
            y = tf.nn.conv2d(x, k, stride, padding)
            return tf.nn.conv2d_transpose(y, k, tf.shape(x), stride, padding)

        given = IMAGE, floats(3, 2, 4, 3)
        case(
            f"conv_{name}_{stride}_{rate}", convolutions, *given, gradients=rate == 1
        )  # or TensorFlow has none
        if rate == 1:
            case(f"transposed_{name}_{stride}", transposed, *given)

for kind, padding in itertools.product(("max", "avg"), ("SAME", "VALID")):

    def pooled(tf, x, cube, kind=kind, padding=padding):
        flat, deep = (getattr(tf.nn, f"{kind}_pool{n}d") for n in (2, 3))
        return flat(x, [3, 2], 2, padding), deep(cube, 2, [1, 2, 3], padding)

    case(f"{kind}_pool_{padding}", pooled, IMAGE, floats(2, 3, 4, 5, 2), any_batch=True)

case(
    "grouped",
    lambda tf, x, k: tf.nn.conv2d(x, k, 1, "SAME"),
    IMAGE,
    floats(2, 2, 2, 6),
    gradients=False,
)
case("conv1d", lambda tf, x, k: tf.nn.conv1d(x, k, 2, "SAME"), floats(2, 9, 3), floats(4, 3, 2))
case(
    "conv3d",
    lambda tf, x, k: tf.nn.conv3d(x, k, [1, 2, 1, 2, 1], "SAME"),
    floats(1, 4, 3, 5, 2),
    floats(2, 2, 3, 2, 3),
)
case(
    "pool_channels",
    lambda tf, x: tf.nn.max_pool2d(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"),
    IMAGE,
    gradients=False,
)


def fused(tf, x, scale, offset, mean, variance, is_training):
    options = {"is_training": is_training, "exponential_avg_factor": 0.3 if is_training else 1}
    results = tf.compat.v1.nn.fused_batch_norm(x, scale, offset, mean, variance, **options)
    return [results[0], *map(tf.stop_gradient, results[1:] if is_training else ())]


def spelled_out(tf, x, scale, offset):
    moments = [tf.nn.moments(x, axes, keepdims=True) for axes in ([-1], [0, 1, 2])]
    given = [(offset, scale), (None, scale), (offset, None)]
    norms = [tf.nn.batch_normalization(x, *m, *each, 1e-3) for m in moments for each in given]
    return [*norms, *(tf.nn.batch_normalization(x, offset, scale, *each, 0.1) for each in given)]


case(
    "batch_norm",
    lambda tf, x, a, b: fused(tf, x, a, b, tf.constant(-VECTOR), tf.constant(VECTOR), False),
    IMAGE,
    VECTOR,
    floats(4),
)
case(
    "batch_norm_in_training",
    lambda tf, x, a, b: fused(tf, x, a, b, -VECTOR, VECTOR, True),
    IMAGE,
    VECTOR,
    floats(4),
)
case("norms_spelled_out", spelled_out, IMAGE, VECTOR, floats(4), tolerance=5e-5)
