"""Reductions over axes."""

import builtins
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from samediff.errors import SameDiffError
from samediff.graph import (
    DType,
    Gradients,
    Operand,
    SDVariable,
    Shape,
    as_float,
    as_variable,
    cast,
    widened,
)
from samediff.graph.rules import AxisRule, axis_rule
from samediff.graph.types import (
    BOOL,
    FLOATS,
    INT32,
    INT64,
    NARROW,
    as_axes,
    as_axis,
    at_least_float32,
)
from samediff.graph.variable import Axes
from samediff.ops.array import (
    broadcast_to,
    expand_dims,
    flatten,
    reshape,
    shape,
    size,
    squeeze,
    where,
)
from samediff.ops.linear import KeepsDType
from samediff.ops.math.arithmetic import maximum, minimum
from samediff.ops.math.comparison import isfinite
from samediff.ops.math.unary import exp, log, sqrt, square

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "logsumexp",
    "max",
    "mean",
    "min",
    "prod",
    "std",
    "sum",
    "var",
]

V = SDVariable


class Reduction(KeepsDType):
    """Combines the input's elements along `axes`."""

    axes: tuple[int, ...]
    keepdims: bool = False

    @classmethod
    def over(cls, x: Operand, axis: Axes, keepdims: bool) -> Self:
        """Adds a node, with `axis` as users write it."""
        x = as_variable(x)
        return cls.node(x, axes=sorted(as_axes(axis, x.ndim)), keepdims=bool(keepdims))

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        axes, dims = as_axes(self.axes, len(input_shapes[0])), enumerate(input_shapes[0])
        return [tuple(1 if a in axes else dim for a, dim in dims if self.keepdims or a not in axes)]

    def aligned(self, reduced: V) -> V:
        """A value shaped like the output, made to broadcast against the input."""
        return reduced if self.keepdims else expand_dims(reduced, self.axes)


@axis_rule.register
def _reduction_axes(op: Reduction) -> AxisRule:
    axes = range(op.args[0].ndim)
    mixed = as_axes(op.axes, len(axes))
    kept = [a for a in axes if op.keepdims or a not in mixed]
    return AxisRule(
        [axes], [kept], mixed, reordered=lambda places: {"axes": sorted(places[a] for a in mixed)}
    )


class Sum(Reduction):
    """The sum."""

    op_name, onnx_name, tensorflow_name = "sum", "ReduceSum", "Sum"
    precision = "full"

    def lower(self, x: jax.Array) -> jax.Array:
        return jnp.sum(x, self.axes, at_least_float32(x.dtype), keepdims=self.keepdims).astype(
            x.dtype
        )

    def do_diff(self, gradients: Sequence[V]) -> Gradients:
        return [broadcast_to(self.aligned(gradients[0]), shape(self.args[0]))]


class Mean(Reduction):
    """The mean."""

    op_name, onnx_name, tensorflow_name = "mean", "ReduceMean", "Mean"
    promotion = "float"
    precision = "full"

    def lower(self, x: jax.Array) -> jax.Array:
        return jnp.mean(x, self.axes, keepdims=self.keepdims)

    def do_diff(self, gradients: Sequence[V]) -> Gradients:
        (x,) = self.args
        wide = at_least_float32(x.dtype)  # the count may not fit in 16 bits
        share = cast(gradients[0], wide) / cast(size(x, self.axes), wide)
        return [broadcast_to(self.aligned(cast(share, x.dtype)), shape(x))]


class Prod(Reduction):
    """The product."""

    op_name, onnx_name, tensorflow_name = "prod", "ReduceProd", "Prod"
    precision = "full"

    def lower(self, x: jax.Array) -> jax.Array:
        return jnp.prod(x, self.axes, at_least_float32(x.dtype), keepdims=self.keepdims).astype(
            x.dtype
        )


class Extreme(Reduction):
    """A reduction that picks an element, and so needs one."""

    @property
    def needs_an_element(self) -> bool:
        """Whether an empty axis is an error."""
        return self.attributes.get("initial") is None

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        if self.needs_an_element and 0 in (input_shapes[0][axis] for axis in self.axes):
            raise SameDiffError("an empty axis has no extreme")
        return super().calculate_output_shape(input_shapes)

    def do_diff(self, gradients: Sequence[V]) -> Gradients:
        (x,), (y,) = self.args, self.outputs
        is_extreme = x == self.aligned(y)
        ties = cast(sum(is_extreme, self.axes, keepdims=True), x.dtype)
        return [where(is_extreme, self.aligned(gradients[0]) / maximum(ties, 1), 0)]


class Max(Extreme):
    """The largest element."""

    op_name, onnx_name, tensorflow_name = "max", "ReduceMax", "Max"
    initial: float | None = None  # what an empty axis gives

    def lower(self, x: jax.Array) -> jax.Array:
        return jnp.max(x, self.axes, keepdims=self.keepdims, initial=self.initial)


class Min(Extreme):
    """The smallest element."""

    op_name, onnx_name, tensorflow_name = "min", "ReduceMin", "Min"
    initial: float | None = None

    def lower(self, x: jax.Array) -> jax.Array:
        return jnp.min(x, self.axes, keepdims=self.keepdims, initial=self.initial)


class ArgExtreme(Extreme):
    """The first index of the largest or smallest element along one axis."""

    op_name = "arg_extreme"
    largest: bool = True

    def lower(self, x: jax.Array) -> jax.Array:
        # Found as int32, which lowers the same whether or not JAX has 64-bit types on.
        pick = jax.lax.argmax if self.largest else jax.lax.argmin
        indices = pick(x, self.axes[0], INT32 if x.shape[self.axes[0]] < 2**31 else INT64)
        return jnp.expand_dims(indices, self.axes if self.keepdims else ()).astype(INT64)

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [INT64]


