import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from samediff import SameDiff, SameDiffError, TrainingConfig
from samediff.training import ledger
from tests.training.models import classifier, examples, mean_model, weights

START = np.array([1.0, -2.0, 0.0], "float32")


def after_a_step(gradients, **settings):
    """Variables that start at START, after one step with these gradients."""
    sd = SameDiff()
    sd.set_loss_variables([sd.var(name, START) * np.array(g) for name, g in gradients.items()])
    sd.set_training_config(TrainingConfig(**{"optimizer": optax.sgd(1.0)} | settings))
    sd.train_step()
    return weights(sd)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(optax.cosine_decay_schedule(0.1, 5)),
        optax.inject_hyperparams(optax.rmsprop)(0.05),
        optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=1)),
        optax.lbfgs(),
    ],
    ids=["schedule", "hyperparameters", "needs the loss", "line search"],
)
def test_optimisers_do_what_they_do_in_plain_jax(sd, optimizer):
    w = sd.var("w", START)
    sd.set_loss_variables(((w - 0.5) ** 4).sum())
    sd.set_training_config(TrainingConfig(optimizer))
    for _ in range(3):
        sd.train_step()

    def loss(w):
        return ((w - 0.5) ** 4).sum()

    @jax.jit
    def step(w, state):
        value, g = jax.value_and_grad(loss)(w)
        rule = optax.with_extra_args_support(optimizer)
        updates, state = rule.update(g, state, w, value=value, grad=g, value_fn=loss)
        return w + updates, state

    state = START, optimizer.init(jnp.asarray(START))
    for _ in range(3):
        state = step(*state)
    np.testing.assert_allclose(w.value, state[0], rtol=1e-4)


def test_batch_norm_training_matches_torch():
    sd, data = SameDiff(dtype="float64"), examples(22)
    x, y = sd.placeholder("x", (None, 4)), sd.placeholder("y", (None,), dtype="int64")
    logits = sd.layers.dense(sd.layers.batch_norm(x, name="norm"), 3, name="head")
    sd.set_loss_variables(sd.loss.softmax_cross_entropy(logits, y))
    sd.set_training_config(TrainingConfig(optax.adam(0.01), l2=0.1))
    peer = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 3)).double()
    peer[1].weight.data = torch.tensor(sd["head/kernel"].value.T.copy())
    peer[1].bias.data.zero_()
    adam = torch.optim.Adam(peer.parameters(), 0.01, weight_decay=0.1)
    batches = torch.tensor(data["x"]).double().split(2), torch.tensor(data["y"]).split(2)
    for rows, labels in zip(*batches, strict=True):
        adam.zero_grad()
        torch.nn.functional.cross_entropy(peer(rows), labels).backward()
        adam.step()
    sd.fit(data, batch_size=2, shuffle=False)
    np.testing.assert_allclose(sd["head/kernel"].value.T, peer[1].weight.data, rtol=1e-9)
    np.testing.assert_allclose(sd["norm/mean"].value, peer[0].running_mean, rtol=1e-9)
    np.testing.assert_allclose(sd["norm/variance"].value, peer[0].running_var, rtol=1e-9)


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"l1": 0.5}, [3.5, -4.5, 0]),
        ({"l2": 0.5}, [3.5, -5, 0]),
        ({"weight_decay": 0.5, "optimizer": optax.sgd(0.1)}, [0.8, -1.4, 0]),
        ({"clip_value": 3.5}, [3, -3.5, 0]),
        ({"clip_norm": 1.0}, [0.6, -0.8, 0]),
        ({"clip_norm": 6.0}, [3, -4, 0]),
    ],
)
def test_penalties_and_clipping(settings, change):
    np.testing.assert_allclose(
        after_a_step({"w": [3.0, -4, 0]}, **settings)["w"], START - change, 1e-6
    )


def test_the_longest_matching_key_wins():
    found = after_a_step(
        dict.fromkeys(["body/kernel", "body/bias", "body2/bias", "head/kernel"], 1.0),
        optimizer={"*": optax.sgd(1.0), "body": optax.sgd(2.0), "body/bias": optax.sgd(3.0)},
        weight_decay={"*/kernel": 0.5},
    )
    firsts = {name: value[0] for name, value in found.items()}
    assert firsts == {"body/kernel": -1.5, "body/bias": -2, "body2/bias": 0, "head/kernel": -0.5}


def test_accumulation_equals_one_large_batch_even_with_a_short_one():
    x = np.array([1.0, 2, 4, 8, 16])
    small, large = mean_model(optax.adam(0.1), accumulate_steps=3), mean_model(optax.adam(0.1))
    small.train_step({"x": x[:2]})
    assert small["w"].value == 0
    small.fit([{"x": x[2:4]}, {"x": x[4:]}])
    small.fit({"x": x}, 2, 2)
    large.fit({"x": x}, 3)
    np.testing.assert_allclose(small["w"].value, large["w"].value, rtol=1e-6)


def test_unreached_variables_are_named_once_and_left_alone(sd):
    w, blocked, _ = (sd.var(name, 1.0) for name in ("w", "blocked", "unused"))
    sd.set_loss_variables(w * blocked.stop_gradient())
    sd.set_training_config(TrainingConfig(optax.adamw(0.1), weight_decay=0.5, l2=1.0))
    with pytest.warns(UserWarning, match="No gradient reaches blocked, unused") as caught:
        sd.train_step()
        w.rename("renamed")
        sd.train_step()
    assert [each.filename for each in caught] == [__file__]
    assert sd["blocked"].value == sd["unused"].value == 1 > w.value


