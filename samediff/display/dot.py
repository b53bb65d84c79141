"""Writes boxes and arrows in Graphviz's language."""

import html
import itertools
from collections.abc import Iterator, Mapping, Sequence

from samediff.display.folding import Box
from samediff.display.labels import Arrow
from samediff.tables import printable

_FLOWS, _CUT, _GREY = "#1565c0", "#c62828", "#5f6b76"
_FONT = '"Arial,Helvetica,sans-serif"'
_LONGEST_LINE, _MOST_LINES = 60, 3

_PREAMBLE = f"""digraph {{
graph [fontname={_FONT} fontsize=10 ranksep=0.16 nodesep=0.3 pad=0.1 newrank=true]
node [fontname={_FONT} fontsize=11 shape=box style="rounded,filled" color="{_GREY}" \
height=0.28 width=0.4 margin="0.12,0.05"]
edge [fontname={_FONT} fontsize=9 color="{_GREY}" fontcolor="{_GREY}" arrowsize=0.6]"""
_STYLES = {
    "placeholder": 'fillcolor="#dcedc8"',
    "variable": 'fillcolor="#ffe9b8" style=filled',
    "constant": 'fillcolor="#eceff1" style=filled',
    "op": "fillcolor=white",
    "port": 'fillcolor="#e1d5f0"',
    "output": 'fillcolor="#dcedc8" peripheries=2',
    "group": 'fillcolor="#dfecf7"',
}
_MARKS = {
    "flows": f' color="{_FLOWS}" penwidth=2.2',
    "cut": f' color="{_CUT}" style=dashed',
    None: "",
}
_LEGEND = {
    "flows": f'<font color="{_FLOWS}">It flows back along the thick arrows.</font>',
    "cut": f'<font color="{_CUT}">It is cut off from the dashed arrows.</font>',
}


def write_dot(captions: Mapping[Box, Sequence[str]], arrows: Sequence[Arrow], note: str) -> str:
    """The source of a picture of the boxes, with `note` below it."""
    ids = {box: f"n{i}" for i, box in enumerate(captions)}
    clusters = itertools.count()

    def frame(boxes: Sequence[Box], level: int) -> Iterator[str]:
        children: dict[object, list[Box]] = {}
        for box in boxes:
            if len(box.place) > level:
                children.setdefault(box.place[level], []).append(box)
            else:
                yield f"{ids[box]} [{_box(box, captions[box])}]"
        for inner in children.values():
            title, owner = inner[0].place[level]
            fill = "#f7f3fc" if owner else "#f8f9fa"
            yield f"subgraph cluster_{next(clusters)} {{"
            yield f'label=<<b>{_text(title)}</b>> labeljust=l style="rounded,filled"'
            yield f'color="#b0bac3" fillcolor="{fill}"'
            yield from frame(inner, level + 1)
            yield "}"

    lines = [_PREAMBLE, *frame(list(captions), 0)]
    lines += [f"{ids[each.source]} -> {ids[each.target]} [{_arrow(each)}]" for each in arrows]
    if note:
        used = {arrow.mark for arrow in arrows}
        legend = [line for mark, line in _LEGEND.items() if mark in used]
        lines.append(f"label=<<br/>{'<br/>'.join([_text(note, 4 * _LONGEST_LINE), *legend])}>")
    return "\n".join([*lines, "}\n"])


def _box(box: Box, caption: Sequence[str]) -> str:
    style = _STYLES[box.nodes[0].kind if box.kind == "node" else "group"]
    if any(node.stops_gradient for node in box.nodes):
        style += f' color="{_CUT}" fillcolor="#ffdcdc" penwidth=2'
    elif any(node.is_gradient_source for node in box.nodes):
        style += f' color="{_FLOWS}" penwidth=2'
    title, *details = map(_text, caption)
    below = "".join(f'<br/><font point-size="9">{line}</font>' for line in details)
    return f"label=<{title}{below}> {style}"


def _arrow(arrow: Arrow) -> str:
    if arrow.is_next:
        return f'label=" next" constraint=false style=dotted{_MARKS[arrow.mark]}'
    lines = arrow.lines[:_MOST_LINES] + ["…"] * (len(arrow.lines) > _MOST_LINES)
    label = "".join(f'  {_text(line)} <br align="left"/>' for line in lines)
    return f"label=<{label}>{_MARKS[arrow.mark]}"


def _text(text: str, longest: int = _LONGEST_LINE) -> str:
    """`text` as it must be written in an HTML-like label, where `\\N` is still an escape."""
    if len(text) > longest:
        text = f"{text[: longest // 2]}…{text[-longest // 2 :]}"
    return html.escape(printable(text)).replace("\\", "\\\\")
