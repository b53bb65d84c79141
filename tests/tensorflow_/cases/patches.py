"""Windows, and the pooling that is built on them."""

from tests.tensorflow_.cases import case, floats, integers

X, PADDINGS = floats(2, 7, 6, 3), ("SAME", "VALID")

case(
    "image_patches",
    lambda tf, x: [
        tf.image.extract_patches(x, [1, 2, 3, 1], [1, 2, 1, 1], [1, 3, 2, 1], p) for p in PADDINGS
    ],
    X,
    any_batch=True,
)
case(
    "volume_patches",
    lambda tf, x: [
        tf.extract_volume_patches(x, [1, 2, 1, 3, 1], [1, 1, 2, 2, 1], p) for p in PADDINGS
    ],
    integers(2, 3, 4, 5, 2, high=99),
)
case(
    "pool_with_indices",
    lambda tf, x: [
        tf.nn.max_pool_with_argmax(x, [3, 2], [2, 1], p, include_batch_in_index=whole)
        for p in PADDINGS
        for whole in (False, True)
    ],
    X,
    any_batch=True,
)
case(
    "tied_indices",
    lambda tf, x: tf.nn.max_pool_with_argmax(x, 3, 2, "SAME"),
    integers(2, 5, 5, 2, high=3),
)


def dilations(tf, x, kernel):
    return [tf.nn.dilation2d(x, kernel, [1, 2, 1, 1], p, "NHWC", [1, 1, 2, 1]) for p in PADDINGS]


case("dilation", dilations, X, floats(3, 2, 3))
case("integer_dilation", dilations, integers(1, 5, 5, 2, high=99), integers(2, 2, 2))
