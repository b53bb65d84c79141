"""Replaces a file in one step, so that a kill or a full disk leaves the old one whole."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` if the block succeeds."""
    path = Path(os.path.realpath(path))  # so that a link stays a link
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    # A folder, since the writer may make temporary files of its own beside the draft.
    folder = tempfile.mkdtemp(PARTIAL_SUFFIX, f".{path.name[:50]}.", path.parent)
    try:
        draft = Path(folder, "draft")
        draft.touch()
        mode = stat.S_IMODE((path if path.exists() else draft).stat().st_mode)
        yield draft
        _flush(draft, os.O_RDWR)
        draft.chmod(mode)
        os.replace(draft, path)
        with contextlib.suppress(OSError):  # not every system can flush a folder
            _flush(path.parent, os.O_RDONLY)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
