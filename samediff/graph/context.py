"""What a thread is building at the moment, and where in the user's code it is."""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from samediff.samediff import SameDiff

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

# Joins the names of nodes that a pass made into one.
MERGED = " + "

# Orders variables by creation, so a loop can tell what was made inside it.
next_serial = itertools.count().__next__


class Location(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        cell = shell and shell.compile.format_code_name(self.file)
        return f"{cell[1]}, line {self.line}" if cell else f"{self.file}:{self.line}"


class Origin(NamedTuple):
    """The node of the user's graph that a derived node stands for."""

    name: str
    location: Location


class _Building(threading.local):
    sd: SameDiff | None = None  # serves calls that have no variable among their operands
    origin: Origin | None = None


building = _Building()


def user_location() -> Location:
    """The nearest caller outside the library."""
    if building.origin is not None:
        return building.origin.location
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno)


@contextmanager
def deriving(sd: SameDiff, name: str, location: Location | None = None) -> Iterator[None]:
    """Nodes made in this block borrow `name` and `location`, and stay out of the graph's listing.

    Passes and gradient rules work this way, so compiling never changes the user's graph.
    """
    outer = building.sd, building.origin
    building.sd, building.origin = sd, Origin(name, location or user_location())
    try:
        yield
    finally:
        building.sd, building.origin = outer
