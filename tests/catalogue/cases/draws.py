"""The share of a sample below each level must be what the distribution function says."""

import numpy as np
import scipy.special
import scipy.stats
from hypothesis import strategies as st

from samediff.testing import RandomArray
from tests.catalogue.kit import case, floats, integers, one_of, public, with_axis

COUNT = 20_000
# By the Dvoretzky-Kiefer-Wolfowitz inequality, a true sample's distribution function strays
# this far with a probability of 2e-7.
SAMPLING_ERROR = 0.02
# A share moves in steps, so it has no gradient to compare.
AS_A_SAMPLE = {"tolerance": SAMPLING_ERROR, "order": 0, "plain_types": False, "dtypes": ["float16"]}
LEVELS = np.linspace(-3, 5, 33)
mean, spread, chance = RandomArray((), -1, 1), RandomArray((), 0.5, 1.5), RandomArray((), 0.1, 0.9)


def distribution(name, frozen, *parameters):
    def below_levels(sd, *parameters):
        return (public(f"random.{name}")(sd, *parameters, [COUNT])[:, None] <= LEVELS).mean(0)

    def reference(*parameters):
        return frozen(*parameters).cdf(LEVELS)

    case(f"random.{name}", reference, st.just(parameters), below_levels, **AS_A_SAMPLE)


distribution(
    "uniform", lambda low, high: scipy.stats.uniform(low, high - low), mean, RandomArray((), 2, 3)
)
distribution("normal", scipy.stats.norm, mean, spread)
distribution("truncated_normal", lambda *args: scipy.stats.truncnorm(-2, 2, *args), mean, spread)
distribution("lognormal", lambda m, s: scipy.stats.lognorm(s, scale=np.exp(m)), mean, spread)
distribution("exponential", lambda scale: scipy.stats.expon(0, scale), spread)
distribution("bernoulli", scipy.stats.bernoulli, chance)
distribution("binomial", scipy.stats.binom, integers((), 0, 8), chance)
distribution("integers", scipy.stats.randint, integers((), -3, 0), integers((), 1, 5))


def class_shares(sd, logits, dtype):
    rows = sd.array.broadcast_to(logits.astype(dtype), [COUNT, sd.array.size(logits)])
    return sd.array.one_hot(sd.random.categorical(rows), sd.array.size(logits)).mean(0)


case(
    "random.categorical",
    lambda logits, dtype: scipy.special.softmax(logits),
    st.tuples(floats(min_rank=1, max_rank=1, least=1), one_of("float16", "float32", "float64")),
    class_shares,
    **AS_A_SAMPLE | {"dtypes": []},  # each dtype draws its own sample
)
case(
    "random.permutation",
    np.sort,
    with_axis(floats(min_rank=1)),
    lambda sd, x, axis: sd.array.sort(sd.random.permutation(x, axis), axis),
)


def differentiable_draws(sd, a, b):
    draws = (sd.random.uniform, sd.random.normal, sd.random.truncated_normal, sd.random.lognormal)
    return [draw(a, b, 3) for draw in draws], sd.random.exponential(b, 3)


case("random-gradients", None, st.just((mean, spread)), differentiable_draws, False, dtypes=[])
