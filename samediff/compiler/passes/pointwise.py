"""Runs 1×1 convolutions as matrix products, for which cuBLAS has faster kernels than cuDNN."""

import math

from samediff.compiler.device import on_gpu
from samediff.compiler.passes.patterns import differentiated_inputs
from samediff.graph import DynamicCustomOp
from samediff.graph.rewrite import Variables, rewrite
from samediff.graph.types import concrete
from samediff.ops.array import reshape, transpose
from samediff.ops.cnn.convolution import Conv

# With fewer pixels in a batch, cuDNN's kernels were the faster ones.
_FEWEST_PIXELS = 8192


def pointwise_products(outputs: Variables) -> Variables:
    """Replaces each convolution, channels last, that looks at every pixel by itself."""
    if not on_gpu():
        return outputs
    differentiated = differentiated_inputs(outputs)

    def replace(op: DynamicCustomOp) -> Variables | None:
        if not isinstance(op, Conv) or not op.channels_last or op.maps_last or op.groups > 1:
            return None
        x, kernel = op.args
        pixels = concrete(x.shape[:-1])
        is_pointwise = {*op.spatial(kernel.shape), *op.stride} == {1}
        if not is_pointwise or op.outputs[0].shape[:-1] != pixels:
            return None
        if op.args in differentiated or math.prod(pixels) < _FEWEST_PIXELS:
            return None
        maps, *_, channels = concrete(kernel.shape)
        return [x @ transpose(reshape(kernel, (maps, channels)))]

    return rewrite(outputs, replace)
