"""Tables that show as text in a terminal, and as HTML in a notebook."""

import html
from collections.abc import Sequence
from typing import Self


class Table(str):
    """Aligned text, which also knows its cells."""

    _cells: list[Sequence[str]]
    _footer: str

    def __new__(
        cls, header: Sequence[str], rows: Sequence[Sequence[str]], footer: str = ""
    ) -> Self:
        cells = [header, *rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        table = super().__new__(cls, "\n".join([*lines, footer]).rstrip())
        table._cells, table._footer = cells, footer
        return table

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
                + "</tr>"
            )

        body = row(self._cells[0], "th") + "".join(row(cells, "td") for cells in self._cells[1:])
        return f"<table>{body}</table><p>{html.escape(self._footer)}</p>"
