"""Writes samediff/namespace_types.pyi, by which type checkers see `sd.math.tanh` and the rest.

mypy looks into a class that is reached through an instance, but not into a module.
"""

from pathlib import Path

from samediff import SameDiff
from samediff.graph.graph import Namespace

TARGET = Path(__file__).parent.parent / "samediff" / "namespace_types.pyi"


def stub() -> str:
    spaces = {k: v for k, v in sorted(vars(SameDiff()).items()) if isinstance(v, Namespace)}
    lines = ["# Written by tools/write_namespace_types.py.", "# ruff: noqa", "# fmt: off"]
    lines += [f"import {space._module.__name__} as _{name}" for name, space in spaces.items()]
    for name, space in spaces.items():
        lines += ["", f"class {name.title()}:"]
        lines += [f"    {each} = staticmethod(_{name}.{each})" for each in dir(space)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    TARGET.write_text(stub())
