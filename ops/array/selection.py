"""Choosing between arrays, element by element."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from samediff.graph import Gradients, Operand, SDVariable, as_variable, cast, known_value, promote
from samediff.graph.types import BOOL, is_concrete, surely_equal
from samediff.ops.array.sizes import broadcast_to
from samediff.ops.elementwise import Elementwise

if TYPE_CHECKING:
    from samediff.samediff import SameDiff

__all__ = ["where"]


class Where(Elementwise):
    """The second input where the first is true, and the third elsewhere."""

    op_name, onnx_name, tensorflow_name = "where", "Where", "SelectV2"

    def prepare(self, sd: SameDiff, inputs: Sequence[Operand]) -> Sequence[SDVariable]:
        return [cast(as_variable(inputs[0]), BOOL), *promote(*inputs[1:])]

    def lower(self, condition: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(condition, a, b)

    def simplify(self) -> Sequence[SDVariable] | None:
        condition, a, b = self.args
        value = None if condition.shape else known_value(condition)
        if value is None:
            return None
        chosen, other = (a, b) if value else (b, a)
        shape = self.outputs[0].shape
        if not other.shape or surely_equal(chosen.shape, shape):
            return [chosen]
        return [broadcast_to(chosen, shape)] if is_concrete(shape) else None

    def do_diff(self, gradients: Sequence[SDVariable]) -> Gradients:
        condition, (g,) = self.args[0], gradients
        return [None, where(condition, g, 0), where(condition, 0, g)]


class Switch(Where):
    """One of two values of the same shape, by a scalar flag that the compiler knows."""

    op_name, onnx_name, tensorflow_name = "switch", "Where", "SelectV2"

    def simplify(self) -> Sequence[SDVariable] | None:
        flag = known_value(self.args[0])
        return None if flag is None else [self.args[1 if flag else 2]]


def where(condition: Operand, a: Operand, b: Operand) -> SDVariable:
    """`a` where `condition` is true and `b` elsewhere; all three broadcast.

    Both are computed. If one may be NaN where it is not chosen, so may the gradient: guard its
    input with another `where`, or use `sd.cond`.
    """
    return Where.of(condition, a, b)
