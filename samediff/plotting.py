"""What all plots share. matplotlib is optional, so it is imported on first use."""

from __future__ import annotations

import base64
import importlib
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from samediff.errors import SameDiffError
from samediff.tables import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIZE = 6.4, 3.2  # inches


def new_axes(height: float = _SIZE[1]) -> Axes:
    """The axes of a new pyplot figure."""
    axes: Axes = _matplotlib("pyplot").subplots(figsize=(_SIZE[0], height), layout="constrained")[1]
    return axes


def as_png(plot: Callable[[Axes], object]) -> str:
    """What `plot` draws, in base64. pyplot never sees the figure, so it is not shown twice."""
    figure = _matplotlib("figure").Figure(figsize=_SIZE, layout="constrained")
    plot(figure.subplots())
    figure.savefig(file := io.BytesIO(), format="png", dpi=90)
    return base64.b64encode(file.getvalue()).decode()


def verbatim(name: str) -> str:
    """A label that matplotlib shows as `name`, not as a formula."""
    return printable(name).replace("$", r"\$")


def _matplotlib(module: str) -> Any:
    try:
        return importlib.import_module(f"matplotlib.{module}")
    except ImportError:
        raise SameDiffError("Plots need a package: pip install matplotlib") from None
