"""The gradients of a depthwise convolution."""

import math
from typing import Self

import jax
import jax.numpy as jnp

from samediff.compiler.kernels.cuda.launch import require_launches
from samediff.compiler.kernels.depthwise.tiling import THREADS, Tiling, is_depthwise
from samediff.compiler.kernels.formulas.values import C_TYPES
from samediff.compiler.kernels.kernel import Site
from samediff.compiler.kernels.regions import Region, RegionKernel
from samediff.graph import DynamicCustomOp, SDVariable
from samediff.graph.rewrite import Variables, rewrite
from samediff.graph.traversal import sorted_ops
from samediff.graph.types import at_least_float32, concrete
from samediff.graph.vjp import Vjp
from samediff.ops.cnn.convolution import Conv

_THREADS_PER_CORE = 512  # each leaves a sum for every tap, so more would mean more to add up


class DepthwiseGradient(Region, _registered=False):
    """The gradient of the weights."""

    op_name = "depthwise gradient"


class DepthwiseGradientKernel(RegionKernel, _registered=False):
    """`DepthwiseGradient`. On several devices, each takes its share of the images."""

    op_name = "depthwise_gradient_kernel"
    implements, switch = DepthwiseGradient, "depthwise_kernel"
    title = "our kernel for depthwise gradients"

    @classmethod
    def gather(cls, outputs: Variables, site: Site) -> Variables:
        def apart(op: DynamicCustomOp) -> Variables | None:
            if not isinstance(op, Vjp) or not _is_depthwise_gradient(op):
                return None
            return [_input_gradient(op), *DepthwiseGradient.around({op}, op.outputs[1:]).values()]

        has_any = any(map(_is_depthwise_gradient, sorted_ops(outputs)))
        return rewrite(outputs, apart) if has_any else outputs

    @classmethod
    def replacing(cls, op: DepthwiseGradient, site: Site) -> Self:
        require_launches(site)
        tiling, shares = _shared_out(op, site)
        stored = C_TYPES[str(op.outputs[0].dtype)][0]
        code = tiling.source("depthwise_gradient.cu", stored=stored, shares=shares)
        return cls.running(op, code, tiling.blocks(shares), THREADS, site)

    def results(self, *arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(self.body.inputs, arrays, strict=True))
        x, _, gradient = self.body.ops[-1].args
        tiling, shares = _shared_out(self, self.site)
        shape = shares, tiling.window_height * tiling.window_width, tiling.channels
        partial = jax.ShapeDtypeStruct(shape, at_least_float32(x.dtype))
        (sums,) = self.launch_on_shards([given[x], given[gradient]], [True, True], [partial])
        return [jnp.sum(sums, 0).T]


def _is_depthwise_gradient(op: DynamicCustomOp) -> bool:
    return isinstance(op, Vjp) and is_depthwise(op.forward)


def _shared_out(region: Region, site: Site) -> tuple[Tiling, int]:
    """The tiling, and among how many threads a channel's tiles are dealt out."""
    gradient = region.body.ops[-1]
    assert isinstance(gradient, Vjp) and isinstance(gradient.forward, Conv)
    tiling = Tiling.of(gradient.forward, site)
    tiles = tiling.images * tiling.tiles
    most = max(1, _THREADS_PER_CORE * site.target.cores * tiling.vec // tiling.channels)
    return tiling, math.ceil(tiles / math.ceil(tiles / most))


def _input_gradient(op: Vjp) -> SDVariable:
    """With no stride it is a depthwise convolution too, by the window turned around."""
    conv, (x, weights, gradient) = op.forward, op.args
    assert isinstance(conv, Conv)
    window = conv.spatial(concrete(weights.shape))
    triples = zip(window, conv.dilation, conv.placements(concrete(x.shape), window), strict=True)
    padding = [[(n - 1) * d - side for side in each.widths] for n, d, each in triples]
    if max(conv.stride) > 1 or min(map(min, padding)) < 0:
        return op.outputs[0]
    turned = weights[(slice(None), *[slice(None, None, -1)] * len(window))]
    changes = {"padding": padding, "padding_mode": "explicit_round_down"}
    return Conv.of(gradient, turned, **{**conv.attributes, **changes})
