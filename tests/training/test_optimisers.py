"""Every optimiser that optax exports, against the same steps in plain optax."""

import inspect

import jax
import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose

from samediff import SameDiff, SameDiffError, TrainingConfig
from tests.compiler.support import normal

START = {"kernel": normal(3, 2).astype("float32"), "bias": normal(1, 2).astype("float32")}
X, STEPS, L2 = normal(4, 3).astype("float32"), 3, 0.1

MATRIX = optax.contrib.MuonDimensionNumbers()
ARGUMENTS = {
    "adv_optimizer": optax.chain(optax.contrib.normalize(), optax.sgd(0.01)),
    "clipping": 0.5,
    "decay": 0.5,
    "eta": 0.01,
    "f": lambda updates, weights: updates,
    "freeze_mask": {"kernel": True, "bias": False},
    "gamma": 0.5,
    "key": 0,
    "l2_norm_clip": 1e9,
    "learning_rate": 0.05,
    "mask": {"kernel": True, "bias": False},
    "max_backtracking_steps": 5,
    "max_consecutive_errors": 1,
    "max_delta": 0.1,
    "max_linesearch_steps": 5,
    "max_norm": 0.5,
    "measure": optax.tree.norm,
    "measure_name": "norm",
    "measures": {"norm": optax.tree.norm},
    "noise_multiplier": 0.0,
    "param_labels": {"kernel": "a", "bias": "b"},
    "seed": 0,
    "should_transform_fn": lambda step, **_: step != 1,
    "slow_step_size": 0.5,
    "step_size": -0.1,
    "step_size_fn": lambda step: -0.1 / (1 + step),
    "sync_period": 2,
    "threshold": 0.1,
    "transforms": {"a": optax.adam(0.1), "b": optax.sgd(0.1)},
    **dict.fromkeys(
        ["base_optimizer", "fast_optimizer", "inner", "optimizer", "tx"], optax.sgd(0.1, 0.5)
    ),
}
# These return no optimiser, or take others by position.
NOT_FACTORIES = {
    "chain",
    "inject_hyperparams",
    "inject_stateful_hyperparams",
    "measure_with_ema",
    "named_chain",
}
REFUSED = {
    "differentially_private_aggregate": "each example's gradient",
    "dpsgd": "each example's gradient",
    "monitor": "gains or loses parts",
    "lookahead": "two sets of weights",
}
UNANNOTATED = {
    "dog",
    "dowg",
    "hutchinson_estimator_diag_hessian",
    "monitor",
    "scale_by_factored_rms",
}


def exported():
    for module in (optax, optax.contrib):
        for name, factory in inspect.getmembers(module, inspect.isfunction):
            if name.startswith("_"):
                continue
            returns = str(inspect.signature(factory).return_annotation)
            if (
                "GradientTransformation" in returns or name in UNANNOTATED
            ) and name not in NOT_FACTORIES:
                yield name, factory


def made(factory):
    parameters = inspect.signature(factory).parameters.values()
    wanted = [
        p.name for p in parameters if p.default is p.empty or p.name in ("key", "learning_rate")
    ]
    return factory(**{name: ARGUMENTS[name] for name in wanted})


OPTIMISERS = {name: lambda factory=factory: made(factory) for name, factory in exported()} | {
    "scale_by_muon": lambda: optax.contrib.scale_by_muon(
        weight_dimension_numbers=lambda weights: {"kernel": MATRIX, "bias": MATRIX}
    ),
    "lbfgs, unscaled": optax.lbfgs,
    "sam, opaque": lambda: optax.contrib.sam(
        optax.sgd(0.1), ARGUMENTS["adv_optimizer"], opaque_mode=True
    ),
    "sam, in a chain": lambda: optax.chain(optax.clip(1.0), made(optax.contrib.sam)),
    "schedule_free, in a chain": lambda: optax.chain(
        optax.clip(1.0), optax.contrib.schedule_free_adamw(0.1)
    ),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.1),
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(0.1), 2),
}
QUICK = ("adamw", "dpsgd", "lookahead", "lbfgs", "momo", "polyak", "sam", "schedule_free", "sophia")


