"""Checks on the files that a model is read from."""

from collections.abc import Mapping
from pathlib import Path

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download the file."

ZIP, HDF5 = b"PK\x03\x04", b"\x89HDF"
_NO_MODELS = {
    b"\x1f\x8b": "a gzip archive. Unpack it",
    b"<!doctype": "a web page. Download the raw file",
    b"<html": "a web page. Download the raw file",
}


def other_format(data: bytes, wanted: str, formats: Mapping[bytes, str]) -> str | None:
    """The rest of a sentence about a file, if it plainly holds something else than a model."""
    if not data:
        return "is empty. Download or export the model again."
    if data.startswith(LFS_POINTER):
        return LFS_ADVICE
    start = data[:64].lstrip().lower()
    for magic, advice in {**formats, **_NO_MODELS}.items():
        if start.startswith(magic.lower()):
            return f"is not {wanted}: it is {advice} first."
    return None


def lies_with(file: Path, model: Path) -> bool:
    """Whether a file is in the folder of the model's own file, once links are followed."""
    # A download cache links the model and its data to files that lie together somewhere else.
    return any(map(file.resolve().is_relative_to, (model.parent.resolve(), model.resolve().parent)))
