"""Tables that show as text in a terminal, and as HTML in a notebook."""

import html
import re
from collections.abc import Sequence
from typing import Self

_NUMBER = re.compile(r"-?[\d,]*\.?\d+(e[-+]?\d+)?%?")
# A notebook would typeset $x$ in a name, but for these classes.
_FRAME = '<div class="tex2jax_ignore mathjax_ignore" style="max-height:32em;overflow:auto">'


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


class Table(str):
    """Aligned text, which also knows its cells."""

    _cells: list[list[str]]
    _footer: str

    def __new__(
        cls, header: Sequence[str], rows: Sequence[Sequence[str]], footer: str = ""
    ) -> Self:
        cells = [list(map(printable, row)) for row in (header, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        table = super().__new__(cls, "\n".join([*lines, footer]).rstrip())
        table._cells, table._footer = cells, footer
        return table

    def __getnewargs__(self) -> tuple[list[str], list[list[str]], str]:  # type: ignore[override]
        return self._cells[0], self._cells[1:], self._footer

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        sides = [
            "right" if all(map(_NUMBER.fullmatch, column[1:])) else "left"
            for column in zip(*self._cells, strict=True)
        ]

        def row(cells: Sequence[str], tag: str) -> str:
            inner = (
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )
            return f"<tr>{''.join(inner)}</tr>"

        head, body = row(self._cells[0], "th"), "".join(row(each, "td") for each in self._cells[1:])
        table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
        return f"{_FRAME}{table}<p>{html.escape(self._footer)}</p></div>"
