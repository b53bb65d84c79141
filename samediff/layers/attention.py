"""Multi-head attention."""

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, as_float
from samediff.graph.types import as_int
from samediff.layers.basic import dense
from samediff.layers.initializers import Initializer
from samediff.layers.weights import feature_count, layer_scope
from samediff.ops import nn
from samediff.ops.array import flatten, reshape
from samediff.ops.array.sizes import dims_of

__all__ = ["multi_head_attention"]


def multi_head_attention(
    x: Operand,
    heads: int,
    *,
    context: Operand | None = None,
    key_heads: int | None = None,
    head_size: int | None = None,
    mask: Operand | None = None,
    causal: bool = False,
    rotary: bool = False,
    bias: bool = True,
    init: Initializer = "xavier",
    name: str | None = None,
) -> SDVariable:
    """Attention of x [B, T, C] over itself, or over `context` [B, S, any], as [B, T, C].

    It owns the dense layers `query`, `key`, `value` and `output`. `head_size` defaults to
    C / heads. Fewer `key_heads` than heads is grouped-query attention, and `rotary` turns queries
    and keys by their positions. `mask` broadcasts to [B, heads, T, S]; it and `causal` are as for
    `sd.nn.dot_product_attention`.
    """
    x, heads = as_float(x), as_int(heads, "heads", 1)
    context = x if context is None else as_float(context)
    if x.ndim != 3 or context.ndim != 3:
        raise SameDiffError(f"Attention takes [batch, length, features], not {x} and {context}.")
    features = feature_count(x, -1)
    if head_size is None and features % heads:
        raise SameDiffError(f"{heads} heads do not divide the features of {x}. Give a head_size.")
    size = features // heads if head_size is None else as_int(head_size, "head_size", 1)
    groups = heads if key_heads is None else as_int(key_heads, "key_heads", 1)

    def project(source: SDVariable, count: int, role: str) -> SDVariable:
        flat = dense(source, count * size, bias=bias, init=init, name=role)
        return reshape(flat, [*dims_of(source)[:2], count, size])

    with layer_scope(name, "attention"):
        query, key = project(x, heads, "query"), project(context, groups, "key")
        if rotary:
            query, key = nn.rotary_embedding(query), nn.rotary_embedding(key)
        mixed = nn.dot_product_attention(
            query, key, project(context, groups, "value"), mask, causal
        )
        return dense(flatten(mixed, 2), features, bias=bias, init=init, name="output")
