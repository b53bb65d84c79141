"""The products, activations and norms that onnxruntime's optimisers write, held against it."""

import numpy as np
import pytest

from samediff import SameDiff, SameDiffError
from tests.onnx_.kit import assert_imports, normal, runtime_model, trained


def test_fused_matmul():
    text = """(float[n, n, n] a, float[n, n, n] b, float[n] v) => (p, q, r, s) {
        p = ms.FusedMatMul <alpha = 0.5, transB = 1> (a, b)
        q = ms.FusedMatMul <transBatchA = 1, transBatchB = 1, transA = 1> (a, b)
        r = ms.FusedMatMul <transBatchB = 1> (a, b)
        s = ms.FusedMatMul <transA = 1> (v, b) }"""
    feeds = {"a": normal(3, 3, 3), "b": normal(3, 3, 3, seed=1), "v": normal(3)}
    assert_imports(runtime_model(text), feeds)


def test_fused_gemm():
    activations = [
        '"Relu"', '"Tanh"', '"Sigmoid"', '"Softplus"', '"Softsign"',
        '"LeakyRelu", activation_alpha = 0.3', '"Elu", activation_alpha = 0.3',
        '"ThresholdedRelu", activation_alpha = 0.3',
        '"Selu", activation_alpha = 0.3, activation_gamma = 2.0',
        *(f'"{name}", activation_alpha = 0.3, activation_beta = 0.6'
          for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")),
    ]  # fmt: skip
    nodes = [
        f"y{i} = ms.FusedGemm <activation = {each}, alpha = 0.5, beta = 2.0, transB = 1> (x, w, c)"
        for i, each in enumerate(activations)
    ]
    outputs = ", ".join(f"y{i}" for i in range(len(nodes)))
    text = f"(float[n, 3] x) => ({outputs}) {{ {' '.join(nodes)} }}"
    assert_imports(runtime_model(text, w=normal(4, 3), c=normal(4)), {"x": normal(5, 3)})


def test_fused_conv():
    text = """(float[n, 2, h, h] x) => (a, b, c, d) {
        a = ms.FusedConv <activation = "Relu", strides = [2, 2]> (x, w)
        b = ms.FusedConv <activation = "Clip", activation_params = [-1.0, 2.0]> (x, w, bias)
        c = ms.FusedConv <activation = "HardSigmoid", activation_params = [0.3, 0.4]> (x, w)
        d = ms.FusedConv <activation = "LeakyRelu", activation_params = [0.3], pads = [1, 1, 1, 1]>
            (x, w, bias, x) }"""
    proto = runtime_model(text, w=normal(2, 2, 3, 3), bias=normal(2))
    assert_imports(proto, {"x": normal(2, 2, 5, 5)})


def test_gelus():
    text = """(float[n, t, 4] x) => (a, b, c, d, e, f) {
        a = ms.Gelu(x)  b = ms.BiasGelu(x, bias)  c = ms.FastGelu(x)  d = ms.FastGelu(x, bias)
        e = ms.QuickGelu(x)  f = ms.QuickGelu <alpha = 1.0> (x) }"""
    assert_imports(runtime_model(text, bias=normal(4)), {"x": normal(2, 3, 4)})


def test_norms():
    text = """(float[n, t, 4] x, float[n, t, 4] skip)
        => (a, b, c, d, e, f, g, h, i, j, k, l, m, o) {
        a, b, c, d = ms.SkipLayerNormalization <epsilon = 0.1> (x, skip, scale, offset, bias)
        e = ms.SkipLayerNormalization(x, skip, scale)
        f, m, o, g = ms.SkipSimplifiedLayerNormalization <epsilon = 0.1> (x, skip, scale, bias)
        h, i = SimplifiedLayerNormalization <epsilon = 0.1> (x, scale)
        j, k, l = LayerNormalization(x, scale, offset) }"""
    vectors = {name: normal(4, seed=i) for i, name in enumerate(("scale", "offset", "bias"))}
    feeds = {"x": normal(2, 3, 4), "skip": normal(2, 3, 4, seed=1)}
    assert trained(assert_imports(runtime_model(text, 12, **vectors), feeds)) == {*vectors}


def test_embed_layer_norm():
    text = """(int32[n, t] ids, int32[n, t] kinds, int32[n, t] mask, int32[1, t] at)
        => (a, b, c, d, e) {
        a, b, c = ms.EmbedLayerNormalization
            (ids, kinds, words, places, segments, scale, offset, mask)
        d, e = ms.EmbedLayerNormalization <epsilon = 0.1>
            (ids, , words, places, , scale, offset, , at)
    }"""
    tables = {"words": normal(9, 4), "places": normal(5, 4), "segments": normal(2, 4)}
    proto = runtime_model(text, **tables, scale=normal(4), offset=normal(4, seed=1))
    ids, mask = np.int32([[8, 0, 3], [1, 1, 2]]), np.int32([[1, 1, 1], [1, 0, 0]])
    feeds = {"ids": ids, "kinds": ids % 2, "mask": mask, "at": np.int32([[4, 0, 2]])}
    assert trained(assert_imports(proto, feeds)) == {*tables, "scale", "offset"}


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('FusedGemm <activation = "Mystery"> (x, x)', "Unknown activation 'Mystery'"),
        ('FusedGemm <activation = "Relu", activation_beta = 1.0> (x, x)', "has the parameters"),
        ("FusedMatMul <transBatchA = 1> (x, x)", "needs a batch of matrices"),
        ("Gelu <approximate = 1> (x)", "the attribute 'approximate' of com.microsoft.Gelu"),
    ],
)
def test_what_is_not_handled_is_an_error(node, message):
    with pytest.raises(SameDiffError, match=message):
        SameDiff.from_onnx(runtime_model(f"(float[2, 2] x) => (y) {{ y = ms.{node} }}"))
