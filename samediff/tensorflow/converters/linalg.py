"""Factorisations and linear systems. A singular matrix gives inf or NaN, not an error."""

from samediff.errors import SameDiffError
from samediff.graph import DType, SDVariable, cast
from samediff.graph.types import INT32
from samediff.importing.values import fixed_dim
from samediff.ops import array, linalg, math
from samediff.ops.array.sizes import dims_of
from samediff.ops.steering import steered_to
from samediff.tensorflow.converters.diagonals import Band
from samediff.tensorflow.converters.products import turned
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable


def _from_lower(x: V) -> V:
    """TensorFlow reads one triangle of a symmetric matrix, where we average the two."""
    return array.where(array.tri(array.size(x, -1), dtype=bool), x, turned(x))


@converter("Cholesky")
def cholesky(node: Node, x: V) -> V:
    """Its gradient is symmetric all the same."""
    return linalg.cholesky(steered_to(_from_lower(x), x))


@converter("SelfAdjointEigV2")
def eigh(node: Node, x: V, *, compute_v: bool = True) -> dict[str, V]:
    values, vectors = linalg.eigh(_from_lower(x))
    return {"e": values, "v": vectors} if compute_v else {"e": values}


@converter("Svd")
def svd(node: Node, x: V, *, compute_uv: bool = True, full_matrices: bool = False) -> dict[str, V]:
    if not compute_uv:
        return {"s": linalg.svdvals(x)}
    u, s, vt = linalg.svd(x, full_matrices)
    return {"s": s, "u": u, "v": turned(vt)}


@converter("Qr")
def qr(node: Node, x: V, *, full_matrices: bool = False) -> dict[str, V]:
    q, r = linalg.qr(x, "complete" if full_matrices else "reduced")
    return {"q": q, "r": r}


@converter("Lu")
def lu(node: Node, x: V, *, output_idx_type: DType = INT32) -> dict[str, V]:
    permutation, lower, upper = linalg.lu(x)
    rows = cast(math.argmax(permutation, -2), output_idx_type)
    return {"lu": array.tril(lower, -1) + upper, "p": rows}


@converter("MatrixDeterminant")
def determinant(node: Node, x: V) -> V:
    return linalg.det(x)


@converter("LogMatrixDeterminant")
def log_determinant(node: Node, x: V) -> dict[str, V]:
    sign, logarithm = linalg.slogdet(x)
    return {"sign": sign, "log_abs_determinant": logarithm}


@converter("MatrixInverse")
def inverse(node: Node, x: V, *, adjoint: bool = False) -> V:
    return linalg.inv(turned(x, adjoint))


@converter("MatrixSolve")
def solve(node: Node, a: V, b: V, *, adjoint: bool = False) -> V:
    return linalg.solve(turned(a, adjoint), b)


@converter("MatrixTriangularSolve")
def solve_triangular(node: Node, a: V, b: V, *, lower: bool = True, adjoint: bool = False) -> V:
    return linalg.solve_triangular(turned(a, adjoint), b, lower != adjoint)


@converter("MatrixSolveLs")
def least_squares(node: Node, a: V, b: V, penalty: V, *, fast: bool = True) -> V:
    """Only the `fast` way, by the normal equations, has a penalty."""
    if not fast:
        return linalg.lstsq(a, b)
    rows, columns = fixed_dim(a, -2), fixed_dim(a, -1)
    ridge = cast(penalty, a.dtype) * array.eye(min(rows, columns), dtype=a.dtype)
    if rows >= columns:
        return linalg.solve(turned(a) @ a + ridge, turned(a) @ b)
    return turned(a) @ linalg.solve(a @ turned(a) + ridge, b)


@converter("TridiagonalSolve")
def solve_tridiagonal(
    node: Node, diagonals: V, b: V, *, partial_pivoting: bool = True, perturb_singular: bool = False
) -> V:
    """As a dense system, which always pivots."""
    if perturb_singular:
        raise SameDiffError("perturb_singular=True is not supported")
    size, zero = dims_of(diagonals)[-1], array.zeros((), b.dtype)
    return linalg.solve(Band(-1, 1, "left_right").unpacked(diagonals, size, size, zero), b)


@converter("TridiagonalMatMul")
def multiply_tridiagonal(node: Node, above: V, main: V, below: V, x: V) -> V:
    batch = [(0, 0)] * (x.ndim - 2)
    ahead = array.pad(turned(above)[..., :-1, :] * x[..., 1:, :], [*batch, (0, 1), (0, 0)])
    behind = array.pad(turned(below)[..., 1:, :] * x[..., :-1, :], [*batch, (1, 0), (0, 0)])
    return turned(main) * x + ahead + behind


@converter("Cross")
def cross(node: Node, a: V, b: V) -> V:
    return linalg.cross(a, b)
