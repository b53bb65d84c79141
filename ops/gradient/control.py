"""Ops that leave a value as it is, and change the gradient that flows back through it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from samediff.errors import SameDiffError
from samediff.graph import (
    DType,
    Gradients,
    Operand,
    SDVariable,
    Shape,
    Subgraph,
    as_float,
    as_variable,
    cast,
    promote,
    widened,
)
from samediff.graph.context import next_serial
from samediff.graph.subgraph import enclose, parameter
from samediff.graph.types import HostArray, unify
from samediff.ops.array import zeros_like
from samediff.ops.gradient.recompute import checkpoint
from samediff.ops.linear import KeepsDType
from samediff.ops.math import clip, maximum, sqrt, square

__all__ = [
    "barrier", "checkpoint", "clip_by_norm", "clip_by_value", "custom", "reverse",
    "scale", "stop", "straight_through",
]  # fmt: skip

V = SDVariable


class GradientControl(KeepsDType):
    """Gives its first input. Any others serve the gradient alone."""

    def lower(self, x: jax.Array, *others: jax.Array) -> jax.Array:
        return x

    def fold(self, x: HostArray, *others: HostArray) -> HostArray:
        return x

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [input_shapes[0]]


class StopGradient(GradientControl):
    """The identity, through which no gradient flows."""

    op_name, tensorflow_name = "stop_gradient", "StopGradient"

    def lower(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        return jax.lax.stop_gradient(x)

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return list(input_types)

    def do_diff(self, gradients: Sequence[V]) -> Gradients:
        return [self.sd.array.zeros_like(self.args[0])]


def stop(x: Operand) -> V:
    """`x`, with no gradient behind it."""
    return StopGradient.of(x)


class GradientBarrier(GradientControl):
    """The identity, which refuses to be differentiated."""

    op_name, tensorflow_name = "gradient_barrier", "PreventGradient"
    message: str = ""

    def do_diff(self, gradients: Sequence[V]) -> Gradients:
        advice = self.message or "Stop the gradient before it, or remove the barrier."
        raise SameDiffError(f"A gradient reached the {self}. {advice}")


def barrier(x: Operand, message: str = "") -> V:
    """`x`; asking for a gradient that would flow through it is an error with `message`."""
    return GradientBarrier.of(x, message=message)


class CustomGradient(GradientControl):
    """Gives its first input, and sends the gradient to the next `targets` inputs through `rule`.

    `rule` takes the gradient, the output, and the inputs that follow the targets.
    """

    op_name = "custom_gradient"
    precision = "declared"
    rule: Subgraph
    targets: int
    is_linear: bool = False  # in the gradient, so that scaling the loss does not disturb it

    def do_diff(self, gradients: Sequence[V]) -> Gradients:
        captured = self.args[1 + self.targets :]
        return [
            None,
            *self.rule(gradients[0], self.outputs[0], *captured),
            *(None for _ in captured),
        ]


def custom(value: Operand, inputs: V | Sequence[V], gradient: Callable[[V, V], Any]) -> V:
    """`value`, with the gradients for `inputs` given by `gradient(g, output)`.

    `g` is the gradient that arrives. The function builds graph ops, and returns one gradient or
    None per input. Nothing flows through the nodes that computed `value`.

    >>> sd = SameDiff()
    >>> x = sd.var("x", 100.0)
    >>> y = sd.math.log(1 + sd.math.exp(x))
    >>> y = sd.gradient.custom(y, x, lambda g, y: g * sd.nn.sigmoid(x))
    >>> float(sd.grad(y, x).eval())
    1.0
    """
    return with_rule(value, inputs, gradient, is_linear=False)


def with_rule(
    value: Operand, inputs: V | Sequence[V], gradient: Callable[[V, V], Any], is_linear: bool
) -> V:
    """As `custom`, for a rule that may be known to be linear."""
    value = as_float(value)
    targets = [inputs] if isinstance(inputs, V) else list(inputs)
    since = next_serial()
    parameters = parameter(value), parameter(value)
    returned = gradient(*parameters)
    found = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(found) != len(targets):
        raise SameDiffError(
            f"The function must return {len(targets)} gradients, one per input, not {len(found)}."
        )
    results = [
        zeros_like(x) if g is None else as_variable(g, x.dtype)
        for g, x in zip(found, targets, strict=True)
    ]
    (rule,), captured = enclose(parameters, results, since=since, keep_all=True)
    return CustomGradient.of(
        value, *targets, *captured, rule=rule, targets=len(targets), is_linear=is_linear
    )


def _transforming(x: Operand, transform: Callable[[V], V], is_linear: bool = False) -> V:
    x = as_float(x)
    return with_rule(x, x, lambda g, _: cast(transform(g), g.dtype), is_linear)


def scale(x: Operand, factor: Operand) -> V:
    """`x`, with its gradient multiplied by `factor`, which may be a variable."""
    return _transforming(x, lambda g: g * factor, is_linear=True)


def reverse(x: Operand) -> V:
    """`x`, with its gradient negated."""
    return scale(x, -1)


def clip_by_value(x: Operand, low: Operand, high: Operand) -> V:
    """`x`, with each element of its gradient held between `low` and `high`."""
    if isinstance(low, int | float) and isinstance(high, int | float) and low > high:
        raise SameDiffError(f"The lower bound {low} is above the upper bound {high}.")
    return _transforming(x, lambda g: clip(g, low, high))


def clip_by_norm(x: Operand, max_norm: Operand) -> V:
    """`x`, with its gradient scaled down wherever its Euclidean norm exceeds `max_norm`."""
    if isinstance(max_norm, int | float) and max_norm <= 0:
        raise SameDiffError(f"max_norm must be positive, but is {max_norm}.")

    def clipped(g: V) -> V:
        g, limit = promote(widened(g), max_norm)
        return g * (limit / sqrt(maximum(square(g).sum(), square(limit))))

    return _transforming(x, clipped)


def straight_through(value: Operand, surrogate: Operand) -> V:
    """The value of the first with the gradient of the second, as for rounding in training."""
    surrogate = as_float(surrogate)
    value = cast(as_variable(value, surrogate.dtype), surrogate.dtype)
    unify(value.shape, surrogate.shape)
    return with_rule(value, surrogate, lambda g, _: g, is_linear=True)
