"""Reads JSON that may be damaged or hostile."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from samediff.errors import SameDiffError, first_line

T = TypeVar("T")

DEEPEST_JSON = 64

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def parse(text: bytes) -> dict[str, Any]:
    """The JSON object in `text`. Raises ValueError if there is none."""
    check_nesting(text)
    return typed(json.loads(text), dict)


def check_nesting(text: bytes) -> None:
    """Raises ValueError if JSON is nested too deeply, without recursing itself."""
    marks = np.frombuffer(re.sub(rb"[^\[\]{}]+", b"", _STRING.sub(b"", text)), np.uint8)
    moves = np.where((marks == ord("[")) | (marks == ord("{")), np.int8(1), np.int8(-1))
    if moves.cumsum(dtype=np.int32).max(initial=0) > DEEPEST_JSON:
        raise ValueError(f"its JSON is nested deeper than the limit of {DEEPEST_JSON} levels")


def typed(value: Any, kind: type[T]) -> T:
    """`value`, which must be exactly of this type."""
    if type(value) is not kind:
        raise ValueError(f"it has {value!r:.60} in place of a value of type {kind.__name__}")
    return value


def natural(value: Any) -> int:
    """`value`, which must be a count or an index."""
    number = typed(value, int)
    if not 0 <= number < 2**53:
        raise ValueError(f"it has {number!r:.60} in place of a count")
    return number


@contextlib.contextmanager
def interpreting(what: str) -> Iterator[None]:
    """Blames the document for whatever goes wrong while it is taken apart."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise SameDiffError(f"{what} is damaged: {reason}. Use another copy.") from None
