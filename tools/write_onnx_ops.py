"""Writes the table of ops in docs/onnx.md, from the converters and exporters."""

import re
from pathlib import Path

import onnx

from samediff.graph.registry import is_built_in, registered_ops
from samediff.onnx.definitions import body_versions
from samediff.onnx.exporter import is_exportable
from samediff.onnx.registry import CONVERTERS
from samediff.ops.steering import GradientControl
from samediff.ops.training_mode import IsTraining

PAGE = Path(__file__).parent.parent / "docs" / "onnx.md"
TABLE = re.compile(r"(?<=<!-- ops -->\n).*(?=<!-- end -->)", re.DOTALL)


def table() -> str:
    """The table, for the installed onnx."""
    standard = {s.name: s for s in onnx.defs.get_all_schemas() if not s.domain}
    converted = {op_type for domain, op_type in CONVERTERS if not domain}
    expanded = {name for name, schema in standard.items() if body_versions(schema)} - converted
    kept_in = {
        name
        for name, op in registered_ops().items()
        if is_built_in(op)
        and not is_exportable(op)
        and not issubclass(op, GradientControl | IsTraining)
    }
    rows = {
        "Imported by a converter": converted,
        f"Imported from its function in onnx {onnx.__version__}": expanded,
        f"Not imported, of onnx {onnx.__version__}": standard.keys() - converted - expanded,
        "Ours that are not exported": kept_in,
    }
    lines = [f"| {what} | {len(ops)} | {', '.join(sorted(ops))} |" for what, ops in rows.items()]
    return "\n".join(["| | Count | Ops |", "|---|---|---|", *lines, ""])


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text()))
