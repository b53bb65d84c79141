"""The kernel for small attention, which is interpreted where there is no GPU, and its fallback."""

import importlib.util
import logging
import sys

import numpy as np
import pytest
import torch

from samediff import CompilerOptions, SameDiff
from samediff.compiler.kernels import pallas_attention
from samediff.graph.traversal import nested_ops
from tests.compiler.support import normal
from tests.targets import compiling_for, flash_target

TRITON = "jax.experimental.pallas.triton"
HAS_TRITON = importlib.util.find_spec(TRITON) is not None


@pytest.fixture(autouse=True)
def kernel_everywhere():
    pallas_attention.is_available.cache_clear()
    with compiling_for(flash_target()):
        yield
    pallas_attention.is_available.cache_clear()


def serve(outputs, feeds):
    """The results, and the nodes that computed them."""
    engine = outputs[0].sd.build_engine(outputs)
    results = engine.create_execution_context().execute(feeds)
    return list(results.values()), list(
        nested_ops(engine._router.variants()[0].compilation.outputs)
    )


def reference(q, k, v, bias):
    q, k, v = (torch.tensor(x.astype(float)).transpose(1, 2) for x in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, torch.tensor(bias), enable_gqa=True).transpose(1, 2).numpy()


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "size", "mask_shape", "is_added", "causal"),
    [
        ("float16", 32, 32, 64, None, False, False),
        ("float16", 1, 1, 16, None, False, True),
        ("float16", 37, 50, 32, (2, 1, 1, 50), True, False),
        ("float16", 21, 21, 16, (1, 4, 21, 21), False, True),
        ("float16", 17, 256, 128, (2, 1, 17, 1), False, False),
        ("float16", 300, 300, 64, (2, 1, 1, 300), False, True),
        ("float16", 19, 512, 32, (2, 4, 19, 512), True, False),
        ("bfloat16", 40, 9, 64, (2, 4, 40, 9), True, True),
    ],
)
def test_against_torch(dtype, queries, keys, size, mask_shape, is_added, causal):
    sd = SameDiff(dtype=dtype)
    shapes = {"q": (2, queries, 4, size), "k": (2, keys, 2, size), "v": (2, keys, 2, size)}
    feeds = {k: normal(*shapes[k], seed=i).astype(sd.dtype) for i, k in enumerate(shapes)}
    mask, bias = None, np.zeros((queries, keys))
    if mask_shape:
        mask = normal(*mask_shape).astype(sd.dtype) if is_added else normal(*mask_shape) > -0.3
        bias = bias + (mask.astype(float) if is_added else np.where(mask, 0, -np.inf))
    if causal:
        bias = np.where(np.tri(queries, keys), bias, -np.inf)
    inputs = [sd.placeholder(name, shape) for name, shape in shapes.items()]
    (found,), ops = serve([sd.nn.dot_product_attention(*inputs, mask, causal)], feeds)
    assert ("short_attention" in [op.op_name for op in ops]) == HAS_TRITON
    tolerance = 3e-3 if dtype == "float16" else 3e-2
    np.testing.assert_allclose(
        found.astype(float), reference(*feeds.values(), bias), atol=tolerance
    )


def test_huge_scores_stay_finite():
    sd, data = SameDiff(dtype="float16"), (normal(1, 20, 1, 32) * 9e3).astype("float16")
    x = sd.placeholder("x", data.shape)
    (found,), _ = serve([sd.nn.dot_product_attention(x, x, x)], {"x": data})
    np.testing.assert_allclose(found, reference(data, data, data, np.zeros((20, 20))), rtol=1e-3)


def test_merged_projections_are_read_in_place():
    sd, feeds = SameDiff(dtype="float16"), {"x": normal(2, 10, 8)}
    x = sd.placeholder("x", (2, 10, 8))
    k, q, v = (sd.layers.dense(x, 16 * heads).reshape(2, 10, heads, 16) for heads in (1, 3, 1))
    y = sd.nn.dot_product_attention(q, k, v)
    (found,), ops = serve([y], feeds)
    assert ("split" not in [op.op_name for op in ops]) == HAS_TRITON
    exact = reference(*sd.output(feeds, q, k, v).values(), np.zeros((10, 10)))
    np.testing.assert_allclose(found, exact, atol=3e-3)

    sd.compiler_options = CompilerOptions(disabled_passes=["short_attention"])
    assert "attention" in [op.op_name for op in serve([y], feeds)[1]]


def test_a_jax_without_triton_gets_the_fallback(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, TRITON, None)
    sd, data = SameDiff(dtype="float16"), normal(1, 20, 2, 32).astype("float16")
    x = sd.placeholder("x", data.shape)
    with caplog.at_level(logging.INFO, "samediff"):
        (found,), ops = serve([sd.nn.dot_product_attention(x, x, x)], {"x": data})
    assert "short_attention" not in [op.op_name for op in ops]
    assert "runs as cuDNN's" in caplog.text
    np.testing.assert_allclose(found, reference(data, data, data, np.zeros((20, 20))), atol=3e-3)


def test_differentiated_attention_is_left_alone():
    sd = SameDiff(dtype="float16")
    x = sd.placeholder("x", (1, 4, 1, 16))
    y = sd.nn.dot_product_attention(x, x, x)
    _, ops = serve([y, sd.grad(y, x)], {"x": normal(1, 4, 1, 16)})
    assert "short_attention" not in [op.op_name for op in ops]
