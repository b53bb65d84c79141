"""The images that the demo trains on."""

import gzip
import math
import os
import zlib
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph.types import HostArray

_UNSIGNED_BYTES = b"\0\0\x08"


class Images(NamedTuple):
    """Grey images [N, H, W] and their labels [N], all uint8."""

    train_images: HostArray
    train_labels: HostArray
    test_images: HostArray
    test_labels: HostArray


def load_digits() -> Images:
    """The UCI handwritten digits of E. Alpaydin and C. Kaynak, with every fifth held out."""
    text = gzip.decompress((resources.files("samediff.cli") / "data/digits.csv.gz").read_bytes())
    table = np.loadtxt(text.splitlines(), np.uint8, delimiter=",")
    images, labels = table[:, :-1].reshape(-1, 8, 8), table[:, -1]
    held_out = np.arange(len(table)) % 5 == 0
    return Images(images[~held_out], labels[~held_out], images[held_out], labels[held_out])


def load_idx(directory: str | os.PathLike[str]) -> Images:
    """The four files of MNIST's format in `directory`, compressed or not."""
    arrays = []
    for split in ("train", "t10k"):
        images, labels = (
            _read_idx(_find(Path(directory), split, *part), part[1])
            for part in (("images", 3), ("labels", 1))
        )
        if len(images) != len(labels) or not len(images):
            raise SameDiffError(
                f"The {split} files hold {len(images)} images, but {len(labels)} labels."
            )
        arrays += [images, labels]
    train, test = (images.shape[1:] for images in arrays[::2])
    if train != test or 0 in train:
        raise SameDiffError(
            f"The images in {directory} must have one size, not empty, but are {train} and {test}."
        )
    return Images(*arrays)


def _find(directory: Path, split: str, content: str, rank: int) -> Path:
    for path in sorted(directory.rglob(f"{split}-{content}[-.]idx{rank}-ubyte*")):
        if path.is_file():
            return path
    raise SameDiffError(
        f"{directory} has no file {split}-{content}-idx{rank}-ubyte or .gz. "
        "Name the folder with MNIST's four files."
    )


def _read_idx(path: Path, rank: int) -> HostArray:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise SameDiffError(f"Cannot read {path}: {error}. Download it again.") from None
    start = 4 + 4 * rank
    if data[:4] != _UNSIGNED_BYTES + bytes([rank]) or len(data) < start:
        raise SameDiffError(f"{path} is not an IDX file of bytes with {rank} dims.")
    shape = np.frombuffer(data, ">u4", rank, 4).tolist()
    if len(data) - start != math.prod(shape):
        raise SameDiffError(
            f"{path} should hold {math.prod(shape)} values, but has {len(data) - start}. "
            "Download it again."
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
