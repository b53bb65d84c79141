"""Writes docs/from-samediff.md from samediff_names.tsv, and the tables of docs/ops.md.

Run it as `python tools/write_op_docs.py` after changing the mapping or a public op.
"""

import csv
import inspect
import itertools
import pathlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from samediff import SameDiff
from samediff.ops.namespaces import NAMESPACES

TOOLS = pathlib.Path(__file__).parent
DOCS = TOOLS.parent / "docs"
MARKER = "<!-- The rest of this page is written by tools/write_op_docs.py. -->"


class Row(NamedTuple):
    """A SameDiff method, and an expression that does its job here."""

    namespace: str
    name: str
    equivalent: str
    note: str = ""


def mapping() -> list[Row]:
    """The rows of samediff_names.tsv."""
    lines = (TOOLS / "samediff_names.tsv").read_text(encoding="utf-8").splitlines()
    return [
        Row(*fields) for fields in csv.reader(lines[1:], delimiter="\t", quoting=csv.QUOTE_NONE)
    ]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(c.replace("|", r"\|") for c in line) + " |" for line in lines
    )


def _mapping_sections() -> list[str]:
    rows = mapping()
    names = {row.name for row in rows}
    missing = {row.name for row in rows if not row.equivalent}
    sections = [
        f"Of SameDiff's {len(names)} distinct names, {len(names - missing)} have an equivalent."
    ]
    for namespace, group in itertools.groupby(rows, lambda row: row.namespace):
        cells = [
            (f"`{r.name}`", f"`{r.equivalent}`" if r.equivalent else "None", r.note) for r in group
        ]
        sections += [f"## {namespace}", _table(("SameDiff", "Here", "Note"), cells)]
    return sections


def _entry(name: str, function: object) -> tuple[str, str]:
    assert callable(function)
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    arguments = str(inspect.Signature(bare)).replace(", /", "")
    summary = (inspect.getdoc(function) or "").partition("\n")[0]
    return f"`{name}{arguments}`", summary.replace("*", r"\*")


def _reference_sections() -> list[str]:
    sd, sections = SameDiff(), []
    for space in [*NAMESPACES, "layers"]:
        namespace = getattr(sd, space)
        entries = [_entry(name, getattr(namespace, name)) for name in dir(namespace)]
        sections += [f"## sd.{space}", _table(("Function", "Gives"), entries)]
    return sections


def pages() -> dict[pathlib.Path, str]:
    """Each page as it should be. What comes before the marker is kept."""
    generated = {"from-samediff.md": _mapping_sections(), "ops.md": _reference_sections()}
    result = {}
    for name, sections in generated.items():
        introduction = (DOCS / name).read_text(encoding="utf-8").partition(MARKER)[0]
        result[DOCS / name] = "\n\n".join([introduction + MARKER, *sections]) + "\n"
    return result


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
