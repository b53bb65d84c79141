"""A small model's files, and a way to run a command among them."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from samediff import SameDiff
from samediff.cli import main
from tests.inference.support import batches, normal

X, W = normal(3, 4), normal(4, 2)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sd = SameDiff()
    x, labels = sd.placeholder("x", ("batch", 4)), sd.placeholder("labels", ("batch",), "int32")
    logits = (sd.math.tanh(x).rename("hidden") @ sd.var("w", W)).rename("logits")
    sd.set_loss_variables(sd.loss.softmax_cross_entropy(logits, labels).rename("loss"))
    sd.save("model.samediff")
    onnx.save(sd.to_onnx([logits]), "model.onnx")
    np.save("x.npy", X)
    return sd


@pytest.fixture
def command(capsys, files):
    def run(line, status=0):
        if "built.engine" in line and not Path("built.engine").exists():
            files.build_engine("logits", [{"x": batches(1, 3, 8, 4)}]).save("built.engine")
        try:
            found = main(shlex.split(line))
        except SystemExit as exit:
            found = exit.code
        output, errors = capsys.readouterr()
        assert found == status, errors
        run.notes = errors
        return errors if status else output

    return run
