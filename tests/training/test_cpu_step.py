"""What XLA's CPU code makes of a guarded step."""

import re

import jax
import numpy as np
import optax
import pytest

from samediff import TrainingConfig
from samediff.compiler.xla import Lowered


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU's step has no branch")
def test_adams_moments_are_updated_in_place(sd, monkeypatch):
    compiled, compile_it = [], Lowered.compile
    monkeypatch.setattr(
        Lowered, "compile", lambda x: compiled.append(compile_it(x)) or compiled[-1]
    )
    weights = sd.var("w", shape=(1100, 1000))
    sd.set_loss_variables(((sd.placeholder("x", (2, 1100)) @ weights) ** 2).sum())
    sd.set_training_config(TrainingConfig(optimizer=optax.adam(1e-3)))
    sd.train_step({"x": np.ones((2, 1100))})
    writers = re.findall(r"= f32\[1100,1000\]\S* ([\w-]+)\(", compiled[-1].xla.as_text())
    assert "fusion" in writers and "copy" not in writers
