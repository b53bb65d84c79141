"""Colour spaces and adjustments, for values outside 0 to 1 too."""

from samediff.graph import SDVariable, cast, widened
from samediff.graph.types import FLOAT64
from samediff.importing.values import scalar
from samediff.ops import array, image, math
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable


@converter("RGBToHSV")
def to_hsv(node: Node, x: V) -> V:
    hue, saturation, value = array.unstack(image.rgb_to_hsv(x, -1), -1, 3)
    return array.stack([hue, array.where(value > 0, saturation, 0), value], -1)


@converter("HSVToRGB")
def to_rgb(node: Node, x: V) -> V:
    """A hue does not wrap around."""
    hue, saturation, value = array.unstack(x, -1, 3)
    return image.hsv_to_rgb(array.stack([math.clip(hue, 0, 1), saturation, value], -1), -1)


@converter("AdjustHue")
def adjust_hue(node: Node, x: V, delta: V) -> V:
    """A pixel keeps its least and largest value. Ours divides by the largest, which may be 0."""
    wide = widened(x)
    (r, g, b), least, most = array.unstack(wide, -1, 3), wide.min(-1), wide.max(-1)
    chroma = most - least
    start = array.where(most == r, 0, array.where(most == g, 2, 4))
    lean = array.where(most == r, g - b, array.where(most == g, b - r, r - g))
    sixths = ((start + math.divide_no_nan(lean, chroma)) % 6 + 6 * scalar(delta)) % 6
    shares = [abs(sixths - 3) - 1, 2 - abs(sixths - 2), 2 - abs(sixths - 4)]
    return cast(array.stack([least + chroma * math.clip(s, 0, 1) for s in shares], -1), x.dtype)


@converter("AdjustSaturation")
def adjust_saturation(node: Node, x: V, factor: V) -> V:
    value = x.max(-1, keepdims=True)
    return array.where(value > 0, image.adjust_saturation(x, scalar(factor), -1), value)


@converter("AdjustContrastv2")
def adjust_contrast(node: Node, x: V, factor: V) -> V:
    """TensorFlow sums in pairs, which is nearly exact, where a running float32 sum is not."""
    wide = widened(x)
    mean = cast(cast(x, FLOAT64).mean((-3, -2), keepdims=True), wide.dtype)
    return cast(mean + scalar(factor) * (wide - mean), x.dtype)
