"""Gathers an outline's nodes into few enough boxes to read."""

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from samediff.display.outline import GRADIENTS, Entry, Path, inputs_of

_MOST_BOXES = 40
_FEWEST_BOXES = 10  # a picture with fewer says too little about a large graph
_RUNS = 24


@dataclass(eq=False)
class Box:
    """One node; or all those of a frame, which is the last of `path`; or a run of boxes."""

    kind: Literal["node", "frame", "run"]
    path: Path
    nodes: list[Entry]

    @property
    def place(self) -> Path:
        """The open frames around it."""
        return self.path[:-1] if self.kind == "frame" else self.path


def fold(nodes: Sequence[Entry], depth: int | None) -> list[Box]:
    """Folds the frames deeper than `depth`; with None, layers, and more if there are too many."""
    if depth is not None:
        return _fold_frames(nodes, depth, ())
    closed, finer = _layers(nodes), None
    for level in range(max((len(node.path) for node in nodes), default=0), -1, -1):
        boxes = _fold_frames(nodes, level, closed)
        if len(boxes) <= _MOST_BOXES:
            return _fold_runs(finer) if finer and len(boxes) < _FEWEST_BOXES else boxes
        finer = boxes
    return _fold_runs(boxes)


def _layers(nodes: Sequence[Entry]) -> set[Path]:
    """The innermost scopes that hold weights, and the frames of gradients and losses."""
    holders = {node.path for node in nodes if node.kind == "variable"}
    outer = {path[:i] for path in holders for i in range(len(path))}
    gradients = {n.path[: n.path.index(GRADIENTS) + 1] for n in nodes if GRADIENTS in n.path}
    losses = {node.path for node in nodes if node.path and node.path[-1].is_one_call}
    return (holders - outer) | gradients | losses


def _fold_frames(nodes: Sequence[Entry], depth: int, closed: Collection[Path]) -> list[Box]:
    boxes: dict[Hashable, Box] = {}
    for node in nodes:
        prefixes = (node.path[:i] for i in range(1, len(node.path) + 1))
        path = next((p for p in prefixes if len(p) > depth or p in closed), None)
        box = boxes.pop(path, None) or Box("frame" if path else "node", path or node.path, [])
        box.nodes.append(node)
        boxes[path or node] = box  # a box comes where its last node does
    return list(boxes.values())


def _fold_runs(boxes: Sequence[Box]) -> list[Box]:
    """Joins neighbours, and cuts where the fewest values cross: between residual blocks, say."""
    ends = {b for b in boxes if b.nodes[0].kind in ("placeholder", "output")}
    if len(ends) > _MOST_BOXES:
        ends = set()
    inner = [box for box in boxes if box not in ends]
    # Of equally narrow gaps, the best comes just before the graph branches.
    widths, usual = [max(width, 1) for width in (*_widths(inner), 0)], math.ceil(len(inner) / _RUNS)
    runs, start = [], 0
    while start < len(inner):
        stops = range(
            min(start + (usual + 1) // 2, len(inner)), min(start + 2 * usual, len(inner)) + 1
        )
        stop = min(
            (widths[i], widths[i + 1] <= widths[i], abs(i - start - usual), i) for i in stops
        )[-1]
        runs.append(_joined(inner[start:stop]))
        start = stop
    inputs = [box for box in boxes if box in ends and box.nodes[0].kind == "placeholder"]
    return [*inputs, *runs, *(box for box in boxes if box in ends and box not in inputs)]


def _widths(boxes: Sequence[Box]) -> list[int]:
    """For each gap, from before the first box to after the last, how many boxes are read across."""
    position = {node: i for i, box in enumerate(boxes) for node in box.nodes}
    last_reader = list(range(len(boxes)))
    for node, i in position.items():
        for source in inputs_of(node):
            if (j := position.get(source)) is not None:
                last_reader[j] = max(last_reader[j], i)
    widths, closing = [0], [0] * len(boxes)
    for i, last in enumerate(last_reader):
        closing[last] += 1
        widths.append(widths[-1] + 1 - closing[i])
    return widths


def _joined(boxes: Sequence[Box]) -> Box:
    if len(boxes) == 1:
        return boxes[0]
    return Box("run", _common(box.place for box in boxes), [n for box in boxes for n in box.nodes])


def _common(paths: Iterable[Path]) -> Path:
    shared = []
    for frames in zip(*paths, strict=False):
        if len(set(frames)) > 1:
            break
        shared.append(frames[0])
    return tuple(shared)
