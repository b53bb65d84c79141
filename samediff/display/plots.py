"""The gradient-flow plot."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from samediff.graph.types import HostArray
from samediff.plotting import new_axes, verbatim

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_gradient_flow(gradients: Mapping[str, HostArray], ax: Axes | None = None) -> Axes:
    """One dot per layer, at the Euclidean norm of its gradients, on a logarithmic axis."""
    norms = _norms_by_layer(gradients)
    ax = new_axes(1 + 0.2 * max(len(norms), 4)) if ax is None else ax
    # A logarithmic axis has no place for the very values that matter most, so they are written.
    dots = [norm if 0 < norm < math.inf else math.nan for norm in norms.values()]
    for row, (norm, dot) in enumerate(zip(norms.values(), dots, strict=True)):
        if math.isnan(dot):
            note = "not finite" if norm else "zero"
            ax.text(0.01, row, note, color="C3", va="center", transform=ax.get_yaxis_transform())
    ax.plot(dots, range(len(dots)), marker="o", linewidth=1)
    if shown := [dot for dot in dots if not math.isnan(dot)]:
        ax.set_xscale("log")
        # The limits also cover what was plotted on these axes before.
        ax.set_xlim(min(*shown, ax.dataLim.minposx) / 4, max(*shown, ax.dataLim.xmax) * 4)
    ax.set_yticks(range(len(norms)), map(verbatim, norms))
    ax.set(xlabel="norm of the gradient", ylim=(len(norms) - 0.5, -0.5))
    ax.grid(alpha=0.3)
    return ax


def _norms_by_layer(gradients: Mapping[str, HostArray]) -> dict[str, float]:
    norms: dict[str, float] = {}
    for name, gradient in gradients.items():
        # Layers name their weights "head/kernel", and torch names them "head.weight".
        layer = name.rpartition("/")[0] or re.sub(r"(?<=.)\.[a-z_]+$", "", name)
        norm = np.linalg.norm(np.asarray(gradient, np.float64))
        norms[layer] = math.hypot(norms.get(layer, 0.0), norm)
    return norms
