"""What is written on a drawing's boxes and arrows."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from samediff.display.folding import Box
from samediff.display.outline import Entry, Mark, inputs_of, is_named
from samediff.graph.names import GENERATED
from samediff.graph.types import describe_type, element_count

_PLUMBING = {"broadcast_to", "cast", "expand_dims", "index", "reshape", "switch", "transpose"}
_MOST_KINDS = 3


@dataclass
class Arrow:
    """All that one box reads from another."""

    source: Box
    target: Box
    is_next: bool
    lines: list[str] = field(default_factory=list)
    mark: Mark | None = None


def arrows_between(boxes: Sequence[Box]) -> list[Arrow]:
    """The links that cross from box to box, labelled with their types."""
    box_of = {node: box for box in boxes for node in box.nodes}
    arrows: dict[tuple[Box, Box, bool], Arrow] = {}
    for node, target in box_of.items():
        for link in node.links:
            if (source := box_of[link.source]) is target:
                continue
            key = source, target, link.is_next
            arrow = arrows.setdefault(key, Arrow(*key))
            lines = [describe_type(link.value.dtype, link.value.shape)]
            is_hidden = (
                source.kind == "frame"
                or link.source.value is not link.value
                or link.source.kind == "port"
            )
            if (
                is_hidden
                and is_named(link.value)
                and node.kind != "output"
                and not link.value._inner
            ):
                lines.insert(0, link.value.name)
            arrow.lines += [line for line in lines if line not in arrow.lines]
            arrow.mark = "flows" if arrow.mark == "flows" else link.mark or arrow.mark
    return list(arrows.values())


def caption(box: Box, outputs: set[str]) -> list[str]:
    """A box's title, and the lines below it."""
    first = box.nodes[0]
    if box.kind == "node":
        name, lines = _relative(first.value.name, box), [first.title]
        if first.kind in ("variable", "constant"):
            lines = [name, "state" * first.value._is_state, "frozen" * first.value._frozen]
        elif first.kind == "op" and is_named(first.value) and first.value.name not in outputs:
            lines = [name, first.title]
    elif box.kind == "frame" and box.path[-1].is_one_call:
        lines = [box.path[-1].title.partition(GENERATED)[0]]
    else:
        lines = [
            box.path[-1].title if box.kind == "frame" else _run_title(box),
            _contents(box.nodes),
            _weights(box.nodes),
        ]
        lines += [f"holds {node.value.name}" for node in box.nodes if node.is_gradient_source]
    if stops := [node for node in box.nodes if node.stops_gradient]:
        lines.append("gradient stops " + ("here" if box.kind == "node" else f"at {stops[0].title}"))
    return [line for line in lines if line]


def _relative(name: str, box: Box) -> str:
    scope = "".join(f"{frame.title}/" for frame in box.path if frame.owner is None)
    return name.lstrip("/").removeprefix(scope) or name


def _run_title(box: Box) -> str:
    """The stem that its layers' names share, or else the first and the last."""
    level = len(box.path)
    weights = [node for node in box.nodes if node.kind == "variable"]
    names = [
        node.path[level].title if node.path[level:] else _relative(node.value.name, box)
        for node in weights or box.nodes
    ]
    stem = os.path.commonprefix(names)  # noqa: RUF071 (these are not paths)
    if not all(name == stem or name[len(stem)] in "_./" for name in names):
        stem = re.sub(r"[^_./]*$", "", stem)
    stem = stem.rstrip("_./")
    rest = {name.removeprefix(stem).lstrip("_./")[:1] for name in names}
    # "layer" says nothing about layer_3 to layer_5.
    return stem if stem and not any(map(str.isdigit, rest)) else f"{names[0]} … {names[-1]}"


def _contents(nodes: Sequence[Entry]) -> str:
    """The ops that say most about a group: those that apply its weights, and its last."""
    ops = [n for n in nodes if n.kind == "op" and n.title not in _PLUMBING]
    loops = dict.fromkeys(n.path[-1] for n in nodes if n.kind == "port")
    members = set(nodes)
    weighted = [n for n in ops if any(s.kind == "variable" and s in members for s in inputs_of(n))]
    weighted = [n for n in weighted if n.title != "add"] or weighted  # a bias goes without saying
    last = [n for n in ops[-1:] if n.title != "add" and not loops]
    telling = dict.fromkeys([*weighted, *last] if weighted else ops)
    kinds = Counter(frame.title for frame in loops if any(frame not in n.path for n in nodes))
    kinds.update(node.title.partition("(")[0] for node in telling)
    parts = [
        f"{count} {kind}" if count > 1 else kind for kind, count in kinds.most_common(_MOST_KINDS)
    ]
    return ", ".join(parts) + ", …" * (len(kinds) > _MOST_KINDS)


def _weights(nodes: Sequence[Entry]) -> str:
    weights = [n.value for n in nodes if n.kind == "variable" and not n.value._is_state]
    trained = sum(element_count(v.shape) or 0 for v in weights if not v._frozen)
    frozen = sum(element_count(v.shape) or 0 for v in weights if v._frozen)
    counts = [f"{trained:,} weights"] * bool(trained) + [f"{frozen:,} frozen"] * bool(frozen)
    ruled = (n.value for n in nodes if n.kind == "variable" and n.value in n.value.sd._updates)
    state = sum(element_count(v.shape) or 0 for v in ruled if v._is_state)
    return ", ".join(counts + [f"{state:,} of state"] * bool(state))
