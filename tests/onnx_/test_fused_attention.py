"""onnxruntime's attention ops and its rotary embedding, held against it."""

import numpy as np
import pytest

from samediff import SameDiff, SameDiffError
from tests.onnx_.kit import assert_exports, assert_imports, normal, runtime, runtime_model, trained

ANGLES = np.arange(16, dtype="float32")[:, None] * 0.7 ** np.arange(8, dtype="float32")


def tables(width):
    return {"cos": np.cos(ANGLES[:, : width // 2]), "sin": np.sin(ANGLES[:, : width // 2])}


def one_node(node, inputs, **initializers):
    outputs = ", ".join(filter(str.strip, node.partition("=")[0].split(",")))
    return runtime_model(f"({inputs}) => ({outputs}) {{ {node} }}", **initializers)


def fused_ops(sd, outputs, feeds):
    profile = {name: (x.shape,) * 3 for name, x in feeds.items()}
    return {op for each in sd.build_engine(outputs, [profile]).inspect().layers for op in each.ops}


MASKS = {
    "lengths": ("b", [4, 2]),
    "lengths by another name": ("m", [4, 2]),
    "ends and starts": ("m", [4, 5, 0, 2]),
    "lengths and offsets": ("m", [4, 2, 0, 3, 6, 0, 5, 10]),
    "by key": ("b, s", [[1, 0, 1, 1, 0], [0, 0, 1, 1, 1]]),
    "by query": ("b, t, s", normal(2, 3, 5) > -0.5),
}


@pytest.mark.parametrize("form", MASKS)
def test_attention_with_a_past(form):
    dims, mask = MASKS[form]
    proto = one_node(
        "y, present = ms.Attention <num_heads = 2, unidirectional = 1, mask_filter_value = -3.0>"
        "(x, w, bias, mask, past)",
        f"float[b, t, 6] x, int32[{dims}] mask, float[2, b, 2, p, 4] past",
        w=normal(6, 24) / 2,
        bias=normal(24),
    )
    feeds = {"x": normal(2, 3, 6), "past": normal(2, 2, 2, 2, 4)}
    assert trained(assert_imports(proto, feeds | {"mask": np.int32(mask)})) == {"w", "bias"}


@pytest.mark.parametrize("causal", [0, 1])
def test_attention_with_wider_values(causal):
    proto = one_node(
        f"y = ms.Attention <num_heads = 2, qkv_hidden_sizes = [4, 4, 10], scale = 0.3, "
        f"unidirectional = {causal}> (x, w, bias, mask, , extra)",
        "float[b, t, 6] x, int32[b] mask, float[1, 2, t, t] extra",
        w=normal(6, 18),
        bias=normal(18),
    )
    feeds = [
        {"x": normal(len(n), n[0], 6), "mask": np.int32(n), "extra": normal(1, 2, n[0], n[0])}
        for n in ([3, 1], [5])
    ]
    assert "attention" in fused_ops(assert_imports(proto, *feeds), ["y"], feeds[0])


def qkv(length, keys, widths=(8, 8, 8), batch=2):
    shapes = zip("qkv", (length, keys, keys), widths, strict=True)
    return {name: normal(batch, n, width, seed=ord(name)) for name, n, width in shapes}


def test_multi_head_attention_with_a_past():
    proto = one_node(
        "y, keys, values = ms.MultiHeadAttention <num_heads = 2, unidirectional = 1>"
        "(q, k, v, bias, mask, extra, pk, pv)",
        "float[b, t, 8] q, float[b, t, 8] k, float[b, t, 8] v, int32[b, s] mask, "
        "float[b, 1, t, s] extra, float[b, 2, p, 4] pk, float[b, 2, p, 4] pv",
        bias=normal(24),
    )

    def feeds(length, past):
        mask = np.int32(np.arange(length + past) != [[1], [9]])
        caches = {"pk": normal(2, 2, past, 4), "pv": normal(2, 2, past, 4, seed=1)}
        return (
            qkv(length, length)
            | caches
            | {"mask": mask, "extra": normal(2, 1, length, mask.shape[1])}
        )

    assert_imports(proto, feeds(3, 0), feeds(1, 3), feeds(2, 4))


@pytest.mark.parametrize("causal", [0, 1])
def test_cross_attention_with_its_scores(causal):
    proto = one_node(
        f"y, keys, values, scores = ms.MultiHeadAttention <num_heads = 2, scale = 0.3, "
        f"unidirectional = {causal}> (q, k, v, bias, mask)",
        "float[b, t, 8] q, float[b, s, 8] k, float[b, s, 8] v, int32[b] mask",
        bias=normal(24),
    )
    proto.graph.output[3].type.tensor_type.elem_type = 1  # which onnxruntime does not infer
    assert_imports(proto, *(qkv(n, 5) | {"mask": np.int32([5, 2])} for n in (1, 3)))


def test_keys_in_the_form_of_a_cache():
    proto = one_node(
        "y = ms.MultiHeadAttention <num_heads = 2> (q, k, v, bias)",
        "float[b, t, 8] q, float[b, 2, s, 4] k, float[b, 2, s, 4] v",
        bias=normal(24),
    )
    assert_imports(
        proto, {"q": normal(2, 3, 8), "k": normal(2, 2, 5, 4), "v": normal(2, 2, 5, 4, seed=1)}
    )


def test_packed_inputs_give_what_separate_ones_do():
    """onnxruntime takes them on a GPU only."""
    node = "y = ms.MultiHeadAttention <num_heads = 2> ({}, bias)"
    feeds, bias = qkv(3, 3), normal(24)
    apart = ", ".join(f"float[b, t, 8] {name}" for name in feeds)
    expected = runtime(one_node(node.format("q, k, v"), apart, bias=bias))(feeds)["y"]
    packed = np.stack([x.reshape(2, 3, 2, 4) for x in feeds.values()], 3)
    for names, inputs, given in [
        ("x, , ", "float[b, t, 2, 3, 4] x", {"x": packed}),
        (
            "q, x, ",
            "float[b, t, 8] q, float[b, s, 2, 2, 4] x",
            {"q": feeds["q"], "x": packed[..., 1:, :]},
        ),
    ]:
        sd = SameDiff.from_onnx(one_node(node.format(names), inputs, bias=bias))
        np.testing.assert_allclose(sd["y"].eval(given), expected, atol=1e-5)


def test_rotary_embedding():
    text = """(float[b, t, 16] x, float[b, 2, t, 8] heads, int64[b, t] at, int64[1] first)
        => (a, c, d, e) {
        a = ms.RotaryEmbedding(x, at, cos, sin)
        c = ms.RotaryEmbedding <interleaved = 1> (heads, first, cos, sin)
        d = ms.RotaryEmbedding <num_heads = 2, rotary_embedding_dim = 4> (x, first, cos4, sin4)
        e = ms.RotaryEmbedding <num_heads = 2, rotary_embedding_dim = 4, interleaved = 1>
            (heads, at, cos4, sin4) }"""
    proto = runtime_model(text, **tables(8), **{f"{k}4": v for k, v in tables(4).items()})
    at = np.array([[0, 1, 2], [9, 3, 3]])
    feeds = {"x": normal(2, 3, 16), "heads": normal(2, 2, 3, 8), "at": at, "first": np.array([5])}
    sd = assert_imports(proto, feeds)
    assert not trained(sd) and "rotary" in fused_ops(sd, ["a", "c", "d", "e"], feeds)


GROUPED = (
    "float[b, t, 64] q, float[b, t, 32] k, float[b, t, 32] v, float[b, 2, p, 16] pk, "
    "float[b, 2, p, 16] pv, int32[b] last, int32 total"
)


def step(length, past, lengths):
    caches = {name: normal(len(lengths), 2, past, 16, seed=ord(name[1])) for name in ("pk", "pv")}
    counts = {"last": np.int32(lengths) - 1, "total": np.array(max(lengths), "int32")}
    return qkv(length, length, (64, 32, 32), len(lengths)) | caches | counts


def grouped(attributes, more="", inputs=GROUPED, outputs="", given="q, k, v, pk, pv", **stored):
    return one_node(
        f"y, keys, values{outputs} = ms.GroupQueryAttention <num_heads = 4, kv_num_heads = 2"
        f"{attributes}> ({given}, last, total{more})",
        inputs,
        **stored,
    )


# A prompt, a padded one, rows of unequal length, a cache with room to spare, and a second prompt.
STEPS = [
    step(4, 0, [4]),
    step(4, 0, [4, 2]),
    step(1, 4, [5, 3]),
    step(1, 8, [2, 6]),
    step(3, 2, [5]),
]


def test_grouped_attention_from_a_prompt_on():
    sd = assert_imports(grouped(", do_rotary = 1", ", cos, sin", **tables(16)), *STEPS)
    assert not trained(sd)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("float16", 1e-2)])
def test_grouped_attention_in_a_padded_engine(precision, tolerance):
    """The lengths follow from a mask, as in the models that onnxruntime-genai builds."""
    inputs = GROUPED.partition(", int32")[0] + ", int64[b, s] mask"
    text = f"""({inputs}) => (y, keys, values) {{
        sums = ReduceSum <keepdims = 0> (mask, axis)  less = Sub(sums, one)
        dims = Shape(mask)  size = Gather(dims, one)
        last = Cast <to = 6> (less)  total = Cast <to = 6> (size)
        y, keys, values = ms.GroupQueryAttention <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
            (q, k, v, pk, pv, last, total, cos, sin) }}"""
    proto = runtime_model(text, **tables(16), axis=[1], one=1)

    def masked(feeds):
        mask = (np.arange(feeds["total"]) <= feeds["last"][:, None]).astype("int64")
        return {name: x for name, x in feeds.items() if x.ndim > 1} | {"mask": mask}

    least, most = masked(step(1, 0, [1, 1])), masked(step(4, 4, [8, 8]))
    profile = {name: (least[name].shape, x.shape, x.shape) for name, x in most.items()}
    sd, outputs = SameDiff.from_onnx(proto), ["y", "keys", "values"]
    engine = sd.build_engine(outputs, [profile], precision=precision, padded_dims=[*"tps"])
    assert {op for each in engine.inspect().layers for op in each.ops} >= {"attention", "rotary"}
    context, reference = engine.create_execution_context(strict=True), runtime(proto)
    for feeds in map(masked, [*STEPS[1:3], step(1, 3, [4, 4])]):
        for name, actual in context.execute(feeds).items():
            np.testing.assert_allclose(actual, reference(feeds)[name], atol=tolerance, strict=True)
    assert_exports([sd[name] for name in outputs], *map(masked, STEPS))


@pytest.mark.slow
def test_grouped_attention_has_a_gradient():
    proto, feeds = grouped(", do_rotary = 1", ", cos, sin", **tables(16)), STEPS[2]
    sd, reference = SameDiff.from_onnx(proto), runtime(proto)
    for name in ("q", "k", "pv"):
        change = 0.01 * normal(*feeds[name].shape, seed=1)
        up, down = (
            reference(feeds | {name: feeds[name] + x})["y"].sum() for x in (change, -change)
        )
        slope = (sd.grad("y", name).eval(feeds) * change).sum()
        np.testing.assert_allclose(slope, (up - down) / 2, atol=1e-4)


@pytest.mark.parametrize(
    "steps",
    [pytest.param(STEPS[2:3], id="one"), pytest.param(STEPS, id="all", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(
    ("attributes", "more", "stored"),
    [
        (", local_window_size = 2, scale = 0.1", "", {}),
        (", causal = 0", "", {}),
        (", softcap = 1.5, smooth_softmax = 1", "", {}),
        ("", ", , , , , sinks", {"sinks": normal(4)}),
        (", do_rotary = 1, rotary_interleaved = 1", ", cos, sin", tables(16)),
    ],
)
def test_grouped_attention_options(attributes, more, stored, steps):
    assert_imports(grouped(attributes, more, **stored), *steps)


@pytest.mark.parametrize("scores", [1, 2])
@pytest.mark.parametrize("feeds", STEPS)
@pytest.mark.slow
def test_grouped_attention_with_positions_a_bias_and_its_scores(scores, feeds):
    inputs = GROUPED + ", int64[b, t] at, float[b, 1, t, s] extra"
    attributes = f", do_rotary = 1, qk_output = {scores}, softcap = 2.0"
    proto = grouped(attributes, ", cos, sin, at, extra", inputs, ", scores", **tables(16))
    batch, length, _ = feeds["q"].shape
    at = np.arange(batch * length).reshape(batch, length)[:, ::-1] + 3
    assert_imports(
        proto, feeds | {"at": at, "extra": normal(batch, 1, length, int(feeds["total"]))}
    )


def test_grouped_attention_packed_and_with_no_past():
    proto = grouped("", "", "float[b, t, 128] x, int32[b] last, int32[1] total", given="x, , , , ")
    assert_imports(
        proto, {"x": normal(2, 3, 128), "last": np.int32([2, 2]), "total": np.int32([3])}
    )


def test_grouped_attention_normalises_its_heads():
    """onnxruntime does on a GPU only, so it gets heads that are normalised."""
    norms, feeds = {"qn": normal(16), "kn": normal(16, seed=1)}, STEPS[2]
    sd = SameDiff.from_onnx(grouped(", q_norm_epsilon = 0.5", ", " * 8 + "qn, kn", **norms))

    def normalised(name, epsilon):
        x = feeds[name].reshape(2, 1, -1, 16)
        y = x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon) * norms[f"{name}n"]
        return {name: y.reshape(2, 1, -1)}

    expected = runtime(grouped(""))(feeds | normalised("q", 0.5) | normalised("k", 1e-6))
    np.testing.assert_allclose(sd["y"].eval(feeds), expected["y"], atol=1e-5)


def test_a_length_that_does_not_fit_the_cache_is_an_error():
    with pytest.raises(SameDiffError, match="seqlens_k holds 6, which does not fit"):
        SameDiff.from_onnx(grouped(""))["y"].eval(step(1, 4, [7, 3]))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Attention <num_heads = 2, do_rotary = 1> (x, w)", "do_rotary=1 is not supported"),
        ("Attention <num_heads = 2> (x, w, , cache)", "a mask must have 1 to 3 axes"),
        ("Attention <num_heads = 3> (x, w)", r"it needs \[batch, length, 3 heads"),
        ("MultiHeadAttention <num_heads = 2> (x, x)", "it needs a key and a value"),
        ("MultiHeadAttention <num_heads = 2> (x, x, x, , , , cache, cache, n)", "past_sequence_le"),
        ("RotaryEmbedding <scale = 2.0> (x, n, w, w)", "scale=2.0 is not supported"),
        ("RotaryEmbedding(cache, n, w, w)", "it turns 4 features of a head, but its tables hold"),
        (
            'GroupQueryAttention <num_heads = 2, kv_num_heads = 2, k_quant_type = "PER_TENSOR">'
            "(x, x, x, , , n, n)",
            "k_quant_type='PER_TENSOR' is not supported",
        ),
    ],
)
def test_what_is_not_handled_is_an_error(node, message):
    inputs = "float[b, t, 8] x, float[8, 24] w, float[b, 2, p, 4] cache, int32[1] n"
    with pytest.raises(SameDiffError, match=message):
        SameDiff.from_onnx(one_node(f"y = ms.{node}", inputs))
