"""What onnxruntime's ops on attention heads share. Ours take them as [B, T, heads, D]."""

from samediff.errors import SameDiffError
from samediff.graph import SDVariable, cast
from samediff.graph.types import BOOL
from samediff.importing.values import fixed_dim
from samediff.ops import array
from samediff.ops.array.sizes import dims_of

V = SDVariable


def refuse(**options: V | float | str | None) -> None:
    """Raises if the node sets any of these inputs or attributes."""
    for name, value in options.items():
        if isinstance(value, V) or value:
            what = f"the input {name}" if isinstance(value, V) else f"{name}={value!r}"
            raise SameDiffError(
                f"{what} is not supported. Import the model as it was before onnxruntime "
                "optimised it, or write a converter with samediff.onnx.converter"
            )


def split_heads(x: V, count: int) -> V:
    """[B, T, count · D] as [B, T, count, D]."""
    if x.ndim != 3 or count < 1 or fixed_dim(x, 2) % count:
        raise SameDiffError(f"it needs [batch, length, {count} heads * size], but gets {x}")
    return x.reshape([*dims_of(x)[:2], count, fixed_dim(x, 2) // count])


def join_heads(x: V) -> V:
    """Undoes `split_heads`."""
    batch, length, count, size = dims_of(x)
    return x.reshape([batch, length, count * size])


def swap_heads(x: V) -> V:
    """Between our order of axes and a cache's, which has the heads before the positions."""
    return array.swapaxes(x, 1, 2)


def scale_of(q: V, scale: float) -> float:
    """The factor of the scores; 0 asks for the usual one."""
    return scale or float(fixed_dim(q, 3) ** -0.5)


def for_each_query_head(x: V, q: V) -> V:
    """Keys or values as [B, heads, S, D], repeated for the heads that share them."""
    return swap_heads(array.repeat(x, fixed_dim(q, 2) // fixed_dim(x, 2), 2))


def scores_of(q: V, k: V, scale: float) -> V:
    """[B, heads, T, S], which fused attention never holds."""
    return swap_heads(q) @ array.swapaxes(for_each_query_head(k, q), 2, 3) * scale_of(q, scale)


def masked(scores: V, mask: V | None) -> V:
    """`scores` under a mask of attention's."""
    if mask is not None and mask.dtype == BOOL:
        return array.where(mask, scores, float("-inf"))
    return scores if mask is None else scores + cast(mask, scores.dtype)
