"""A graph as a table."""

from collections.abc import Sequence

from samediff.graph import SDVariable
from samediff.graph.graph import Graph
from samediff.graph.types import describe_type, element_count


class Summary(str):
    """Text that shows as it prints."""

    def __repr__(self) -> str:
        return str(self)


def summarise(sd: Graph) -> Summary:
    """One row per variable, then the totals."""
    variables = sd.variables()
    rows = [("Name", "Kind", "Type", "Computed as")]
    rows += [(v.name, _kind(v), describe_type(v.dtype, v.shape), _formula(v)) for v in variables]
    weights = sum(element_count(v.shape) or 0 for v in variables if v.trainable)
    ops = len({v.op for v in variables if v.op})
    return Summary(f"{_table(rows)}\n{ops:,} ops, {weights:,} trainable parameters")


def _kind(variable: SDVariable) -> str:
    return variable.kind.name + " (state)" * variable._is_state + " (frozen)" * variable._frozen


def _formula(variable: SDVariable) -> str:
    def short(arg: SDVariable) -> str:
        value = arg.op.attributes["value"] if arg.op and arg.op.op_name == "literal" else None
        return arg.name if value is None or value.size > 8 else " ".join(str(value).split())

    op = variable.op
    return f"{op.op_name}({', '.join(map(short, op.args))})" if op else ""


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
