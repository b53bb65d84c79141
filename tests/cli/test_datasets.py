"""The demo's images."""

import gzip

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import datasets

from samediff import SameDiffError
from samediff.cli.datasets import load_digits, load_idx

IMAGES, LABELS = np.arange(24, dtype="uint8").reshape(4, 2, 3), np.array([3, 0, 1, 2], "uint8")


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx(IMAGES))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(idx(LABELS))
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES[:1])))
    (tmp_path / "raw/t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(LABELS[:1])))
    return tmp_path


def test_the_digits_are_those_of_scikit_learn():
    data, reference = load_digits(), datasets.load_digits()
    assert_array_equal(data.test_images, reference.images[::5])
    assert_array_equal(data.train_labels, np.delete(reference.target, np.s_[::5]))


def test_idx_files_are_read_in_their_usual_spellings(folder):
    for found, expected in zip(
        load_idx(folder), (IMAGES, LABELS, IMAGES[:1], LABELS[:1]), strict=True
    ):
        assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not an IDX file"),
        (idx(LABELS), "not an IDX file"),
        (idx(IMAGES)[:10], "not an IDX file"),
        (idx(IMAGES)[:-1], "should hold 24 values, but has 23"),
        (gzip.compress(idx(IMAGES), mtime=0)[:-9], "Cannot read"),
        (idx(IMAGES[:3]), "3 images, but 4 labels"),
        (idx(IMAGES.reshape(4, 3, 2)), "must have one size"),
    ],
    ids=range(7),
)
def test_damaged_files(folder, data, message):
    (folder / "train-images-idx3-ubyte").write_bytes(data)
    with pytest.raises(SameDiffError, match=message):
        load_idx(folder)


def test_a_missing_folder(tmp_path):
    with pytest.raises(SameDiffError, match="has no file train-images-idx3-ubyte"):
        load_idx(tmp_path / "missing")
