"""Colour spaces and adjustments."""

from tests.tensorflow_.cases import case, floats, integers


def colours(tf, x):
    return (
        tf.image.rgb_to_hsv(x),
        tf.image.hsv_to_rgb(x),
        [tf.image.adjust_hue(x, delta) for delta in (-0.7, 0.2)],
        [tf.image.adjust_saturation(x, factor) for factor in (0.4, 3.0)],
        tf.image.adjust_contrast(x, 1.7),
    )


case("in_range", colours, floats(2, 4, 5, 3, low=0, high=1), gradients=False, any_batch=True)
case("out_of_range", colours, floats(6, 5, 3), gradients=False)
case("ties", colours, integers(9, 5, 3, high=3, dtype="float32") / 2, gradients=False)
case("slopes", lambda tf, x: tf.image.rgb_to_hsv(x), floats(2, 4, 5, 3, low=0.1, high=1))
