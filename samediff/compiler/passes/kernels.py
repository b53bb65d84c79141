"""Picks library kernels on a GPU. It runs after differentiation, as they have one gradient only."""

from samediff.compiler.device import has_flash_attention
from samediff.graph import DynamicCustomOp
from samediff.graph.rewrite import Variables, transform, with_args
from samediff.graph.traversal import sorted_variables
from samediff.graph.vjp import Vjp
from samediff.ops.nn.attention import Attention


def gpu_kernels(outputs: Variables) -> Variables:
    """Runs 16-bit attention, and its first gradient, as cuDNN's flash attention."""
    if not has_flash_attention():
        return outputs
    live = set(sorted_variables(outputs))

    def choose(old: DynamicCustomOp, args: Variables) -> Variables:
        op = with_args(old, args)
        if isinstance(op, Attention) and op.fits_cudnn():
            return op.rebuilt(cudnn=True).outputs
        # cuDNN gives no gradient for most masks.
        forward = op.forward if isinstance(op, Vjp) and live.isdisjoint(old.outputs[3:]) else None
        if isinstance(forward, Attention) and forward.fits_cudnn():
            return op.rebuilt(forward_op=forward.rebuilt(cudnn=True).spec).outputs
        return op.outputs

    return transform(outputs, choose)
