"""Spells activations as XLA must see them to leave them to cuBLAS, which adds no pass for them."""

import jax

from samediff.graph import DynamicCustomOp
from samediff.graph.rewrite import Variables, rewrite
from samediff.ops.elementwise import Elementwise
from samediff.ops.linalg.products import MatMul


class _ProductGelu(Elementwise, _registered=False):
    """With no casts around it. cuBLAS computes it in float32."""

    op_name = "gelu_tanh"

    def lower(self, x: jax.Array) -> jax.Array:
        return jax.nn.gelu(x)


def gelu_in_products(outputs: Variables) -> Variables:
    """Marks each GELU by tanh that follows a product, with or without a bias."""

    def mark(op: DynamicCustomOp) -> Variables | None:
        if op.op_name != "gelu_tanh" or (x := op.args[0]).dtype.itemsize > 4:
            return None
        x = x.op.args[0] if x.op and x.op.op_name == "reshape" else x
        x = x.op.args[0] if x.op and x.op.op_name == "add" and x.op.args[1].ndim == 1 else x
        return _ProductGelu.node(*op.args).outputs if isinstance(x.op, MatMul) else None

    return rewrite(outputs, mark)
