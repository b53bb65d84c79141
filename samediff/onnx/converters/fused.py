"""onnxruntime's products, activations and norms, each joined with its neighbours."""

from collections.abc import Callable, Sequence

from samediff.errors import SameDiffError, choice
from samediff.graph import SDVariable, cast
from samediff.graph.types import FLOAT32, INT32
from samediff.onnx.converters.convolution import Ints, conv
from samediff.onnx.converters.nn import normalized
from samediff.onnx.converters.recurrent import ACTIVATIONS
from samediff.onnx.converters.reductions import gemm
from samediff.onnx.registry import Node, converter
from samediff.onnx.tensors import dtype_of
from samediff.ops import array, math, nn
from samediff.ops.nn.dense import add_bias
from samediff.ops.nn.normalization import rescale

V = SDVariable

MICROSOFT = "com.microsoft"

# Each with the names of its parameters, which are those of its own ONNX op.
_ACTIVATIONS: dict[str, tuple[Callable[..., V], Sequence[str]]] = {
    **{name: (function, ("alpha", "beta")[:n]) for name, (function, n) in ACTIVATIONS.items()},
    "clip": (math.clip, ("min", "max")),
    "hardswish": (nn.hard_swish, ()),
    "parametricsoftplus": (nn.softplus, ("alpha", "beta")),
    "selu": (nn.selu, ("alpha", "gamma")),
}


def _activated(x: V, name: str, listed: Sequence[float] = (), **named: float | None) -> V:
    function, keys = (
        _ACTIVATIONS[choice("activation", name, _ACTIVATIONS)] if name else (lambda x: x, ())
    )
    given = {key: value for key, value in named.items() if value is not None}
    if len(listed) > len(keys) or given.keys() - {*keys}:
        raise SameDiffError(
            f"its activation {name!r} has the parameters {list(keys)}, but gets {given or listed}"
        )
    # Our functions call their second parameter beta.
    return function(x, *listed, **{key.replace("gamma", "beta"): given[key] for key in given})


def _transposed(x: V, batch: int, matrix: int) -> V:
    if batch and x.ndim < 3:
        raise SameDiffError(f"transBatch needs a batch of matrices, but its input is {x}")
    x = array.moveaxis(x, 0, -2) if batch else x
    return array.swapaxes(x, -1, -2) if matrix and x.ndim > 1 else x


@converter("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    node: Node, a: V, b: V, *, alpha: float = 1.0, transA: int = 0, transB: int = 0,
    transBatchA: int = 0, transBatchB: int = 0,
) -> V:  # fmt: skip
    y = _transposed(a, transBatchA, transA) @ _transposed(b, transBatchB, transB)
    return y if alpha == 1 else alpha * y


@converter("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    node: Node, a: V, b: V, c: V | None = None, *, activation: str = "",
    activation_alpha: float | None = None, activation_beta: float | None = None,
    activation_gamma: float | None = None, alpha: float = 1.0, beta: float = 1.0, transA: int = 0,
    transB: int = 0,
) -> V:  # fmt: skip
    y = gemm(node, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(
        y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma
    )


@converter("FusedConv", domain=MICROSOFT)
def fused_conv(
    node: Node, x: V, kernel: V, bias: V | None = None, skip: V | None = None, *,
    activation: str = "", activation_params: Sequence[float] = (), auto_pad: str = "",
    dilations: Ints = (), group: int = 1, kernel_shape: Ints = (), pads: Ints = (),
    strides: Ints = (),
) -> V:  # fmt: skip
    y = conv(
        node, x, kernel, bias, auto_pad=auto_pad, dilations=dilations, group=group,
        kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip
    return _activated(y if skip is None else y + skip, activation, activation_params)


@converter("Gelu", domain=MICROSOFT)
def gelu(node: Node, x: V) -> V:
    return nn.gelu_erf(x)


@converter("BiasGelu", domain=MICROSOFT)
def bias_gelu(node: Node, x: V, bias: V) -> V:
    return nn.gelu_erf(add_bias(x, bias, -1))


@converter("FastGelu", domain=MICROSOFT)
def fast_gelu(node: Node, x: V, bias: V | None = None) -> V:
    return nn.gelu_tanh(add_bias(x, bias, -1))


@converter("QuickGelu", domain=MICROSOFT)
def quick_gelu(node: Node, x: V, *, alpha: float = 1.702) -> V:
    return x * nn.sigmoid(x if alpha == 1 else alpha * x)  # onnxruntime writes SiLU with alpha 1


# onnxruntime puts this one in the standard's domain.
@converter("SimplifiedLayerNormalization")
def rms_norm(
    node: Node, x: V, scale: V, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Sequence[V]:
    y, *statistics = normalized(node, x, axis, epsilon, center=False)
    factors = (cast(each, dtype_of(stash_type)) for each in statistics[1:])
    return cast(rescale(y, scale, None), scale.dtype), *factors


def _skip_norm(
    node: Node, x: V, skip: V, scale: V, offset: V | None, bias: V | None, epsilon: float
) -> Sequence[V]:
    total = add_bias(x, bias, -1) + skip  # the bias first, beside the product that it belongs to
    y, *statistics = normalized(node, total, -1, epsilon, "Simplified" not in node.op_type)
    return rescale(y, scale, offset), *(cast(each, FLOAT32) for each in statistics), total


@converter("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    node: Node, x: V, skip: V, scale: V, offset: V | None = None, bias: V | None = None, *,
    epsilon: float = 1e-12,
) -> Sequence[V]:  # fmt: skip
    return _skip_norm(node, x, skip, scale, offset, bias, epsilon)


@converter("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    node: Node, x: V, skip: V, scale: V, bias: V | None = None, *, epsilon: float = 1e-12
) -> Sequence[V]:
    return _skip_norm(node, x, skip, scale, None, bias, epsilon)


@converter("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    node: Node, ids: V, segments: V | None, word_table: V, position_table: V,
    segment_table: V | None, scale: V, offset: V, mask: V | None = None,
    positions: V | None = None, *, epsilon: float = 1e-12, mask_index_type: int = 1,
) -> Sequence[V]:  # fmt: skip
    if mask_index_type not in (0, 1):
        raise SameDiffError(f"mask_index_type must be 0 or 1, but is {mask_index_type}")
    if (segments is None) != (segment_table is None):
        raise SameDiffError("it needs both the segments' ids and their table, or neither")
    positions = array.arange(array.size(ids, 1)) if positions is None else positions
    total = nn.embedding_lookup(word_table, ids) + nn.embedding_lookup(position_table, positions)
    if segments is not None and segment_table is not None:
        total = total + nn.embedding_lookup(segment_table, segments)
    lengths = ((array.zeros_like(ids) if mask is None else mask) == 1).sum(1)
    return nn.layer_norm(total, scale, offset, -1, epsilon), cast(lengths, INT32), total
