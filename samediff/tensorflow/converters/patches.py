"""An image's windows as they are, and the pooling that is built on them."""

from collections.abc import Sequence

from samediff.graph import DType, SDVariable, cast
from samediff.graph.types import FLOAT64, FLOATS, INT64
from samediff.ops import array, cnn
from samediff.ops.array.indexing import positions
from samediff.ops.array.sizes import dims_of
from samediff.tensorflow.layouts import Layout
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable

_LAYOUT = Layout(is_last=True)


@converter("ExtractImagePatches", "ExtractVolumePatches")
def patches(
    node: Node, x: V,
    *, ksizes: Sequence[int], strides: Sequence[int], padding: str, rates: Sequence[int] = (),
) -> V:  # fmt: skip
    window, stride = _LAYOUT.spatial(ksizes, "a window"), _LAYOUT.spatial(strides, "a stride")
    dilation, rank = _LAYOUT.spatial(rates, "a rate") if rates else 1, len(window)
    columns = cnn.im2col(_LAYOUT.ours(x), window, stride, dilation, **_LAYOUT.padding(padding))
    moved = array.transpose(columns, [0, *range(2 + rank, columns.ndim), *range(2, 2 + rank), 1])
    return array.reshape(
        moved, [*dims_of(moved)[: 1 + rank], array.size(columns, range(1, 2 + rank))]
    )


@converter("MaxPoolWithArgmax")
def pool_with_indices(
    node: Node, x: V, *, ksize: Sequence[int], strides: Sequence[int], padding: str,
    Targmax: DType = INT64, include_batch_in_index: bool = False,
) -> dict[str, V]:  # fmt: skip
    """An index counts the elements of its image, or of the whole batch."""
    window, stride = _LAYOUT.spatial(ksize, "a window"), _LAYOUT.spatial(strides, "a stride")
    found = cnn.max_pool_with_argmax(_LAYOUT.ours(x), window, stride, **_LAYOUT.padding(padding))
    y, pixels = map(_LAYOUT.theirs, found)
    indices = pixels * array.size(x, 3) + positions(y, 3)
    if include_batch_in_index:
        indices += positions(y, 0) * array.size(x, (1, 2, 3))
    return {"output": y, "argmax": cast(indices, Targmax)}


@converter("Dilation2D")
def dilate(
    node: Node, x: V, kernel: V, *, strides: Sequence[int], rates: Sequence[int], padding: str
) -> V:
    stride, dilation = _LAYOUT.spatial(strides, "a stride"), _LAYOUT.spatial(rates, "a rate")
    wide = x.dtype if x.dtype in FLOATS else FLOAT64
    image, kernel = _LAYOUT.ours(cast(x, wide)), array.moveaxis(cast(kernel, wide), -1, 0)
    y = cnn.dilate(image, kernel, stride, dilation, **_LAYOUT.padding(padding))
    return cast(_LAYOUT.theirs(y), x.dtype)
