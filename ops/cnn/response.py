"""Normalisation across neighbouring channels."""

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, as_float, cast, widened
from samediff.graph.types import as_int
from samediff.ops.array import pad
from samediff.ops.math import square

__all__ = ["local_response_norm"]


def local_response_norm(
    x: Operand, size: int = 5, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> SDVariable:
    """[N, C, ...] divided by (bias + alpha mean(x²))^beta, the mean being over `size` channels.

    Channels beyond the ends count as 0. An even window has its odd channel after the centre.
    """
    x, size = as_float(x), as_int(size, "size", 1)
    if x.ndim < 2:
        raise SameDiffError(f"Expected [batch, channels, ...], but got {x}.")
    wide = widened(x)
    squares = pad(square(wide), [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    first, *others = (squares[:, start : start + 1 - size or None] for start in range(size))
    return cast(wide * (bias + alpha / size * sum(others, first)) ** -beta, x.dtype)
