import tracemalloc

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import torch

from samediff import SameDiff, SameDiffError, TrainingConfig
from samediff.training import resident
from tests.training.models import OnStep, classifier, examples, mean_model

X = np.arange(1.0, 6.0)


@pytest.fixture(scope="module")
def shared():
    return mean_model(feeds="x")


def path_of_w(sd, *arguments, **options):
    seen = []
    sd["w"].value = 0
    sd.fit(*arguments, **options, listeners=OnStep(lambda _: seen.append(float(sd["w"].value))))
    return seen


def test_the_short_last_batch_counts(route):
    sd = mean_model()
    assert path_of_w(sd, {"x": X}, batch_size=2, shuffle=False) == [1.5, 3.5, 5]
    sd["w"].value = 0
    history = sd.fit({"x": X}, epochs=2, batch_size=2, shuffle=False)
    assert history.loss == pytest.approx([(5 + 8.5 + 2.25) / 5, (25 + 8.5 + 2.25) / 5])
    assert (sd["w"].value, sd.step_count, sd.epoch_count) == (5, 9, 3)


@pytest.mark.parametrize(
    "data",
    [
        {"x": X.tolist()},
        {"x": X.astype(">i2")},
        {"x": pd.Series(X, index=[4, 3, 2, 1, 0])},
        {"x": torch.tensor(X, requires_grad=True)},
        {"x": jnp.asarray(X)},
        pd.DataFrame({"x": X}),
        (X,),
    ],
    ids=["list", "big-endian", "series", "torch", "jax", "frame", "tuple"],
)
def test_kinds_of_table(shared, data):
    assert path_of_w(shared, data, batch_size=2, shuffle=False) == [1.5, 3.5, 5]


def generate():
    yield from ({"x": X[i : i + 2]} for i in (0, 2, 4))


@pytest.mark.parametrize(
    "data",
    [
        generate,
        list(generate()),
        [(batch["x"],) for batch in generate()],
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X)), 2),
    ],
    ids=["function", "dicts", "tuples", "loader"],
)
def test_kinds_of_stream(shared, data):
    assert path_of_w(shared, data, epochs=2) == [1.5, 3.5, 5] * 2


def test_a_data_function_may_take_the_epoch(shared):
    first = shared.epoch_count
    assert path_of_w(shared, lambda epoch: [{"x": [epoch]}], epochs=2) == [first, first + 1]


def test_a_generator_may_refill_its_array(shared):
    def refill():
        array = np.zeros(2**16, "float32")
        for i in range(1, 21):
            array[:] = i
            yield {"x": array}

    shared["w"].value = 0
    assert shared.fit(refill).loss == [1.0]


def test_shuffling_is_a_seeded_permutation_that_changes_each_epoch(route):
    def order(seed):
        sd = mean_model()
        sd.seed = seed
        return path_of_w(sd, {"x": np.arange(12.0)}, epochs=2, batch_size=1)

    first = order(0)
    assert sorted(first[:12]) == sorted(first[12:]) == list(range(12))
    assert first[:12] != first[12:]
    assert first == order(0) != order(1)


def test_a_scalar_is_fed_to_every_batch(sd, route):
    x, gain, w = sd.placeholder("x", (None,)), sd.placeholder("gain", ()), sd.var("w", 0.0)
    sd.set_loss_variables(((w - gain * x) ** 2).mean())
    sd.set_training_config(TrainingConfig(optax.sgd(0.5)))
    assert path_of_w(sd, {"x": X[:4], gain: 10}, batch_size=2, shuffle=False) == [15, 35]
    with pytest.raises(SameDiffError, match="need a feed for 'gain'"):
        sd.fit({"x": X})


def test_a_large_memory_map_is_read_batch_by_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(resident, "LARGEST_UPLOAD", 0)  # a GPU would take all of so little
    rows = np.memmap(tmp_path / "rows", "float64", "w+", shape=(20_000, 1000))  # 160 MB
    sd = SameDiff()
    sd.set_loss_variables(((sd.var("w", 1.0) - sd.placeholder("x", (None, 1000))) ** 2).mean())
    sd.set_training_config(TrainingConfig(optax.sgd(0.5)))
    sd.train_step({"x": rows[:100]})
    tracemalloc.start()
    try:
        sd.fit({"x": rows}, batch_size=100)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sd.step_count == 201
    assert peak < rows.nbytes / 20


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (examples(5) | {"y": [0] * 4}, {}, "'x' has 5, 'y' has 4"),
        (examples(0), {}, "data is empty"),
        ({}, {}, "data is empty"),
        ([], {}, "no batches"),
        ([examples(0)], {}, "batch is empty"),
        (iter([examples(5)]), {"epochs": 2}, "spent after the first epoch"),
        (examples(5), {"epochs": 2, "validation": iter([])}, "spent after the first epoch"),
        ([examples(5)], {"batch_size": 2}, "leave out batch_size"),
        ([tuple(examples(5).values())], {}, r"feeds=\('x', 'y'\)"),
        (examples(5) | {"xx": X}, {}, "Did you mean 'x'"),
        (examples(5) | {"y": X / 2}, {}, "5, which int32 cannot"),
        (examples(5) | {"x": X}, {}, r"'x' has shape \('batch', 4\)"),
        (examples(5), {"batch_size": 0}, "batch_size must be at least 1"),
        (examples(5), {"epochs": 1.5}, "epochs must be an integer"),
        (examples(5), {"listeners": [print]}, "A listener is an instance"),
        (examples(5), {"metrics": ["accuracy"]}, "Pass validation="),
        (X, {}, "but got a ndarray"),
        (lambda: examples(5), {}, "must yield batches"),
    ],
)
def test_bad_data_is_refused(data, options, message):
    sd = classifier()
    with pytest.raises(SameDiffError, match=message):
        sd.fit(data, **options)
    assert sd.step_count == sd.epoch_count == 0


def test_a_function_that_gives_a_spent_generator(shared):
    generator = generate()
    with pytest.raises(SameDiffError, match="earlier pass spent"):
        shared.fit(lambda: generator, epochs=2)
    assert shared["w"].value == 5


def test_a_fixed_batch_size_that_leaves_rows_over_is_refused_before_any_step(sd):
    sd.set_loss_variables(sd.var("w", 0.0) * sd.placeholder("x", (2,)))
    sd.set_training_config(TrainingConfig(optax.sgd(0.5)))
    with pytest.raises(SameDiffError, match="exactly 2 rows, but the last batch would have 1"):
        sd.fit({"x": X}, batch_size=2)
    assert sd.step_count == 0
    assert sd.evaluate({"x": X[:4]}) == {"loss": 0}


def test_a_data_frame_serves_wherever_feeds_do(sd):
    y = (sd.placeholder("a", (None,)) * sd.var("w", 2.0)).rename("y")
    frame = pd.DataFrame({"a": [1.0, 3.0]})
    assert y.eval(frame).tolist() == [2, 6]
    assert sd.build_engine(y).create_execution_context().execute(frame)["y"].tolist() == [2, 6]
    sd.set_loss_variables(y)
    sd.set_training_config(TrainingConfig(optax.sgd(1.0)))
    sd.train_step(frame)
    sd.fit([frame, frame])
    assert sd["w"].value == 2 - 3 * 4
    with pytest.raises(SameDiffError, match="all data in one dict"):
        sd.fit(frame, frame["a"])
