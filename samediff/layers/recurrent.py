"""Recurrent layers, stacked and in both directions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

from samediff.errors import SameDiffError, suggest
from samediff.graph import Operand, SDVariable, as_float
from samediff.graph.types import BATCH, as_int
from samediff.layers.initializers import with_fans
from samediff.layers.weights import feature_count, layer_scope, weight
from samediff.ops import nn
from samediff.ops.array import concatenate, swapaxes
from samediff.ops.rnn import sequences

__all__ = ["gru", "lstm", "rnn"]

V = SDVariable


class RecurrentOptions(TypedDict, total=False):
    """The keywords that all recurrent layers take."""

    batch_first: bool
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
    batch_first: bool = False,
    layers: int = 1,
    bidirectional: bool = False,
    lengths: Operand | None = None,
    initial: Sequence[Any] | None = None,
    dropout: float = 0.0,
    checkpoint: bool = False,
    name: str | None = None,
    **unknown: Any,
) -> tuple[V, list[Any]]:
    for option in unknown:
        hint = suggest(option, RecurrentOptions.__annotations__)
        raise SameDiffError(f"The {kind} layer has no option {option!r}. {hint}")
    xs, width = as_float(xs), gates * as_int(units, "units", 1)
    if batch_first:
        xs = swapaxes(xs, 0, 1)
    elif xs.shape[:1] == (BATCH,):
        raise SameDiffError(f"The first axis of {xs} would be read as time. Pass batch_first=True.")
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
    return swapaxes(xs, 0, 1) if batch_first else xs, finals


def lstm(xs: Operand, units: int, **options: Unpack[RecurrentOptions]) -> tuple[V, list[Any]]:
    """LSTM layers over [time, batch, features]. Gives [time, batch, units], and the last states.

    The options are `batch_first`, `layers`, `bidirectional` (which doubles the width), `lengths`,
    `initial`, `dropout` (between layers), `checkpoint` and `name`. The states, as `initial` too,
    are a list of (h, c): layer by layer, forwards before backwards. The weights are
    `<name>/<layer>/kernel` and so on, with `<layer>_reverse` for the backward direction.
    """
    return _stack("lstm", sequences.lstm, 4, ["bias"], xs, units, **options)


def gru(xs: Operand, units: int, **options: Unpack[RecurrentOptions]) -> tuple[V, list[Any]]:
    """GRU layers, with the options of `lstm`. Each state is one array."""
    return _stack("gru", sequences.gru, 3, ["bias", "recurrent_bias"], xs, units, **options)


def rnn(
    xs: Operand, units: int, *, activation: str = "tanh", **options: Unpack[RecurrentOptions]
) -> tuple[V, list[Any]]:
    """Plain recurrent layers, with the options of `lstm`. Each state is one array."""
    run = functools.partial(sequences.rnn, activation=activation)
    return _stack("rnn", run, 1, ["bias"], xs, units, **options)
