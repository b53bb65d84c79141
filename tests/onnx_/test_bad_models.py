"""Files and models that cannot be imported get a message that says why."""

import gzip
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from samediff import SameDiff, SameDiffError
from tests.onnx_.kit import load, model, normal

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9000\n"


def dense():
    return model("(float[n, 20] x) => (y) {y = MatMul(x, w)}", w=normal(20, 20))


def test_all_that_is_unsupported_is_in_one_error():
    text = """(float[2] x, string[1] text, seq(float[2]) list) => (y) {
        [first] a = Frobnicate(x)  [second] b = my.Twist(a)  [again] c = Frobnicate(b)
        [fourth] d = Relu <leak = 0.5> (c)
        y = If(flag) <then_branch = t () => (r) {[third] r = Optional(d)},
                      else_branch = e () => (r) {r = my.Local(d)}>
    }
    <domain: "my", opset_import: ["" : 17]> Local (x) => (y) {[fifth] y = Cast <to = 18> (x)}"""
    with pytest.raises(SameDiffError) as caught:
        load(text, domains=["my"], flag=True)
    for line in (
        "the op Frobnicate: node 'first' and 1 more",
        "the op my.Twist: node 'second'",
        "the op Optional: node 'third'",
        "the attribute 'leak' of Relu: node 'fourth'",
        "the data type float8e4m3fnuz: node 'fifth'",
        "the data type string: input 'text'",
        "the sequence type: input 'list'",
    ):
        assert line in str(caught.value)


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("(float[] x) => (y) {y = Relu(x)}", 17, "unknown rank (declare its shape): input 'x'"),
        ("(float[2] x) => (y) {y = Relu(x)}", 999, "pip install --upgrade onnx"),
        ("(float[2] x) => (y) {y = PRelu(x, x)}", 6, "PRelu at opset 6"),
        ("(float[2] x) => (y) {y = Relu(z)}", 17, "nothing before it computes 'z'"),
        ("(float[2] x) => (z) {y = Relu(x)}", 17, "No node computes the output 'z'"),
        ("(float[2] x) => (y) {y, z = Relu(x)}", 17, "its output 'z' is not supported"),
        (
            "(float[2] x) => (y) {[n] y = Concat(x, x)}",
            17,
            "the Concat node 'n': it needs the attribute 'axis'",
        ),
        ("(float[2] x) => (y) {y = MatMul(x)}", 17, "it needs the input"),
        ('(float[2] x) => (y) {y = Gelu <approximate = "fast"> (x)}', 20, "Unknown approximation"),
        ("(float[2] x, float[3] z) => (y) {[sum] y = Add(x, z)}", 17, "the Add node 'sum'"),
        ("(float[2] x, int64[1] a) => (y) {y = Unsqueeze(x, a)}", 17, "values of the inputs ['a']"),
        ("(float[n, 1] x) => (y) {y = Squeeze(x)}", 17, "a dynamic dim"),
    ],
)
def test_bad_graph(text, opset, message):
    with pytest.raises(SameDiffError, match=re.escape(message)):
        load(text, opset)


def test_a_function_that_calls_itself():
    text = """(float[2] x) => (y) {y = my.F(x)}
    <domain: "my", opset_import: ["my" : 1]> F (x) => (y) {y = my.F(x)}"""
    with pytest.raises(SameDiffError, match="calls itself"):
        load(text, domains=["my"])


def test_a_file_cut_short_at_any_point():
    data = dense().SerializeToString()
    for length in range(1, len(data)):
        with pytest.raises(SameDiffError, match="cut short"):
            SameDiff.from_onnx(data[:length])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (POINTER, "Git LFS pointer"),
        (b"x,y\n1,2\n", "is not an ONNX model"),
        (b"PK\x03\x04" + bytes(40), "PyTorch"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (gzip.compress(b"model", mtime=0), "gzip"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, data, message):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(SameDiffError, match=f"m.onnx.* {message}"):
        SameDiff.from_onnx(tmp_path / "m.onnx")


def test_what_is_no_file(tmp_path):
    for source in (tmp_path / "missing.onnx", tmp_path):
        with pytest.raises(SameDiffError, match="Cannot read"):
            SameDiff.from_onnx(source)
    with pytest.raises(SameDiffError, match="Expected a path"):
        SameDiff.from_onnx(3)


@pytest.fixture
def path(tmp_path):
    """A model with its weight in the file `weights`."""
    (tmp_path / "folder").mkdir()
    path = tmp_path / "folder" / "m.onnx"
    onnx.save(dense(), path, save_as_external_data=True, location="weights")
    return path


def test_external_data(path, tmp_path):
    np.testing.assert_array_equal(SameDiff.from_onnx(str(path))["w"].value, normal(20, 20))
    with pytest.raises(SameDiffError, match="Pass the model's path"):
        SameDiff.from_onnx(onnx.load(path, load_external_data=False))
    # As a download cache has it: links to files of other names.
    (tmp_path / "links").mkdir()
    for file, blob in ((path, "a"), (path.parent / "weights", "b")):
        (tmp_path / "links" / file.name).symlink_to(file.rename(path.parent / blob))
    linked = SameDiff.from_onnx(tmp_path / "links" / "m.onnx")
    np.testing.assert_array_equal(linked["w"].value, normal(20, 20))


@pytest.mark.parametrize(
    ("data", "message"), [(None, "is missing"), (bytes(100), "cut short"), (POINTER, "Git LFS")]
)
def test_bad_external_data(path, data, message):
    (path.parent / "weights").unlink()
    if data is not None:
        (path.parent / "weights").write_bytes(data)
    with pytest.raises(SameDiffError, match=f"'w' keeps its external data in 'weights'.*{message}"):
        SameDiff.from_onnx(path)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(path, tmp_path, way):
    outside = (path.parent / "weights").rename(tmp_path / "weights")
    (path.parent / "link").symlink_to(outside)
    proto = onnx.load(path, load_external_data=False)
    (entry,) = (e for e in proto.graph.initializer[0].external_data if e.key == "location")
    entry.value = {"relative": "../weights", "absolute": str(outside), "link": "link"}[way]
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(SameDiffError, match="outside the model's folder"):
        SameDiff.from_onnx(path)


def test_without_the_onnx_package():
    code = "import sys, samediff; sys.modules['onnx'] = None; samediff.SameDiff.from_onnx('m')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install onnx" in result.stderr
