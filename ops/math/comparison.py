"""Predicates. They give booleans, and so pass no gradient."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from samediff.ops.elementwise import BinaryFunction, UnaryFunction, binary, known_as, unary

__all__ = [
    "equal", "greater", "greater_equal", "isfinite", "isinf", "isnan", "less", "less_equal",
    "logical_and", "logical_not", "logical_or", "logical_xor", "not_equal",
]  # fmt: skip


def _relation(name: str, doc: str, onnx: str | None, tensorflow: str | None = "") -> BinaryFunction:
    lower: Callable[[jax.Array, jax.Array], jax.Array] = getattr(jnp, name)
    return binary(name, doc, lower, None, is_predicate=True, **known_as(onnx, tensorflow))


def _property(name: str, doc: str, onnx: str | None, tensorflow: str) -> UnaryFunction:
    fields = {"is_predicate": True, "promotion": "same", **known_as(onnx, tensorflow)}
    return unary(name, doc, getattr(jnp, name), None, **fields)


equal = _relation("equal", "a == b.", "Equal")
not_equal = _relation("not_equal", "a != b.", None, "NotEqual")
less = _relation("less", "a < b.", "Less")
less_equal = _relation("less_equal", "a <= b.", "LessOrEqual", "LessEqual")
greater = _relation("greater", "a > b.", "Greater")
greater_equal = _relation("greater_equal", "a >= b.", "GreaterOrEqual", "GreaterEqual")
logical_and = _relation("logical_and", "Whether both are nonzero.", "And", "LogicalAnd")
logical_or = _relation("logical_or", "Whether either is nonzero.", "Or", "LogicalOr")
logical_xor = _relation("logical_xor", "Whether exactly one is nonzero.", "Xor", None)
logical_not = _property("logical_not", "Whether x is zero.", "Not", "LogicalNot")
isnan = _property("isnan", "Whether x is NaN.", "IsNaN", "IsNan")
isinf = _property("isinf", "Whether x is infinite.", "IsInf", "IsInf")
isfinite = _property("isfinite", "Whether x is neither NaN nor infinite.", None, "IsFinite")
