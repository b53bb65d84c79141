"""Linear systems, inverses and determinants. A singular matrix gives inf or NaN, not an error."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from samediff.errors import SameDiffError
from samediff.graph import Gradients, Operand, SDVariable, Shape, promote
from samediff.graph.rules import AxisRule, axis_rule
from samediff.graph.types import broadcast, may_equal, unify
from samediff.ops.array import swapaxes
from samediff.ops.linalg.matrices import MatrixOp, matrix_dims, square_dims
from samediff.ops.linalg.spectra import unit_scale

__all__ = ["det", "inv", "lstsq", "pinv", "slogdet", "solve", "solve_triangular"]

V = SDVariable


class Determinant(MatrixOp):
    """The determinant."""

    op_name, onnx_name, tensorflow_name = "det", "Det", "MatrixDeterminant"

    def compute(self, x: jax.Array) -> list[jax.Array]:
        return [jnp.linalg.det(x) if x.size else jnp.ones(x.shape[:-2])]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [square_dims(input_shapes[0])[0]]


class LogDeterminant(MatrixOp):
    """The determinant's sign, and the logarithm of its magnitude."""

    op_name, tensorflow_name = "slogdet", "LogMatrixDeterminant"

    def compute(self, x: jax.Array) -> list[jax.Array]:
        if x.shape[-1] == 2:  # JAX would multiply this size out, which may overflow
            x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, 1)] * 2).at[..., 2, 2].set(1)
        return list(jnp.linalg.slogdet(x))

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [square_dims(input_shapes[0])[0]] * 2


class Inverse(MatrixOp):
    """The inverse."""

    op_name, tensorflow_name = "inv", "MatrixInverse"

    def compute(self, x: jax.Array) -> list[jax.Array]:
        return [jnp.linalg.inv(x)]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        batch, n = square_dims(input_shapes[0])
        return [(*batch, n, n)]

    def do_diff(self, gradients: Sequence[V]) -> Gradients:
        transposed = swapaxes(self.outputs[0], -1, -2)
        return [-(transposed @ gradients[0] @ transposed)]


class PseudoInverse(MatrixOp):
    """The Moore-Penrose inverse."""

    op_name = "pinv"
    rtol: float | None = None

    def compute(self, x: jax.Array) -> list[jax.Array]:
        scale = unit_scale(x)  # its gradient holds squares of the result
        return [jnp.linalg.pinv(x * scale, self.rtol) * scale]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        batch, rows, columns = matrix_dims(input_shapes[0])
        return [(*batch, columns, rows)]


class Solve(MatrixOp):
    """The x for which a @ x = b. With `triangle`, only that half of `a` is read."""

    op_name, tensorflow_name = "solve", "MatrixSolve"
    triangle: str | None = None

    def compute(self, a: jax.Array, b: jax.Array) -> list[jax.Array]:
        batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
        if self.triangle is None:
            return [jnp.linalg.solve(a, b)]
        lower = self.triangle == "lower"
        return [jax.lax.linalg.triangular_solve(a, b, left_side=True, lower=lower)]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        (batch, n), (others, rows, k) = square_dims(input_shapes[0]), matrix_dims(input_shapes[1])
        if not may_equal((n,), (rows,)):
            raise SameDiffError(f"the right-hand side must have {n} rows")
        return [(*broadcast(batch, others), *unify((n,), (rows,)), k)]


@axis_rule.register
def _solve_axes(op: Solve) -> AxisRule:
    rank = op.outputs[0].ndim - 2
    a, b = (range(rank + 2 - x.ndim, rank) for x in op.args)
    return AxisRule([[*a, "i", "j"], [*b, "i", "k"]], [[*range(rank), "j", "k"]], ["i", "j"])


def det(x: Operand) -> V:
    """The determinant: [..., n, n] to [...]."""
    return Determinant.of(x)


def slogdet(x: Operand) -> tuple[V, V]:
    """The sign of the determinant and the logarithm of its magnitude, each [...]."""
    sign, logarithm = LogDeterminant.node(x).outputs
    return sign, logarithm


def inv(x: Operand) -> V:
    """The inverse of each matrix of [..., n, n]."""
    return Inverse.of(x)


def pinv(x: Operand, rtol: float | None = None) -> V:
    """The pseudo-inverse: [..., m, n] to [..., n, m].

    Singular values below `rtol` times the largest count as 0; by default 10 max(m, n) epsilon.
    """
    return PseudoInverse.of(x, rtol=None if rtol is None else float(rtol))


def _solve(a: Operand, b: Operand, triangle: str | None) -> V:
    a, b = promote(a, b, to_float=True)
    if b.ndim == 1:
        return Solve.of(a, b[:, None], triangle=triangle)[..., 0]
    return Solve.of(a, b, triangle=triangle)


def solve(a: Operand, b: Operand) -> V:
    """The x for which a @ x = b, from a [..., n, n] and b [..., n, k] or [n]."""
    return _solve(a, b, None)


def solve_triangular(a: Operand, b: Operand, lower: bool = False) -> V:
    """As `solve`, reading only the upper triangle of `a`, or the lower."""
    return _solve(a, b, "lower" if lower else "upper")


def lstsq(a: Operand, b: Operand, rtol: float | None = None) -> V:
    """The shortest x that brings a @ x nearest to b; a is [..., m, n], b [..., m, k] or [m]."""
    a, b = promote(a, b, to_float=True)
    return pinv(a, rtol) @ b
