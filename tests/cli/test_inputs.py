"""Inputs from ONNX's TensorProto files and from raw binaries."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from samediff import SameDiffError
from samediff.cli.inputs import Wanted, load_inputs
from tests.cli.conftest import W, X

A, B = np.arange(12, dtype="float32").reshape(3, 4), np.arange(6).reshape(2, 3)
INPUTS = {"a": Wanted(A.dtype, (-1, 4)), "b:0": Wanted(B.dtype, (2, 3))}


def write(path, array, name=None):
    Path(path).parent.mkdir(exist_ok=True)
    onnx.save_tensor(onnx.numpy_helper.from_array(array, name), path)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("named_a.pb", A, "a"), write("named_b.pb", B, "b:0")
    write("first.pb", A), write("second.pb", B)
    write("set/input_0.pb", A, "old"), write("set/input_1.pb", B), write("set/output_0.pb", A, "y")
    A.tofile("a.bin"), B.tofile("b.dat")


@pytest.mark.parametrize(
    "line",
    [
        "named_b.pb named_a.pb",
        "b:0=second.pb a=set/output_0.pb",
        "first.pb second.pb",
        "set/input_1.pb set/input_0.pb",
        "set",
        "a:a.bin b:0=b.dat",
    ],
)
def test_each_file_finds_its_input(line):
    found = load_inputs(line.split(), INPUTS)
    assert found.keys() == INPUTS.keys()
    assert_array_equal(found["a"], A, strict=True)
    assert_array_equal(found["b:0"], B, strict=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("set/output_0.pb", "own name, 'y', is no input's"),
        ("first.pb second.pb first.pb", "no input number 2"),
        ("a=short.pb", "cut short or damaged"),
        ("a=empty.pb", "not an ONNX TensorProto"),
        ("a=hollow.pb", "does not fill its shape"),
        ("a=words.pb", "string is not supported"),
        ("a=pointer.bin", "git lfs pull"),
        ("a=set", "is a folder"),
        ("a.bin", "Say which input"),
        ("a=odd.bin", r"has 20 bytes, .* a multiple of 16\."),
        ("a=empty.bin", "has 0 bytes"),
        ("b:0=odd.bin", r"has 20 bytes, .* int64\[2, 3\], takes 48\."),
        ("a=numbers.txt", "name it .bin"),
        ("mask=a.bin", "other than 0 and 1"),
        ("image=a.bin", "Give --shapes image:DIMS"),
    ],
)
def test_a_wrong_file_gets_its_cause(line, message):
    Path("short.pb").write_bytes(Path("first.pb").read_bytes()[:-5])
    onnx.save_tensor(onnx.TensorProto(dims=[3, 4], data_type=1), "hollow.pb")
    write("words.pb", np.array(["one"], object))
    Path("pointer.bin").write_text("version https://git-lfs.github.com/spec/v1")
    Path("numbers.txt").write_text("1.0 2.0 3.0 4.0\n")
    Path("odd.bin").write_bytes(bytes(20))
    Path("empty.pb").touch(), Path("empty.bin").touch()
    more = {"mask": Wanted(np.dtype(bool), (48,)), "image": Wanted(A.dtype, (-1, -1))}
    with pytest.raises(SameDiffError, match=message):
        load_inputs(line.split(), INPUTS if "=" not in line else INPUTS | more)


def test_positions_are_refused_where_inputs_are_cut_away():
    assert list(load_inputs(["named_a.pb", "named_b.pb"], {"a": INPUTS["a"]}, ["b:0"])) == ["a"]
    with pytest.raises(SameDiffError, match="positions shift"):
        load_inputs(["set"], {"b:0": INPUTS["b:0"]}, ["a"])


def test_the_profile_shapes_a_raw_file_whose_size_cannot():
    assert_array_equal(load_inputs(["a.bin"], {"a": Wanted(A.dtype, (-1, -1), (3, 4))})["a"], A)


def test_a_raw_file_is_run(command):
    X.astype("float32").tofile("x.bin")
    command("run model.onnx --input x.bin -o y.npy")
    assert "x.bin is read as float32[3, 4]" in command.notes
    assert_allclose(np.load("y.npy"), np.tanh(X) @ W, atol=1e-5)
    assert "has 48 bytes" in command("run model.onnx --input x.bin --shapes x:2x4", 1)


def test_a_raw_file_of_any_number_of_examples_calibrates(command):
    np.tile(X, (5, 1)).astype("float32").tofile("x.bin")
    command("run model.onnx --int8 --calib=x.bin --shapes x:3x4 --input x.npy -o y.npy")
    assert "1 of 1 layers" in command.notes
    assert 0 < np.abs(np.load("y.npy") - np.tanh(X) @ W).max() < 0.05
