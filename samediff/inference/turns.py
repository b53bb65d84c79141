"""Lets threads take turns with requests that are mostly Python.

Each call into XLA or the driver hands the interpreter to another thread, eight times a request, and
that takes longer than a small request does. A thread that waits for its turn asks for none of them.
"""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SHORT_SECONDS = 300e-6  # in a longer request, another thread gains more from the device's time
_PATIENCE_SECONDS = 0.01  # so that nobody waits for another's compile
_LONG_IN_A_ROW, _FREE_REQUESTS = 16, 2000


class Turns:
    """Requests run one by one until several in a row are long. It tries again now and then."""

    def __init__(self) -> None:
        self._lock, self._long, self._free = threading.Lock(), 0, 0

    def run(self, request: Callable[[], T]) -> T:
        """The request's result."""
        if self._free > 0:
            self._free -= 1  # threads may miscount, which does no harm
            return request()
        if not self._lock.acquire(timeout=_PATIENCE_SECONDS):
            return request()
        start = time.perf_counter()
        try:
            return request()
        finally:
            self._long = self._long + 1 if time.perf_counter() - start > _SHORT_SECONDS else 0
            if self._long >= _LONG_IN_A_ROW:
                self._long, self._free = 0, _FREE_REQUESTS
            self._lock.release()
