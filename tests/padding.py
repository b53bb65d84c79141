"""Fills an engine's padding with what would show in a result, or trip a check."""

import contextlib
from unittest import mock

import numpy as np


def poison(shape, dtype):
    dtype = np.dtype(dtype)
    value = True if dtype.kind == "b" else np.iinfo(dtype).max if dtype.kind in "iu" else np.nan
    return np.full(shape, value, dtype)


@contextlib.contextmanager
def poisoned():
    with mock.patch("samediff.inference.resizing.blank", poison):
        yield
