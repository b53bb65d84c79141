"""The share of a sample below each level must be what the distribution function says."""

import numpy as np
import scipy.special
import scipy.stats
from hypothesis import strategies as st

from samediff.testing import RandomArray
from tests.catalogue.kit import *

COUNT = 20_000
# By the Dvoretzky-Kiefer-Wolfowitz inequality, a true sample's distribution function strays
# this far with a probability of 2e-7.
SAMPLING_ERROR = 0.02
LEVELS = np.linspace(-3, 5, 33)
mean, spread, chance = RandomArray((), -1, 1), RandomArray((), 0.5, 1.5), RandomArray((), 0.1, 0.9)


def distribution(name, frozen, *parameters):
    def below_levels(sd, *parameters):
        sample = public(f"random.{name}")(sd, [COUNT], *parameters)
        # A few draws, too small for the reference to tell from 0, have their gradients checked.
        return (sample[:, None] <= LEVELS).mean(0), sd.math.arctan(sample[:3] * 1.0) / 100

    case(
        f"random.{name}",
        lambda *parameters: (frozen(*parameters).cdf(LEVELS), np.zeros(3)),
        st.just(parameters),
        below_levels,
        plain_types=False,
        tolerance=SAMPLING_ERROR,
    )


distribution(
    "uniform", lambda low, high: scipy.stats.uniform(low, high - low), mean, RandomArray((), 2, 3)
)
distribution("normal", scipy.stats.norm, mean, spread)
distribution("truncated_normal", lambda *args: scipy.stats.truncnorm(-2, 2, *args), mean, spread)
distribution("log_normal", lambda m, s: scipy.stats.lognorm(s, scale=np.exp(m)), mean, spread)
distribution("exponential", lambda rate: scipy.stats.expon(0, 1 / rate), spread)
distribution("bernoulli", scipy.stats.bernoulli, chance)
distribution("binomial", scipy.stats.binom, integers((), 0, 8), chance)
distribution("integers", scipy.stats.randint, integers((), -3, 0), integers((), 1, 5))


def class_shares(sd, logits):
    rows = sd.array.broadcast_to(logits, [COUNT, sd.array.size(logits)])
    return sd.array.one_hot(sd.random.categorical(rows), sd.array.size(logits)).mean(0)


case(
    "random.categorical",
    scipy.special.softmax,
    floats(min_rank=1, max_rank=1, least=1),
    class_shares,
    plain_types=False,
    tolerance=SAMPLING_ERROR,
)
case(
    "random.permutation",
    np.sort,
    with_axis(floats(min_rank=1)),
    lambda sd, x, axis: sd.array.sort(sd.random.permutation(x, axis), axis),
)
