"""Runs scripts in the Python that has TensorFlow, which `make test-slow` sets up."""

import importlib.util
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venv" / "tensorflow" / "bin" / "python"


def in_tensorflow(script, *arguments, **environment):
    assert PYTHON.exists(), "Run `make .venv/tensorflow` first."
    assert importlib.util.find_spec("tensorflow") is None
    command = [PYTHON, "-m", f"tests.tensorflow_.{script}", *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr[-3000:]
    return done.stdout