def test_dropout_draws_one_mask_for_each_step(sd):
    w = sd.var("w", np.ones(1000))
    dropped = sd.nn.dropout(w, 0.5)
    np.testing.assert_array_equal(dropped.eval(), 1)
    sd.set_loss_variables(dropped)
    sd.set_training_config(TrainingConfig(optax.sgd(1.0)))
    gradients = []
    for _ in range(2):
        w.value = np.ones(1000)
        total = sd.train_step()
        gradients.append(1 - w.value)
        assert set(gradients[-1]) == {0, 2}
        assert gradients[-1].sum() == total == pytest.approx(1000, abs=150)
    assert (gradients[0] != gradients[1]).mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_learns_over_float32_weights(precision):
    sd = classifier(precision=precision)
    sd.fit(examples(320), 4, 32)
    assert sd.evaluate(examples(100, seed=1))["loss"] < 0.3
    assert {value.dtype.name for value in weights(sd).values()} == {"float32"}


def product_model(factor, precision):
    sd = SameDiff()
    x, w = sd.placeholder("x", (1, 1)), sd.var("w", [[0.0]])
    sd.set_loss_variables((x @ w).sum() * sd.var("factor", factor))
    sd.freeze("factor")
    sd.set_training_config(TrainingConfig(optax.sgd(1.0), precision=precision))
    return sd


def test_products_are_rounded_to_16_bits():
    sd = product_model(1.0, "bfloat16")
    sd.train_step({"x": [[1 + 2**-10]]})
    assert sd["w"].value == -1


def test_loss_scaling_saves_a_gradient_too_small_for_float16():
    sd = product_model(2.0**-30, "float16")
    sd.train_step({"x": [[1.0]]})
    assert sd["w"].value == -(2.0**-30)


def test_the_loss_scale_falls_until_gradients_fit_and_then_rises(monkeypatch, tmp_path):
    monkeypatch.setattr(ledger, "STEPS_BEFORE_DOUBLING", 2)
    sd, seen = product_model(1.0, "float16"), []
    for step in range(7):
        sd.train_step({"x": [[4.0]]})  # 4 times the scale must be below 65504
        seen.append(sd["w"].value.item())
        if step == 2:
            sd.save(tmp_path / "model")
            sd, config = SameDiff.load(tmp_path / "model"), sd._trainer.config
            sd.set_training_config(config)
    assert seen == [0, 0, -4, -8, -8, -12, -16]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "loss_of",
    [
        lambda sd, y: sd.loss.absolute_difference(y, -1.0, weights=[[2.0]]),
        lambda sd, y: sd.math.logsumexp(y),
        lambda sd, y: -sd.gradient.reverse(y).sum(),
        lambda sd, y: sd.gradient.straight_through(sd.math.round(y), y).sum(),
    ],
)
def test_linear_rules_keep_loss_scaling(sd, loss_of):
    y = sd.placeholder("x", (1, 1)) @ sd.var("w", [[0.0]])
    sd.set_loss_variables(loss_of(sd, y) * 2.0**-30)
    sd.set_training_config(TrainingConfig(optax.sgd(1.0), precision="float16"))
    sd.train_step({"x": [[1.0]]})
    assert sd["w"].value == -(2.0**-30)


def test_a_clipping_rule_never_sees_scaled_gradients(sd):
    w = sd.var("w", 0.0)
    sd.set_loss_variables(0.5 * sd.gradient.clip_by_value(w, -1, 1))
    sd.set_training_config(TrainingConfig(optax.sgd(1.0), precision="float16"))
    with pytest.warns(UserWarning, match="without loss scaling"):
        sd.train_step()
    assert w.value == -0.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adam"}, "Expected an optax optimiser"),
        ({"optimizer": optax.adam}, "Expected an optax optimiser"),
        ({"optimizer": {"head": optax.sgd(1.0)}}, "No optimiser is given for body/w"),
        ({"optimizer": optax.masked(optax.sgd(1.0), {"w": True})}, "The optimiser failed"),
        ({"l2": {"haed": 0.1}}, "'haed' of l2 matches no variable. Did you mean 'head'"),
        ({"l1": -1}, "l1 must be a number at least 0"),
        ({"clip_norm": 0}, "clip_norm must be a number above 0"),
        ({"weight_decay": float("nan")}, "weight_decay must be a number"),
        ({"accumulate_steps": 0}, "accumulate_steps must be at least 1"),
        ({"precision": "int8"}, "precision is 'float32'"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(SameDiffError, match=message):
        after_a_step({"body/w": 1.0, "head/w": 1.0}, **settings)


def test_training_needs_a_config_and_a_loss(sd):
    with pytest.raises(SameDiffError, match="no training config"):
        sd.fit({})
    with pytest.raises(SameDiffError, match="Expected a TrainingConfig"):
        sd.set_training_config(optax.sgd(1.0))
    sd.set_training_config(TrainingConfig(optax.sgd(1.0)))
    with pytest.raises(SameDiffError, match="no loss"):
        sd.train_step()


def test_a_convolutional_network_takes_the_steps_of_train_step(route):
    def build():
        sd = SameDiff()
        x = sd.placeholder("x", (None, 1, 3, 3))
        sd.set_loss_variables((sd.layers.conv(x, 2, 2) ** 2).mean())
        sd.set_training_config(TrainingConfig(optax.sgd(0.1)))
        return sd

    images, fitted, stepped = np.random.default_rng(0).normal(size=(6, 1, 3, 3)), build(), build()
    history = fitted.fit({"x": images}, batch_size=2, shuffle=False)
    losses = [stepped.train_step({"x": batch}) for batch in np.split(images, 3)]
    assert history.loss == pytest.approx([np.mean(losses)], rel=1e-5)
    for name, value in weights(stepped).items():
        np.testing.assert_allclose(fitted[name].value, value, atol=1e-6)
