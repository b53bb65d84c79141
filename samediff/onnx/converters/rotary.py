"""onnxruntime's rotary embedding, whose angles come from tables."""

from samediff.errors import SameDiffError
from samediff.graph import SDVariable
from samediff.importing.values import fixed_dim, scalar
from samediff.onnx.converters.fused import MICROSOFT
from samediff.onnx.converters.heads import refuse, split_heads
from samediff.onnx.registry import Node, converter
from samediff.ops import array, nn
from samediff.ops.nn.rotary import rotate

V = SDVariable


def rotated(x: V, positions: V, cosines: V, sines: V, interleaved: int) -> V:
    """[B, T, heads, D] turned by the tables' rows. Features beyond their reach stay as they are."""
    width, size = 2 * fixed_dim(cosines, 1), fixed_dim(x, 3)
    if width > size:
        raise SameDiffError(f"its tables turn {width} features, but a head has {size}")
    c, s = (nn.embedding_lookup(table, positions)[..., None, :] for table in (cosines, sines))
    if width == size:
        return rotate(x, c, s, bool(interleaved))
    return array.concatenate([rotate(x[..., :width], c, s, bool(interleaved)), x[..., width:]], -1)


@converter("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    node: Node, x: V, positions: V, cosines: V, sines: V, *, interleaved: int = 0,
    is_packed_batching: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> V:  # fmt: skip
    refuse(is_packed_batching=is_packed_batching, scale=None if scale == 1 else scale)
    width = 2 * fixed_dim(cosines, 1)
    if x.ndim == 4:
        heads = array.swapaxes(x, 1, 2)
    elif num_heads or not rotary_embedding_dim:
        heads = split_heads(x, num_heads or fixed_dim(x, -1) // width)
    else:
        raise SameDiffError("with a rotary_embedding_dim it needs num_heads too")
    if (wanted := rotary_embedding_dim or fixed_dim(heads, 3)) != width:
        raise SameDiffError(f"it turns {wanted} features of a head, but its tables hold {width}")
    if positions.ndim < 2:  # only the first
        positions = scalar(positions) + array.arange(array.size(heads, 1))
    y = rotated(heads, positions, cosines, sines, interleaved)
    return array.swapaxes(y, 1, 2) if x.ndim == 4 else y.reshape(array.shape(x))
