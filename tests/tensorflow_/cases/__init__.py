"""Functions that TensorFlow traces and runs, to hold the importer against. Each module lists some.

They are imported with and without TensorFlow, so each function is given `tf`.
"""

import importlib
import pkgutil
from typing import Any, NamedTuple

import numpy as np


class Case(NamedTuple):
    function: Any
    inputs: tuple
    gradients: bool
    any_batch: bool
    version_1: bool
    tolerance: float


CASES: dict[str, dict[str, Case]] = {}


def case(name, function, *inputs, gradients=True, any_batch=False, version_1=False, tolerance=2e-5):
    """`function(tf, *placeholders)` gives a tensor or several.

    With `any_batch` the first dims are not declared, and with `version_1` it is built in a graph
    with TensorFlow 1's control flow.
    """
    family = CASES.setdefault(function.__module__.rpartition(".")[2], {})
    assert name not in family
    arrays = tuple(map(np.asarray, inputs))
    family[name] = Case(function, arrays, gradients, any_batch, version_1, tolerance)


def floats(*shape, low=-2.0, high=2.0, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape).astype(dtype)


def integers(*shape, low=0, high=5, dtype="int32", seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def all_cases():
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return CASES
