"""Recurrent layers over sequences [time, batch, features], stacked and in both directions.

Each gives the top layer's outputs, [time, batch, units] or with `bidirectional` twice as wide,
and a list of last states: layer by layer, forwards before backwards. `initial` is such a list.
The weights are `<name>/<layer>/kernel` and so on, with `<layer>_reverse` for the backward
direction; `sd.rnn` gives their shapes. `dropout` acts between layers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, as_float
from samediff.graph.types import as_int
from samediff.layers.initializers import with_fans
from samediff.layers.weights import feature_count, layer_scope, weight
from samediff.ops import nn
from samediff.ops.array import concatenate
from samediff.ops.rnn import sequences

__all__ = ["gru", "lstm", "rnn"]

V = SDVariable


class RecurrentOptions(TypedDict, total=False):
    """The keywords that all recurrent layers take."""

    layers: int
    bidirectional: bool
    lengths: Operand | None
    initial: Sequence[Any] | None
    dropout: float
    checkpoint: bool
    name: str | None


def _stack(
    kind: str,
    run: Callable[..., tuple[V, Any]],
    gates: int,
    biases: Sequence[str],
    xs: Operand,
    units: int,
    *,
    layers: int = 1,
    bidirectional: bool = False,
    lengths: Operand | None = None,
    initial: Sequence[Any] | None = None,
    dropout: float = 0.0,
    checkpoint: bool = False,
    name: str | None = None,
) -> tuple[V, list[Any]]:
    xs, width = as_float(xs), gates * as_int(units, "units", 1)
    directions = (False, True) if bidirectional else (False,)
    count = as_int(layers, "layers", 1) * len(directions)
    if initial is not None and (not isinstance(initial, list) or len(initial) != count):
        raise SameDiffError(
            f"initial must be a list of {count} states: one per layer and direction."
        )
    uniform = with_fans("uniform", units, units)
    finals: list[Any] = []
    with layer_scope(name, kind):
        for layer in range(layers):
            xs = nn.dropout(xs, dropout) if layer and dropout else xs
            outputs = []
            for reverse in directions:
                with layer_scope(f"{layer}{'_reverse' * reverse}", kind):
                    ys, final = run(
                        xs,
                        weight("kernel", (feature_count(xs, -1), width), uniform, xs.dtype),
                        weight("recurrent_kernel", (units, width), uniform, xs.dtype),
                        *(weight(bias, (width,), "zeros", xs.dtype) for bias in biases),
                        initial=None if initial is None else initial[len(finals)],
                        lengths=lengths,
                        reverse=reverse,
                        checkpoint=checkpoint,
                    )
                outputs.append(ys)
                finals.append(final)
            xs = concatenate(outputs, -1)
    return xs, finals


def lstm(xs: Operand, units: int, **options: Unpack[RecurrentOptions]) -> tuple[V, list[Any]]:
    """LSTM layers, whose states are (h, c)."""
    return _stack("lstm", sequences.lstm, 4, ["bias"], xs, units, **options)


def gru(xs: Operand, units: int, **options: Unpack[RecurrentOptions]) -> tuple[V, list[Any]]:
    """GRU layers."""
    return _stack("gru", sequences.gru, 3, ["bias", "recurrent_bias"], xs, units, **options)


def rnn(
    xs: Operand, units: int, *, activation: str = "tanh", **options: Unpack[RecurrentOptions]
) -> tuple[V, list[Any]]:
    """Plain recurrent layers."""
    run = functools.partial(sequences.rnn, activation=activation)
    return _stack("rnn", run, 1, ["bias"], xs, units, **options)
