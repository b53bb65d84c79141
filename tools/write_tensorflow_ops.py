"""Writes the table of ops in docs/tensorflow.md, from the converters."""

import re
from pathlib import Path

from samediff.graph.registry import is_built_in, registered_ops
from samediff.tensorflow.leaves import LEAVES
from samediff.tensorflow.registry import CONVERTERS, all_converters

PAGE = Path(__file__).parent.parent / "docs" / "tensorflow.md"
TABLE = re.compile(r"(?<=<!-- ops -->\n).*(?=<!-- end -->)", re.DOTALL)


def table() -> str:
    """A row for each file of converters."""
    ours = {op.tensorflow_name for op in registered_ops().values() if is_built_in(op)}
    rows = {
        "Leaves": {*LEAVES},
        "TensorFlow 1's frames": {"Enter", "Exit", "LoopCond", "Merge", "NextIteration", "NoOp"},
        "One to one": (all_converters().keys() & ours) - CONVERTERS.keys(),
    }
    for name, function in sorted(CONVERTERS.items(), key=lambda pair: pair[1].__module__):
        package, _, family = function.__module__.rpartition(".")
        if package.startswith("samediff."):
            rows.setdefault(family.replace("_", " ").capitalize(), set()).add(name)
    lines = [f"| {what} | {len(ops)} | {', '.join(sorted(ops))} |" for what, ops in rows.items()]
    return "\n".join(["| Family | Count | Ops |", "|---|---|---|", *lines, ""])


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text()))
