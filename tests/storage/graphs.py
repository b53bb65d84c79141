"""Graphs with one of everything that a file can hold. The files in files/ are these, saved."""

import numpy as np
import optax

from samediff import SameDiff, TrainingConfig

CONFIG = TrainingConfig(optax.sgd(0.25, momentum=0.5))
AVERAGING = TrainingConfig(optax.sgd(0.5), ema=0.5)
X = np.array([[1.0, 2.0], [3.0, -6.0]], "float32")


def sample():
    """version-N.samediff"""
    sd = SameDiff(seed=7)
    x, w = sd.placeholder("x", ("batch", 2)), sd.var("w", 1.0)

    def step(total, row):
        return sd.cond(row.sum() > 0, lambda: total + w * row, lambda: total * w), None

    total = sd.scan(step, sd.constant([0.0, 0.0], "start"), x)[0].sum().rename("total")
    sd.grad(total, w).rename("slope")
    sd.grad(sd.gradient.scale(w, 5) * w.stop_gradient(), w).rename("controlled")
    sd.nn.dropout(sd.layers.batch_norm(x, name="norm"), 0.5).rename("noisy")
    sd.freeze("norm/scale", "norm/offset")
    sd.set_loss_variables((-2 * w).rename("loss"), (0 * sd["noisy"]).sum().rename("nothing"))
    sd.set_training_config(CONFIG)
    sd.fit({"x": X}, epochs=2)
    return sd


def with_state():
    """version-N-state.samediff, from version 2 on."""
    sd = SameDiff()
    x, w, total = sd.placeholder("x", ("batch", 2)), sd.var("w", 0.0), sd.state("total", 0.0)
    sd.update(total, total + sd.vmap(lambda row: row.max())(x).sum() * (1 + sd.current_step()))
    sd.set_gradients({w: -x[0, 1]})
    sd.set_training_config(AVERAGING)
    sd.fit({"x": X}, epochs=2, shuffle=False)
    return sd


def serving_with_state():
    """version-N-state.engine, from version 2 on."""
    sd = SameDiff()
    kept, x, runs = sd.placeholder("kept", ("n",)), sd.placeholder("x", ("m",)), sd.state("runs", 5)
    new = sd.array.concatenate([kept, x[x > 0]])
    profile = {kept: [(0,), (0,), (8,)], x: [(1,), (2,), (4,)]}
    updates = {kept: new, runs: runs + 1}
    return sd.build_engine(
        new.sum().rename("y"), [profile], padded_dims={"n": None, "m": []}, updates=updates
    )