def objective(weights):
    penalty = sum(L2 / 2 * (w * w).sum() for w in weights.values())
    return (jnp.tanh(X @ weights["kernel"] + weights["bias"]) ** 2).mean() + penalty


def in_plain_optax(name):
    """The weights that are meant for use, after each step."""
    optimiser = OPTIMISERS[name]()

    @jax.jit
    def step(weights, state):
        value, grad = jax.value_and_grad(objective)(weights)
        extras = {"value": value, "grad": grad, "value_fn": objective}
        if name.startswith("sam"):
            extras = {"grad_fn": lambda w, _: jax.grad(objective)(w)}
        elif name.startswith(("sophia", "hutchinson")):
            extras = {"obj_fn": objective}
        updates, state = optax.with_extra_args_support(optimiser).update(
            grad, state, weights, **extras
        )
        return optax.apply_updates(weights, updates), state

    weights = jax.tree.map(jnp.asarray, START)
    state = optimiser.init(weights)
    for _ in range(STEPS):
        weights, state = step(weights, state)
        own = state[-1] if "chain" in name else state
        if name.startswith("schedule_free"):
            yield optax.contrib.schedule_free_eval_params(own, weights)
        else:
            is_probe = name.startswith("sam") and own.steps_since_sync
            yield own.cache if is_probe else weights


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (not n.startswith(QUICK))) for n in OPTIMISERS],
)
def test_an_optimiser_steps_as_in_optax_or_is_refused(sd, name):
    kernel, bias = (sd.var(key, value) for key, value in START.items())
    sd.set_loss_variables((sd.math.tanh(X @ kernel + bias) ** 2).mean())
    sd.set_training_config(TrainingConfig(OPTIMISERS[name](), l2=L2))
    if name in REFUSED:
        with pytest.raises(SameDiffError, match=REFUSED[name]):
            sd.train_step()
        return
    for expected in in_plain_optax(name):
        sd.train_step()
        for key, value in expected.items():
            assert_allclose(sd[key].value, value, rtol=2e-4, atol=2e-5, equal_nan=False)


def test_dpsgd_does_not_take_a_weights_axis_for_the_batch(sd):
    w = sd.var("w", [0.0, 0, 0])
    sd.set_loss_variables((w * [1.0, 2, 3]).sum())
    sd.set_training_config(TrainingConfig(OPTIMISERS["dpsgd"]()))
    with pytest.raises(SameDiffError, match="each example's gradient"):
        sd.train_step()


def parabola(**settings):
    sd = SameDiff()
    sd.set_loss_variables((sd.var("w", 1.0) - 1) ** 2)
    sd.set_training_config(TrainingConfig(**settings))
    return sd


def test_a_line_search_sees_the_penalty():
    sd = parabola(optimizer=optax.lbfgs(), l2=2)
    for _ in range(5):
        sd.train_step()
    assert sd["w"].value == pytest.approx(0.5)


def test_a_line_search_cannot_see_earlier_batches():
    with pytest.raises(SameDiffError, match="Leave out accumulate_steps"):
        parabola(optimizer=optax.lbfgs(), accumulate_steps=2).train_step()


@pytest.mark.parametrize("through_a_file", [False, True])
def test_resuming_takes_the_new_hyperparameters(sd, through_a_file, tmp_path):
    sd.set_loss_variables(+sd.var("w", 1.0))
    sd.set_training_config(TrainingConfig(optax.inject_hyperparams(optax.sgd)(0.1)))
    sd.train_step()
    if through_a_file:
        sd.save(tmp_path / "graph")
        sd = SameDiff.load(tmp_path / "graph")
    for _ in range(2):
        sd.set_training_config(
            TrainingConfig(optax.inject_hyperparams(optax.sgd)(1e-3)), resume=True
        )
    sd.train_step()
    assert sd["w"].value == pytest.approx(0.899)
