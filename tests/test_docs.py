"""Runs the examples in the manual and in the docstrings, and follows the manual's links."""

import doctest
import importlib
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from samediff import SameDiff
from samediff.cli import main
from samediff.graph import registry

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    """Each block, moved down to its own line of the page, so that tracebacks point there."""
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        yield "\n" * text.count("\n", 0, block.start(1)) + block[1]


def modules_with_examples():
    for package, prefix in (("samediff", ""), ("ops", "samediff.")):
        for path in sorted((ROOT / package).rglob("*.py")):
            if ">>> " in path.read_text(encoding="utf-8"):
                name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
                yield prefix + name.removesuffix(".__init__")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """An empty folder; and the ops that an example defines are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    before = set(registry._OPS)
    yield
    for name in registry._OPS.keys() - before:
        del registry._OPS[name]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(blocks(p, "python"))], ids=lambda p: p.name
)
def test_the_examples_of_a_page(page):
    namespace = {"__name__": "example"}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)
    if page.name == "command-line.md":  # its commands use the files that its Python wrote
        for line in "".join(blocks(page, "sh")).splitlines():
            assert not line or main(shlex.split(line, comments=True)[1:]) == 0, line


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_the_examples_in_docstrings(name):
    scope = {"SameDiff": SameDiff, "np": np}
    failed, attempted = doctest.testmod(importlib.import_module(name), extraglobs=scope)
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
