"""Folds batch norm into the convolution or product before it."""

from samediff.compiler.fusions.fusion import Fusion, NoFit
from samediff.compiler.patterns import Match, Value, node
from samediff.graph import DynamicCustomOp, SDVariable, cast
from samediff.graph.types import at_least_float32, pad_rank
from samediff.ops.array import expand_dims, flatten
from samediff.ops.array.shapes import Transpose
from samediff.ops.cnn.convolution import Conv
from samediff.ops.linalg.products import Product
from samediff.ops.math import rsqrt
from samediff.ops.nn.dense import per_channel
from samediff.ops.nn.normalization import BatchNorm

_PLAIN = node(Conv, name="linear") | node(Product, name="linear")
_LINEAR = _PLAIN | node(Transpose, _PLAIN, name="moved")  # as in a model with channels last
_NORMALISED = node(BatchNorm, (_LINEAR + Value("bias") | _LINEAR).named("x"), name="norm")


def _kernel_axis(op: DynamicCustomOp, axis: int) -> int | None:
    """The axis of the op's second input that alone decides `axis` of its output."""
    if isinstance(op, Conv):
        return 0 if axis == (op.outputs[0].ndim - 1 if op.channels_last else 1) else None
    if isinstance(op, Product) and (letter := op.subscripts.out[axis]) not in op.subscripts.a:
        return op.subscripts.b.index(letter)
    return None


def _build(m: Match, y: SDVariable) -> SDVariable:
    """Scales the kernel and the bias, and not the output."""
    norm, linear, bias = m["norm"], m["linear"], m.bound.get("bias")
    moved = m.bound.get("moved")
    fits = (moved or linear).outputs[0].shape == y.shape
    if (
        not fits
        or (axis := _kernel_axis(linear, moved.axes[norm.axis] if moved else norm.axis)) is None
    ):
        raise NoFit("the kernel alone does not decide the channel")
    x, kernel = linear.args
    wide = at_least_float32(y.dtype)
    mean, variance, scale, offset = (cast(vector, wide) for vector in norm.args[1:])
    if bias is not None:
        if any(n != 1 for a, n in enumerate(pad_rank(bias.shape, y.ndim)) if a != norm.axis):
            raise NoFit("the bias varies along another axis")
        mean = mean - cast(flatten(bias), wide)
    factor = scale * rsqrt(variance + norm.epsilon)
    others = [a for a in range(kernel.ndim) if a != axis]
    kernel = cast(cast(kernel, wide) * expand_dims(factor, others), x.dtype)
    scaled = cast(type(linear).of(x, kernel, **linear.attributes), y.dtype)
    scaled = Transpose.of(scaled, axes=moved.axes) if moved else scaled
    return scaled + per_channel(cast(offset - mean * factor, y.dtype), norm.axis, y.ndim)


fold_batch_norm = Fusion(
    {"batch_norm"},
    _NORMALISED,
    _build,
    private=lambda m: [m["x"], *m["linear"].outputs, *m.bound.get("moved", m["linear"]).outputs],
)