def countable(x: Operand) -> V:
    """`x` in a dtype that can hold its sum."""
    x = as_variable(x)
    return x if x.dtype in FLOATS | NARROW or x.dtype.itemsize >= 4 else cast(x, INT32)


def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> V:
    """The sum over `axis`, or over everything. Booleans and narrow integers add up as int32."""
    return Sum.over(countable(x), axis, keepdims).output_variable()


def prod(x: Operand, axis: Axes = None, keepdims: bool = False) -> V:
    """The product over `axis`, or over everything."""
    return Prod.over(countable(x), axis, keepdims).output_variable()


def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> V:
    """The mean over `axis`, or over everything."""
    return Mean.over(x, axis, keepdims).output_variable()


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> V:
    """The largest element; ties share the gradient."""
    return Max.over(x, axis, keepdims).output_variable()


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> V:
    """The smallest element; ties share the gradient."""
    return Min.over(x, axis, keepdims).output_variable()


def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> V:
    """Whether any element is nonzero."""
    return sum(cast(as_variable(x), BOOL), axis, keepdims) > 0


def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> V:
    """Whether every element is nonzero."""
    return ~any(~cast(as_variable(x), BOOL), axis, keepdims)


def _arg_extreme(x: Operand, axis: int | None, keepdims: bool, largest: bool) -> V:
    x = as_variable(x)
    if axis is not None:
        return ArgExtreme.of(x, axes=(as_axis(axis, x.ndim),), keepdims=keepdims, largest=largest)
    flat = ArgExtreme.of(flatten(x), axes=(0,), largest=largest)
    return reshape(flat, (1,) * x.ndim) if keepdims else flat


def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> V:
    """The first index of the largest element along `axis`, or in the flattened `x`."""
    return _arg_extreme(x, axis, keepdims, largest=True)


def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> V:
    """The first index of the smallest element along `axis`, or in the flattened `x`."""
    return _arg_extreme(x, axis, keepdims, largest=False)


def rescaled(x: V, axis: Axes, power: float = 2) -> tuple[V, V]:
    """`x` over a scale, and that scale, such that its powers can be added up along `axis`.

    The scale is 1 for ordinary sizes. It has no gradient, which a homogeneous result never misses.
    """
    axes, bits = sorted(as_axes(axis, x.ndim)), jnp.finfo(x.dtype)
    if power > 0:
        peak = Max.of(abs(x), axes=axes, keepdims=True, initial=0.0).stop_gradient()
    else:
        peak = Min.of(abs(x), axes=axes, keepdims=True, initial=float("inf")).stop_gradient()
    edge, tiny = 2 ** (bits.maxexp / 4 / builtins.max(abs(power), 1)), float(bits.tiny)
    is_extreme = isfinite(peak) & (peak > 0) & ((peak > edge) | (peak < 1 / edge))
    scale = where(is_extreme, minimum(peak, 1 / tiny), 1)  # whose reciprocal must not vanish
    return x / scale, scale


def _variance(x: V, axis: Axes, ddof: int, keepdims: bool) -> V:
    squares = sum(square(x - mean(x, axis, keepdims=True)), axis, keepdims)
    return squares / cast(maximum(size(x, axis) - ddof, 0), x.dtype)


def var(x: Operand, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> V:
    """The variance, with the count less `ddof` as divisor."""
    x = as_float(x)
    return cast(_variance(widened(x), axis, ddof, keepdims), x.dtype)


def std(x: Operand, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> V:
    """The standard deviation. Its gradient is 0 where all elements are equal."""
    x = as_float(x)
    scaled, scale = rescaled(widened(x), axis)
    result = cast(safe_sqrt(_variance(scaled, axis, ddof, keepdims=True)) * scale, x.dtype)
    return result if keepdims else squeeze(result, as_axes(axis, x.ndim))


def safe_sqrt(x: V) -> V:
    """The square root, with gradient 0 at 0."""
    return where(x == 0, 0, sqrt(where(x == 0, 1, x)))


def length(x: V, axis: Axes, keepdims: bool = False) -> V:
    """The Euclidean length, with gradient 0 at a zero vector."""
    _, scaled_length, scale = measured(x, axis)
    result = scaled_length * scale
    return result if keepdims else squeeze(result, as_axes(axis, x.ndim))


def measured(x: V, axis: Axes) -> tuple[V, V, V]:
    """`x` rescaled, the length of that, and the scale. They all keep the axes."""
    scaled, scale = rescaled(x, axis)
    return scaled, safe_sqrt(sum(square(scaled), axis, keepdims=True)), scale


def logsumexp(x: Operand, axis: Axes = None, keepdims: bool = False) -> V:
    """log(sum(exp(x))), without overflow. A row of -inf gives -inf, and no gradient."""
    x = as_float(x)
    axes = as_axes(axis, x.ndim)
    wide = widened(x)
    peak = Max.of(wide, axes=sorted(axes), keepdims=True, initial=float("-inf")).stop_gradient()
    shift = where(isfinite(peak), peak, 0)
    gaps = wide - shift
    # XLA may fuse a product that made `x` into the subtraction, which then misses 0.
    gaps = x.sd.gradient.straight_through(where(wide == shift, 0, gaps), gaps)
    total = sum(exp(gaps), axes, keepdims=True)
    result = where(total == 0, float("-inf"), log(where(total == 0, 1, total)) + shift)
    return cast(result if keepdims else squeeze(result, axes), x.dtype)
