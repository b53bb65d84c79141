"""The table of SameDiff's names, and the pages that are generated."""

import itertools

import jax
import numpy as np
import pytest

from samediff import SameDiff
from tools.write_op_docs import mapping, pages

ROWS = mapping()
SHAPES = {
    "x": (3, 3),
    "y": (3, 3),
    "v": (3,),
    "sequences": (3, 3, 3),
    "images": (2, 3, 4, 4),
    "volumes": (1, 3, 2, 2, 2),
}


@pytest.mark.parametrize("namespace", dict.fromkeys(row.namespace for row in ROWS))
def test_every_equivalent_builds_and_runs(namespace):
    sd, rng = SameDiff(), np.random.default_rng(0)
    feeds = {name: rng.uniform(0.1, 0.9, shape) for name, shape in SHAPES.items()}
    scope = {name: sd.placeholder(name, shape) for name, shape in SHAPES.items()}
    scope |= {"sd": sd, "np": np, "mask": scope["x"] > 0.5, "ids": sd.constant([2, 0, 1])}
    rows = [row for row in ROWS if row.namespace == namespace and row.equivalent]
    results = {row.name: jax.tree.leaves(eval(row.equivalent, scope)) for row in rows}
    values = sd.output(feeds, list(itertools.chain(*results.values())))
    for name, variables in results.items():
        assert variables, name
        assert all(np.isfinite(values[v.name]).all() for v in variables), name


def test_nearly_every_name_has_an_equivalent_and_the_rest_a_reason():
    names, missing = {row.name for row in ROWS}, [row for row in ROWS if not row.equivalent]
    assert len(names) == 324
    assert len(names) - len(missing) >= 310
    assert all(row.note for row in missing)


def test_the_generated_pages_are_current():
    for path, text in pages().items():
        assert path.read_text(encoding="utf-8") == text, "Run python tools/write_op_docs.py"
