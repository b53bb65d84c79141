"""Sequence data: which axis holds the examples, and what is padding."""

import numpy as np
import optax
import pytest

from samediff import SameDiffError, TrainingConfig
from samediff.training import F1, Accuracy


def test_time_major_batches_count_by_their_examples(sd):
    x = sd.placeholder("x", ("time", "batch"))
    sd.set_loss_variables((x * sd.var("w", 1.0)).mean())
    batches = [{"x": np.full((9, 1), 1.0)}, {"x": np.full((1, 3), 5.0)}]
    assert sd.evaluate(batches)["loss"] == (1 + 3 * 5) / 4
    sd.set_training_config(TrainingConfig(optax.sgd(1.0), accumulate_steps=2))
    sd.fit(batches)
    assert sd["w"].value == 1 - 4
    with pytest.raises(SameDiffError, match="Declare it batch first"):
        sd.fit(batches[0])


def test_batch_first_is_the_same_layer_transposed(sd):
    x = sd.placeholder("x", ("batch", "time", 2))
    with sd.name_scope("shared", reuse=True):
        first, _ = sd.layers.gru(x, 3, batch_first=True, name="gru")
        second, _ = sd.layers.gru(x.transpose(1, 0, 2), 3, name="gru")
    a, b = sd.output({x: np.random.default_rng(0).normal(size=(4, 5, 2))}, first, second).values()
    np.testing.assert_allclose(a, b.swapaxes(0, 1), rtol=1e-6)
    with pytest.raises(SameDiffError, match="Pass batch_first=True"):
        sd.layers.lstm(x, 3)
    with pytest.raises(SameDiffError, match="Did you mean 'layers'"):
        sd.layers.lstm(x, 3, num_layers=2)


def test_metrics_leave_out_padding(sd):
    scores, labels = sd.placeholder("scores", (None, 2, 2)), sd.placeholder("y", (None, 2), "int32")
    data = {scores: np.eye(2)[[[1, 0], [1, 1], [0, 0]]], labels: [[1, -100], [0, 1], [-100, -100]]}
    metrics = [
        Accuracy(scores, labels, ignore=-100),
        F1(scores, labels, ignore=-100, average="binary"),
    ]
    assert sd.evaluate(data, metrics, batch_size=1) == {"accuracy": 2 / 3, "f1": 0.8}


def test_a_step_takes_a_loaders_tuple(sd):
    sd.set_loss_variables(sd.placeholder("x", ()) * sd.var("w", 0.0) + sd.placeholder("y", ()))
    sd.set_training_config(TrainingConfig(optax.sgd(1.0), feeds=("x", "y")))
    assert (sd.train_step((2.0, 7.0)), sd["w"].value) == (7, -2)
