"""Products of two arrays. Each is a contraction, and so are its gradients."""

import string
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from samediff.errors import SameDiffError
from samediff.graph import Dim, Gradients, Operand, SDVariable, Shape
from samediff.graph.rules import AxisRule, axis_rule, mark_as_product
from samediff.graph.types import BFLOAT16, FLOAT16, FLOAT32, broadcast, may_equal
from samediff.ops.linear import KeepsDType

__all__ = ["matmul"]

LETTERS = string.ascii_letters


class Subscripts(NamedTuple):
    """One letter per axis, as in einsum. Each letter is in at least two of the three."""

    a: str
    b: str
    out: str


class Product(KeepsDType):
    """Multiplies two arrays, and sums over the axes that the output lacks."""

    promotion = "same"
    precision = "low"

    @property
    def subscripts(self) -> Subscripts:
        """Which axes of the inputs and the output correspond."""
        raise NotImplementedError

    def lower(self, a: jax.Array, b: jax.Array) -> jax.Array:
        result, (left, right) = a.dtype, (_before_cast(x).dtype for x in self.args)
        if result == FLOAT32 and left == right and left in (FLOAT16, BFLOAT16):
            a, b = a.astype(left), b.astype(right)  # the same numbers, at 16 bits' speed
        first, second, out = self.subscripts
        # XLA would copy both operands of a weight's gradient to join their leading axes.
        while len(first) > 1 and first[:2] == second[:2] and {*first[:2]}.isdisjoint(out):
            a, b = (x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for x in (a, b))
            first, second = first[1:], second[1:]
        equation = f"{first},{second}->{out}"
        return jnp.einsum(equation, a, b, preferred_element_type=result)

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        letters, (a, b) = self.subscripts, input_shapes
        dims: dict[str, Dim] = dict(zip(letters.a, a, strict=True))
        for letter, dim in zip(letters.b, b, strict=True):
            other = dims.setdefault(letter, dim)
            stretches = letter in letters.out and 1 in (dim, other)
            if not stretches and not may_equal((dim,), (other,)):
                raise SameDiffError(f"shapes {a} and {b} do not fit: size {other} meets size {dim}")
            (dims[letter],) = broadcast((dim,), (other,))
        return [tuple(dims[letter] for letter in letters.out)]

    def do_diff(self, gradients: Sequence[SDVariable]) -> Gradients:
        (a, b), (g,), s = self.args, gradients, self.subscripts
        return [
            contract(g, b, Subscripts(s.out, s.b, s.a)),
            contract(a, g, Subscripts(s.a, s.out, s.b)),
        ]


mark_as_product(Product)


def _before_cast(x: SDVariable) -> SDVariable:
    return x.op.args[0] if x.op and x.op.op_name == "cast" else x


@axis_rule.register
def _product_axes(op: Product) -> AxisRule:
    return AxisRule(op.subscripts[:2], [op.subscripts.out])


class Contract(Product):
    """The product that `equation` describes."""

    op_name, onnx_name, tensorflow_name = "contract", "Einsum", "Einsum"
    equation: str

    @property
    def subscripts(self) -> Subscripts:
        return Subscripts(*self.equation.replace("->", ",").split(","))


def contract(a: SDVariable, b: SDVariable, subscripts: Subscripts) -> SDVariable:
    """The product of `a` and `b` over the letters that the output lacks."""
    return Contract.of(a, b, equation="{},{}->{}".format(*subscripts))


class MatMul(Product):
    """The matrix product, as NumPy's."""

    op_name, onnx_name, tensorflow_name = "matmul", "MatMul", "BatchMatMulV2"

    @property
    def subscripts(self) -> Subscripts:
        a, b = (arg.ndim for arg in self.args)
        if not a or not b:
            raise SameDiffError("a scalar has no matrix product; use *")
        batch = LETTERS[: max(a, b, 2) - 2]
        rows, columns = "X" * (a > 1), "Z" * (b > 1)
        left, right = (batch[len(batch) - max(rank - 2, 0) :] for rank in (a, b))
        return Subscripts(f"{left}{rows}Y", f"{right}Y{columns}", batch + rows + columns)


def matmul(a: Operand, b: Operand) -> SDVariable:
    """`a @ b`: [..., m, k] and [..., k, n] to [..., m, n]. Vectors and batches follow NumPy."""
    return MatMul.of(a, b)
