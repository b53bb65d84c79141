"""Runs convolutions whose windows do not overlap as products, where cuBLAS is faster than cuDNN."""

import math

from samediff.compiler.nodes import differentiated_inputs
from samediff.graph import DynamicCustomOp
from samediff.graph.rewrite import Variables, rewrite
from samediff.graph.types import concrete
from samediff.ops.array import reshape, transpose
from samediff.ops.cnn.convolution import Conv

# With fewer pixels in a batch, cuDNN's kernels were the faster ones.
_FEWEST_PIXELS = 8192
# cuDNN needs more channels than this to keep the matrix units busy.
_FEW_CHANNELS = 4


def pointwise_products(outputs: Variables) -> Variables:
    """Replaces each convolution, channels last, that looks at every pixel by itself."""
    differentiated = differentiated_inputs(outputs)

    def replace(op: DynamicCustomOp) -> Variables | None:
        if not isinstance(op, Conv) or not op.channels_last or op.maps_last or op.groups > 1:
            return None
        x, kernel = op.args
        pixels = concrete(x.shape[:-1])
        is_pointwise = {*op.spatial(kernel.shape), *op.stride} == {1}
        if not is_pointwise or op.outputs[0].shape[:-1] != pixels:
            return None
        is_pooled = math.prod(pixels[1:]) == 1  # a dense layer in all but name
        if op.args in differentiated or (math.prod(pixels) < _FEWEST_PIXELS and not is_pooled):
            return None
        maps, *_, channels = concrete(kernel.shape)
        return [x @ transpose(reshape(kernel, (maps, channels)))]

    return rewrite(outputs, replace)


def patch_products(outputs: Variables) -> Variables:
    """Replaces each convolution that cuts an image into patches, as a vision transformer's does."""
    differentiated = differentiated_inputs(outputs)

    def replace(op: DynamicCustomOp) -> Variables | None:
        if not isinstance(op, Conv) or not op.channels_last or op.maps_last or op.groups > 1:
            return None
        (x, kernel), (batch, *counts, maps) = op.args, concrete(op.outputs[0].shape)
        _, *window, channels = concrete(kernel.shape)
        tiles = tuple(window) == op.stride and {*op.dilation} == {1} and max(window) > 1
        places = op.placements(concrete(x.shape), window)
        covers = all(p.widths == (0, 0) and not p.overhang for p in places)
        if not tiles or not covers or channels > _FEW_CHANNELS or op.args in differentiated:
            return None
        cut = reshape(
            x, (batch, *(n for pair in zip(counts, window, strict=True) for n in pair), channels)
        )
        order = (0, *range(1, cut.ndim - 1, 2), *range(2, cut.ndim - 1, 2), cut.ndim - 1)
        size = channels * math.prod(window)
        patches = reshape(transpose(cut, order), (batch, *counts, size))
        return [patches @ transpose(reshape(kernel, (maps, size)))]

    return rewrite(outputs, replace)
