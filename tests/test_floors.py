"""A part imports only from the floors below it."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import samediff

FLOORS = [
    ["errors", "plotting", "progress", "tables", "version"],
    ["graph"],
    ["ops", "runtime"],
    ["compiler", "importing", "layers", "storage"],
    ["diagnostics", "display", "evaluation", "inference", "onnx", "tensorflow", "training"],
    ["persistence", "quantization"],
    ["samediff"],
    ["cli", "testing"],
    ["__init__", "__main__"],
]
FLOOR_OF = {part: number for number, parts in enumerate(FLOORS) for part in parts}
PACKAGE = Path(samediff.__file__).parent


def imports(node):
    """The modules that are imported when the code runs."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


def test_a_name_has_one_meaning():
    definitions = Counter(
        node.name
        for part in parts()
        for file in (part.resolve().rglob("*.py") if part.is_dir() else [part])
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in definitions.items() if count > 1] == []


def test_only_the_target_asks_about_the_device():
    asking = re.compile(
        r"\b(current_device|default_backend|local_devices|on_gpu|on_cpu|on_nvidia_gpu|Target\.local)\("
    )
    files = [
        file.name
        for file in (PACKAGE / "compiler").rglob("*.py")
        if asking.search(file.read_text())
    ]
    assert files == ["target.py"]


def parts():
    return sorted(p for p in PACKAGE.iterdir() if p.suffix == ".py" or (p / "__init__.py").exists())


@pytest.mark.parametrize("part", parts(), ids=lambda path: path.stem)
def test_imports_go_down(part):
    for file in part.resolve().rglob("*.py") if part.is_dir() else [part]:
        # ONNX's backend is a way in from outside, as the commands are.
        floor = FLOOR_OF["cli" if file.match("onnx/backend.py") else part.stem]
        for module in imports(ast.parse(file.read_text())):
            assert not module.startswith("jax._src"), file
            package, other, *_ = *module.split("."), ""
            if package == "samediff" and other != part.stem:
                is_lower = FLOOR_OF.get(other, len(FLOORS)) < max(floor, 1)
                assert is_lower, f"{file} imports {module}"
