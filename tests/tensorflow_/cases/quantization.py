"""Rounding to a few levels."""

import itertools

import numpy as np

from tests.tensorflow_.cases import case, floats

X = floats(20, 3, low=-8, high=8)
HALVES = np.arange(-9, 9, 0.5, dtype="float32")
FORMS = list(itertools.product((2, 8, 16), (False, True)))

case(
    "fixed_range",
    lambda tf, x: [
        tf.quantization.fake_quant_with_min_max_args(x, *ends, *form)
        for ends in ((-6, 6), (-1, 1), (0.5, 3), (-5, -1))
        for form in FORMS
    ],
    X,
    any_batch=True,
)
case(
    "ties",
    lambda tf, x: (
        tf.quantization.fake_quant_with_min_max_args(x, -128, 127),
        tf.quantization.fake_quant_with_min_max_vars(x, -127, 128),
    ),
    HALVES,
)
case(
    "learnt_range",
    lambda tf, x, low, high: [
        tf.quantization.fake_quant_with_min_max_vars(x, low, high, *form) for form in FORMS
    ],
    X,
    np.float32(-3.3),
    np.float32(3.3),
)
case(
    "per_channel",
    lambda tf, x, low, high: [
        tf.quantization.fake_quant_with_min_max_vars_per_channel(x, *ends, 8, narrow)
        for ends in ((low, high), ([-1.0, 0, -7], [1.0, 0, 0.2]))
        for narrow in (False, True)
    ],
    X,
    np.float32([-2, 0, 1]),
    np.float32([2, 0, 5]),
)
case(
    "about_zero",
    lambda tf, x: [
        op(
            input=x,
            input_min=-2.0 * signed,
            input_max=3.0,
            signed_input=signed,
            range_given=True,
            num_bits=4,
            narrow_range=narrow,
            round_mode=mode,
        )
        for op in (tf.raw_ops.QuantizeAndDequantizeV2, tf.raw_ops.QuantizeAndDequantizeV4)
        for signed, narrow, mode in (
            (True, False, "HALF_UP"),
            (True, True, "HALF_TO_EVEN"),
            (False, False, "HALF_UP"),
        )
    ],
    X,
)
case(
    "measured_range",
    lambda tf, x: [
        tf.raw_ops.QuantizeAndDequantizeV2(input=x, input_min=0.0, input_max=0.0),
        tf.raw_ops.QuantizeAndDequantizeV2(input=x * 0, input_min=0.0, input_max=0.0),
        tf.raw_ops.QuantizeAndDequantizeV2(
            input=x, input_min=[0.0] * 3, input_max=[0.0] * 3, axis=1
        ),
        tf.raw_ops.QuantizeAndDequantizeV3(
            input=x, input_min=[-1.0, -5, 0], input_max=[2.0] * 3, num_bits=5, axis=1
        ),
    ],
    X,
)
