"""Matrix factorisations. Vectors have no gradient where their values are repeated."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg

from samediff.errors import SameDiffError, choice
from samediff.graph import Gradients, Operand, SDVariable, Shape
from samediff.graph.types import surely_equal
from samediff.ops.array import swapaxes
from samediff.ops.linalg.matrices import MatrixOp, matrix_dims, smaller, square_dims

__all__ = ["cholesky", "eig", "eigh", "lu", "qr", "svd", "svdvals"]

V = SDVariable


class Cholesky(MatrixOp):
    """The lower Cholesky factor."""

    op_name, tensorflow_name = "cholesky", "Cholesky"

    def compute(self, x: jax.Array) -> list[jax.Array]:
        return [jnp.linalg.cholesky(x)]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        batch, n = square_dims(input_shapes[0])
        return [(*batch, n, n)]


class Lu(MatrixOp):
    """A permutation, a lower triangle with ones on its diagonal, and an upper triangle."""

    op_name, tensorflow_name = "lu", "Lu"

    def compute(self, x: jax.Array) -> list[jax.Array]:
        signature = "(m,n)->(m,m),(m,k),(k,n)"
        return list(jnp.vectorize(jax.scipy.linalg.lu, signature=signature)(x))

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        batch, m, n = matrix_dims(input_shapes[0])
        return [(*batch, m, m), (*batch, m, smaller(m, n)), (*batch, smaller(m, n), n)]


class Orthogonal(MatrixOp):
    """A factorisation whose orthogonal factors are, if `full`, filled up to squares."""

    full: bool = False

    def do_diff(self, gradients: Sequence[V]) -> Gradients:
        rows, columns = self.args[0].shape[-2:]
        if self.full and not surely_equal((rows,), (columns,)):
            raise SameDiffError(
                f"The {self} fills its factors up with arbitrary vectors, which have no gradient. "
                "Use svd(x, full_matrices=False) or qr(x, 'reduced')."
            )
        return super(Orthogonal, self.rebuilt(full=False)).do_diff(gradients)


class Qr(Orthogonal):
    """Orthonormal columns, and an upper triangle."""

    op_name, tensorflow_name = "qr", "Qr"

    def compute(self, x: jax.Array) -> list[jax.Array]:
        if x.shape[-2] >= x.shape[-1]:
            return list(jax.lax.linalg.qr(x, full_matrices=self.full))
        # JAX differentiates only square and tall matrices.
        square, rest = jnp.split(x, [x.shape[-2]], -1)
        q, r = jax.lax.linalg.qr(square, full_matrices=False)
        return [q, jnp.concatenate([r, jnp.matmul(q.mT, rest, precision="highest")], -1)]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        batch, m, n = matrix_dims(input_shapes[0])
        k = m if self.full else smaller(m, n)
        return [(*batch, m, k), (*batch, k, n)]


class Svd(Orthogonal):
    """Left singular vectors, singular values, and right singular vectors as rows."""

    op_name, tensorflow_name = "svd", "Svd"

    def compute(self, x: jax.Array) -> list[jax.Array]:
        return list(jnp.linalg.svd(x, self.full))

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        batch, m, n = matrix_dims(input_shapes[0])
        k = smaller(m, n)
        return [(*batch, m, m if self.full else k), (*batch, k), (*batch, n if self.full else k, n)]

    def pull_back(self, gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
        g_u, g, g_vt = gradients
        if g is None or g_u is not None or g_vt is not None:
            return super().pull_back(gradients, wanted)
        u, _, vt = self.rebuilt(full=False).outputs  # finite for repeated values too
        return [(u * g[..., None, :]) @ vt]


class SingularValues(MatrixOp):
    """The singular values alone."""

    op_name = "svdvals"

    def compute(self, x: jax.Array) -> list[jax.Array]:
        return [jnp.linalg.svdvals(x)]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        batch, m, n = matrix_dims(input_shapes[0])
        return [(*batch, smaller(m, n))]


class Eigh(MatrixOp):
    """The eigenvalues and eigenvectors of the input's symmetric part."""

    op_name, tensorflow_name = "eigh", "SelfAdjointEigV2"

    def compute(self, x: jax.Array) -> list[jax.Array]:
        return list(jnp.linalg.eigh(x))

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        batch, n = square_dims(input_shapes[0])
        return [(*batch, n), (*batch, n, n)]

    def pull_back(self, gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
        (g, g_vectors), vectors = gradients, self.outputs[1]
        if g is None or g_vectors is not None:
            return super().pull_back(gradients, wanted)
        return [(vectors * g[..., None, :]) @ swapaxes(vectors, -1, -2)]


@jax.custom_jvp
def _eigenpairs(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eig(x)
    return values, vectors


@_eigenpairs.defjvp
def _eigenpair_changes(primals: Any, tangents: Any) -> Any:
    """JAX has no rule for the vectors. This one is right up to their scale, which `Eig` fixes."""
    values, vectors = _eigenpairs(*primals)
    change = jnp.linalg.inv(vectors) @ tangents[0].astype(vectors.dtype) @ vectors
    gaps = values[..., None, :] - values[..., :, None]
    mixing = jnp.where(gaps == 0, 0, 1 / jnp.where(gaps == 0, 1, gaps))
    return (values, vectors), (change.diagonal(0, -2, -1), vectors @ (mixing * change))


class Eig(MatrixOp):
    """Eigenvalues and eigenvectors, with real and imaginary parts on a last axis."""

    op_name, tensorflow_name = "eig", "Eig"

    def compute(self, x: jax.Array) -> list[jax.Array]:
        values, vectors = _eigenpairs(x)
        if x.size:
            order = jnp.lexsort((values.imag, values.real))
            values = jnp.take_along_axis(values, order, -1)
            vectors = jnp.take_along_axis(vectors, order[..., None, :], -1)
            vectors /= jnp.take_along_axis(vectors, abs(vectors).argmax(-2, keepdims=True), -2)
            vectors /= jnp.linalg.norm(vectors, axis=-2, keepdims=True)
        return [jnp.stack([each.real, each.imag], -1) for each in (values, vectors)]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        batch, n = square_dims(input_shapes[0])
        return [(*batch, n, 2), (*batch, n, n, 2)]


def cholesky(x: Operand) -> V:
    """The lower triangle L with L @ L.T = x, for positive definite [..., n, n]; else NaN."""
    return Cholesky.of(x)


def lu(x: Operand) -> tuple[V, ...]:
    """[..., m, n] as p @ l @ u, with partial pivoting: p [m, m], l [m, k], u [k, n]."""
    return Lu.node(x).outputs


def qr(x: Operand, mode: str = "reduced") -> tuple[V, ...]:
    """[..., m, n] as q [m, k] @ r [k, n]; k is min(m, n), or m in mode "complete"."""
    return Qr.node(x, full=choice("mode", mode, ("reduced", "complete")) == "complete").outputs


def svd(x: Operand, full_matrices: bool = True) -> tuple[V, ...]:
    """[..., m, n] as u, s and vt, with s [min(m, n)] falling.

    With `full_matrices` u and vt are square, and have a gradient only if `x` is square too.
    """
    return Svd.node(x, full=bool(full_matrices)).outputs


def svdvals(x: Operand) -> V:
    """The singular values, falling: [..., m, n] to [..., min(m, n)]."""
    return SingularValues.of(x)


def eigh(x: Operand) -> tuple[V, ...]:
    """The rising eigenvalues [..., n] of symmetric [..., n, n], and eigenvectors as columns."""
    return Eigh.node(x).outputs


def eig(x: Operand) -> tuple[V, ...]:
    """Eigenvalues [..., n, 2] and eigenvectors [..., n, n, 2], as (real, imaginary) pairs.

    They are sorted by real, then imaginary part. Each vector is a column of length 1, whose
    largest entry is real and positive.
    """
    return Eig.node(x).outputs
