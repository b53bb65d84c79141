"""Ops that only an imported model has."""

import numpy as np
from hypothesis import strategies as st

from samediff.onnx.converters.recurrent import recurrent
from samediff.onnx.registry import Node
from samediff.testing import RandomArray
from tests.catalogue.kit import case


def last_state(xs, w, r):
    h = np.zeros((xs.shape[1], r.shape[2]), xs.dtype)
    for x in xs:
        h = np.tanh(x @ w[0].T + h @ r[0].T)
    return h[None]


case(
    "recurrent_origin",
    last_state,
    st.integers(2, 4).map(lambda n: tuple(map(RandomArray, [(n, 2, 3), (1, 2, 3), (1, 2, 2)]))),
    lambda sd, *inputs: sd._build(
        recurrent, Node(sd, "RNN", 20, ("", "h")), *inputs, hidden_size=2
    )[1],
)
