"""Standard ops that ONNX's own cases cover thinly or not at all."""

import numpy as np
import pytest

from samediff import SameDiff, SameDiffError
from tests.onnx_.kit import assert_imports, load, model, normal


def test_bit_cast_keeps_every_bit_and_loads_from_a_file(tmp_path):
    text = "(uint32[n] x) => (y, z) { y = BitCast <to = 1> (x)  z = BitCast <to = 6> (y) }"
    load(text, 26).save(tmp_path / "graph")
    x = np.uint32([0, 1, 0x80000000, 0x3F800000, 0x7FC00123])
    results = SameDiff.load(tmp_path / "graph").output({"x": x}, ["y", "z"])
    assert results["y"].tobytes() == results["z"].tobytes() == x.tobytes()
    with pytest.raises(SameDiffError, match="float32 and int64 differ in width"):
        load("(float[n] x) => (y) { y = BitCast <to = 7> (x) }", 26)


@pytest.mark.parametrize(("mode", "shortest"), [("TF", 2), ("IDF", 1), ("TFIDF", 1)])
def test_ngrams(mode, shortest):
    text = f"""(int64[b, t] x) => (y) {{ y = TfIdfVectorizer <
        mode = "{mode}", min_gram_length = {shortest}, max_gram_length = 3, max_skip_count = 1,
        pool_int64s = [2, -1, 2, 0, 0, 2, 0, 0, 1, 0, 2, 0, 0, 0], ngram_counts = [0, 2, 8],
        ngram_indexes = [6, 0, 2, 1, 5, 3, 4],
        weights = [0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5]> (x) }}"""
    tokens = np.random.default_rng(0).integers(-1, 4, (3, 200))
    assert_imports(model(text), {"x": tokens}, *[{"x": tokens[:, :2]}] * (mode == "TF"))


def test_max_roi_pool():
    text = """(float[2, 2, h, w] x, float[n, 5] rois) => (y)
        { y = MaxRoiPool <pooled_shape = [7, 3], spatial_scale = 0.5> (x, rois) }"""
    rois = np.random.default_rng(0).integers(-9, 130, (200, 5)).astype("float32")
    rois[:, 0] %= 2
    assert_imports(model(text), {"x": normal(2, 2, 60, 50), "rois": rois})


@pytest.mark.parametrize("lengths", ["n", '""'])
def test_the_scan_of_opset_8(lengths):
    text = f"""(int64[2] n, float[2, 3] h, float[2, 4, 3] x) => (last, y) {{
        last, y = Scan <num_scan_inputs = 2, directions = [0, 1], body = step
            (float[3] old, float[3] a, float[3] b) => (float[3] new, float[3] out)
            {{ p = Mul(old, a)  new = Add(p, b)  out = Neg(new) }}> ({lengths}, h, x, x) }}"""
    assert_imports(model(text, 8), {"n": np.array([4, 2]), "h": normal(2, 3), "x": normal(2, 4, 3)})
