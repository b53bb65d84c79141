"""Rounding to a few levels, as in training that is aware of quantisation."""

import numpy as np

from samediff.errors import SameDiffError, choice
from samediff.graph import SDVariable, known_value, literal
from samediff.graph.types import FLOAT32, as_axis
from samediff.ops import array, math, nn
from samediff.ops.steering import steered_to
from samediff.tensorflow.converters.elementwise import quotient
from samediff.tensorflow.operands import fixed_integer
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable


@converter("FakeQuantWithMinMaxArgs")
def quantize_to_fixed_range(
    node: Node, x: V,
    *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False,
) -> V:  # fmt: skip
    low, high = literal(min, FLOAT32), literal(max, FLOAT32)
    return quantize_to_range(node, x, low, high, num_bits=num_bits, narrow_range=narrow_range)


@converter("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def quantize_to_range(
    node: Node, x: V, low: V, high: V, *, num_bits: int = 8, narrow_range: bool = False
) -> V:
    """The range moves so that 0 is a level. Halves round up, where `fake_quantize` goes to even."""
    if not 2 <= num_bits <= 16:
        raise SameDiffError(f"num_bits is {num_bits}, but must be from 2 to 16")
    first, last = int(narrow_range), 2**num_bits - 1
    is_unset = (low == 0) & (high == 0)
    span = array.where(is_unset, 1, high - low)
    scale = quotient(span, last - first)
    zero = math.floor(math.clip(first - quotient(low, scale), first, last) + 0.5)
    least, most = (first - zero) * scale, (last - zero) * scale
    above = math.clip(x, least, most) - least
    if node.op_type.endswith("Vars"):  # the kernels differ in the last bit, which decides ties
        steps = quotient(above, scale)
    else:
        steps = above * quotient(literal(last - first, FLOAT32), span)
    rounded = array.where(is_unset, 0, math.floor(steps - (zero - first) + 0.5) * scale)
    source = array.where(x < least, low, array.where(x > most, high, x))
    y = steered_to(rounded, array.where(is_unset, x, source))
    step, level = known_value(scale), known_value(zero)
    if num_bits != 8 or step is None or level is None or not (step > 0).all():
        return y
    # This changes no value, and tells engines and exporters that 8 bits hold them all.
    return nn.fake_quantize(y, literal(step), literal(level - 128, np.dtype("int8")))


@converter("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def quantize_about_zero(
    node: Node, x: V, low: V, high: V, *, signed_input: bool = True, num_bits: int = 8,
    range_given: bool = False, round_mode: str = "HALF_TO_EVEN", narrow_range: bool = False,
    axis: int = -1,
) -> V:  # fmt: skip
    """The side of the range that needs the larger step decides it. An axis of -1 means none."""
    is_up = choice("round_mode", round_mode, ("half_to_even", "half_up")) == "half_up"
    others = [a for a in range(x.ndim) if axis == -1 or a != as_axis(axis, x.ndim)]
    if not range_given:
        low, high = math.min(x, others, keepdims=True), math.max(x, others, keepdims=True)
    elif axis != -1:
        low, high = array.expand_dims(low, others), array.expand_dims(high, others)
    first = int(narrow_range) - 2 ** (num_bits - 1) if signed_input else 0
    last = 2 ** (num_bits - signed_input) - 1
    below, above = (
        array.where(end * float(level) > 0, quotient(literal(level, x.dtype), end), np.inf)
        for level, end in ((float(first), low), (float(last), high))
    )
    is_low = below < above
    step = array.where(is_low, quotient(low, first or 1), quotient(high, last))
    least, most = (
        array.where(is_low, low, step * float(first)),
        array.where(is_low, step * float(last), high),
    )
    scale = math.minimum(below, above)
    steps = (math.clip(x, least, most) if range_given else x) * array.where(
        math.isinf(scale), 0, scale
    )
    rounded = (math.floor(steps + 0.5) if is_up else math.round(steps)) * step
    if not node.op_type.endswith("V4"):
        return steered_to(rounded, x)
    return steered_to(rounded, array.where((x < low) | (x > high), 0, x))


@converter("QuantizeAndDequantizeV3")
def quantize_to_given_bits(
    node: Node, x: V, low: V, high: V, bits: V, *, signed_input: bool = True,
    range_given: bool = True, narrow_range: bool = False, axis: int = -1,
) -> V:  # fmt: skip
    return quantize_about_zero(
        node, x, low, high, signed_input=signed_input, num_bits=fixed_integer(bits, "num_bits"),
        range_given=range_given, narrow_range=narrow_range, axis=axis,
    )  # fmt: skip
