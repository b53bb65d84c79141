"""Running sums and products."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
from jax import lax

from samediff.graph import Gradients, Operand, SDVariable, Shape
from samediff.graph.rules import (
    AxisRule,
    axis_for_axis,
    axis_rule,
)
from samediff.graph.types import as_axis, at_least_float32
from samediff.ops.array import flatten
from samediff.ops.linear import KeepsDType
from samediff.ops.math.reductions import countable

__all__ = ["cumprod", "cumsum"]


class Cumulative(KeepsDType):
    """Combines each element with those before it along an axis."""

    precision = "full"
    neutral: ClassVar[int]
    axis: int = 0
    exclusive: bool = False
    reverse: bool = False

    @classmethod
    def along(cls, x: Operand, axis: int | None, exclusive: bool, reverse: bool) -> SDVariable:
        """Adds a node, with `axis` as users write it."""
        x = countable(x) if axis is not None else flatten(countable(x))
        axis = as_axis(axis or 0, x.ndim)
        return cls.of(x, axis=axis, exclusive=bool(exclusive), reverse=bool(reverse))

    def accumulate(self, x: jax.Array, running: Callable[..., jax.Array]) -> jax.Array:
        """Applies one of JAX's running reductions."""
        if not x.size:
            return x
        wide = x.astype(at_least_float32(x.dtype))
        if self.exclusive:
            shift = (-1, 1, 0) if self.reverse else (1, -1, 0)
            widths = [shift if axis == self.axis else (0, 0, 0) for axis in range(x.ndim)]
            wide = lax.pad(wide, wide.dtype.type(self.neutral), widths)
        return running(wide, self.axis, self.reverse).astype(x.dtype)

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [input_shapes[0]]


@axis_rule.register
def _cumulative_axes(op: Cumulative) -> AxisRule:
    return axis_for_axis(op, [op.axis])


class CumSum(Cumulative):
    """The running sum."""

    op_name, onnx_name, tensorflow_name = "cumsum", "CumSum", "Cumsum"
    neutral = 0

    def lower(self, x: jax.Array) -> jax.Array:
        return self.accumulate(x, lax.cumsum)

    def do_diff(self, gradients: Sequence[SDVariable]) -> Gradients:
        return [CumSum.along(gradients[0], self.axis, self.exclusive, not self.reverse)]


class CumProd(Cumulative):
    """The running product."""

    op_name, tensorflow_name = "cumprod", "Cumprod"
    neutral = 1

    def lower(self, x: jax.Array) -> jax.Array:
        return self.accumulate(x, lax.cumprod)


def cumsum(
    x: Operand, axis: int | None = None, exclusive: bool = False, reverse: bool = False
) -> SDVariable:
    """The running sum along `axis`, or over the flattened `x`.

    With `exclusive` an element's own value is left out; with `reverse` it runs from the end.

    >>> SameDiff().math.cumsum([1, 2, 3], exclusive=True).eval()
    array([0, 1, 3])
    """
    return CumSum.along(x, axis, exclusive, reverse)


def cumprod(
    x: Operand, axis: int | None = None, exclusive: bool = False, reverse: bool = False
) -> SDVariable:
    """The running product; the arguments are those of `cumsum`."""
    return CumProd.along(x, axis, exclusive, reverse)
