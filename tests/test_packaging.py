"""The library works once installed, away from its checkout."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_demo_runs(source, tmp_path):
    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, check=True, capture_output=True, text=True
        ).stdout

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
        (requirement,) = tmp_path.glob("samediff-*.whl")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/python", "-m", "pip", "install", "--no-deps", requirement)
    # The dependencies are borrowed. A path file adds their folder, but not the checkout.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in run(
        "env/bin/python", "-c", "import samediff.ops as o; print(o.__file__)"
    )
    kernels = Path("samediff/compiler/kernels/cuda")
    sources = {path.name for path in (ROOT / kernels).glob("*.cu*")}
    assert sources and sources == {path.name for path in (packages / kernels).glob("*.cu*")}
    assert "agrees with the graph" in run("env/bin/samediff", "demo", "--epochs", "1")
