"""Diagonals and triangles of matrices, which are the last two axes.

Diagonal `k` lies above the main one if `k` is positive, and below it if negative.
"""

from samediff.errors import SameDiffError
from samediff.graph import DTypeLike, Operand, SDVariable, as_variable, cast, promote
from samediff.graph.types import as_axes, as_int
from samediff.ops.array.creation import arange, float_or
from samediff.ops.array.joining import pad
from samediff.ops.array.scattering import put_along_axis
from samediff.ops.array.selection import where
from samediff.ops.array.shapes import flatten, reshape, transpose
from samediff.ops.array.sizes import Size, as_size, dims_of

__all__ = ["diag", "diagonal", "eye", "set_diag", "tri", "tril", "triu"]

V = SDVariable


def _diagonal_numbers(rows: Size, columns: Size | None) -> V:
    """For each element of a matrix, the diagonal that it lies on."""
    return arange(as_size(rows if columns is None else columns)) - arange(as_size(rows))[:, None]


def _matrix_dims(x: V) -> list[int | V]:
    if x.ndim < 2:
        raise SameDiffError(f"Expected a matrix, or a batch of them, but got {x}.")
    return dims_of(x)[-2:]


def eye(n: Size, m: Size | None = None, k: int | V = 0, dtype: DTypeLike | None = None) -> V:
    """An [n, m] matrix with ones on diagonal `k`; `m` defaults to `n`."""
    return cast(_diagonal_numbers(n, m) == as_size(k), float_or(dtype))


def tri(n: Size, m: Size | None = None, k: int | V = 0, dtype: DTypeLike | None = None) -> V:
    """An [n, m] matrix with ones on and below diagonal `k`."""
    return cast(_diagonal_numbers(n, m) <= as_size(k), float_or(dtype))


def tril(x: Operand, k: int | V = 0) -> V:
    """[..., n, m] with zeros above diagonal `k`."""
    x = as_variable(x)
    return where(_diagonal_numbers(*_matrix_dims(x)) <= as_size(k), x, False)


def triu(x: Operand, k: int | V = 0) -> V:
    """[..., n, m] with zeros below diagonal `k`."""
    x = as_variable(x)
    return where(_diagonal_numbers(*_matrix_dims(x)) >= as_size(k), x, False)


def _diagonal_length(rows: int | V, columns: int | V, k: int, x: V) -> int | V:
    rows, columns = (rows + k if k < 0 else rows), (columns - k if k > 0 else columns)
    if isinstance(rows, int) and isinstance(columns, int):
        return max(min(rows, columns), 0)
    if not k and x.shape[-1] == x.shape[-2] and x.shape[-1] is not None:
        return rows
    least = where(rows < columns, rows, columns)
    return where(least < 0, 0, least)


def diagonal(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> V:
    """A diagonal of the matrices on two axes, which give way to one new last axis."""
    x, k = as_variable(x), as_int(offset, "The offset")
    pair = as_axes((axis1, axis2), x.ndim)
    x = transpose(x, [*(axis for axis in range(x.ndim) if axis not in pair), *pair])
    rows, columns = _matrix_dims(x)
    steps = arange(_diagonal_length(rows, columns, k, x))
    return x[..., steps + max(-k, 0), steps + max(k, 0)]


def diag(x: Operand, k: int = 0) -> V:
    """A vector as diagonal `k` of a square matrix, or that diagonal of a matrix."""
    x, k = as_variable(x), as_int(k, "k")
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise SameDiffError(f"diag takes a vector or a matrix, not {x}. For batches, use set_diag.")
    columns = pad(x, (max(k, 0), max(-k, 0)))
    return where(eye(dims_of(columns)[0], k=k, dtype=bool), columns, False)


def set_diag(x: Operand, values: Operand) -> V:
    """[..., n, m] with `values` [..., min(n, m)] on the main diagonal."""
    x, values = promote(x, values)
    rows, columns = _matrix_dims(x)
    places = arange(_diagonal_length(rows, columns, 0, x)) * (columns + 1)
    flat = put_along_axis(flatten(x, -2), places[(None,) * (x.ndim - 2)], values)
    return reshape(flat, dims_of(x))
