"""The fused LSTM and GRU cells, which give their gates as well as their states."""

from typing import NamedTuple

from samediff.graph import SDVariable
from samediff.importing.values import scalar
from samediff.ops import array, math, nn
from samediff.ops.array.indexing import positions
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable

_OUTPUTS = "i", "cs", "f", "o", "ci", "co", "h"


class _Lstm(NamedTuple):
    """`order` is that of the gates in the kernel, with c for the cell's input."""

    order: str
    peepholes: tuple[V, V, V] | None
    forget_bias: float
    clip: float

    def step(self, sums: V, state: V) -> tuple[V, ...]:
        """The `_OUTPUTS`, from what the kernel and the bias gave."""
        gates = dict(zip(self.order, array.split(sums, 4, -1), strict=True))
        i, f, o = gates["i"], gates["f"] + self.forget_bias, gates["o"]
        if self.peepholes:
            i, f = i + state * self.peepholes[0], f + state * self.peepholes[1]
        i, f, candidate = nn.sigmoid(i), nn.sigmoid(f), math.tanh(gates["c"])
        state = candidate * i + state * f
        state = math.clip(state, -self.clip, self.clip) if self.clip > 0 else state
        o, squashed = (
            nn.sigmoid(o + state * self.peepholes[2] if self.peepholes else o),
            math.tanh(state),
        )
        return i, state, f, o, candidate, squashed, squashed * o

    def run(self, length: V, xs: V, start: tuple[V, V], kernel: V, bias: V) -> dict[str, V]:
        """All are 0 from step `length` on."""
        width = array.size(xs, -1)
        ahead, recurrent = kernel[:width], kernel[width:]

        def advance(carry: tuple[V, V], sums: V) -> tuple[tuple[V, V], tuple[V, ...]]:
            results = self.step(sums + carry[1] @ recurrent, carry[0])
            return (results[1], results[-1]), results

        stacks = xs.sd.scan(advance, start, xs @ ahead + bias)[1]
        is_run = positions(xs, 0) < scalar(length)
        return {name: array.where(is_run, y, 0) for name, y in zip(_OUTPUTS, stacks, strict=True)}


@converter("LSTMBlockCell")
def lstm_cell(
    node: Node, x: V, state: V, h: V, kernel: V, to_i: V, to_f: V, to_o: V, bias: V,
    *, forget_bias: float = 1.0, cell_clip: float = 3.0, use_peephole: bool = False,
) -> dict[str, V]:  # fmt: skip
    cell = _Lstm("icfo", (to_i, to_f, to_o) if use_peephole else None, forget_bias, cell_clip)
    results = cell.step(array.concatenate([x, h], 1) @ kernel + bias, state)
    return dict(zip(_OUTPUTS, results, strict=True))


@converter("BlockLSTM")
def lstm(
    node: Node, length: V, xs: V, state: V, h: V, kernel: V, to_i: V, to_f: V, to_o: V, bias: V,
    *, forget_bias: float = 1.0, cell_clip: float = 3.0, use_peephole: bool = False,
) -> dict[str, V]:  # fmt: skip
    cell = _Lstm("icfo", (to_i, to_f, to_o) if use_peephole else None, forget_bias, cell_clip)
    return cell.run(length, xs, (state, h), kernel, bias)


@converter("BlockLSTMV2")
def reordered_lstm(
    node: Node, length: V, xs: V, state: V, h: V, kernel: V, to_i: V, to_f: V, to_o: V, bias: V,
    *, cell_clip: float = 0.0, use_peephole: bool = False,
) -> dict[str, V]:  # fmt: skip
    cell = _Lstm("ifco", (to_i, to_f, to_o) if use_peephole else None, 0.0, cell_clip)
    return cell.run(length, xs, (state, h), kernel, bias)


@converter("GRUBlockCell")
def gru_cell(
    node: Node, x: V, h: V, gate_kernel: V, kernel: V, gate_bias: V, bias: V
) -> dict[str, V]:
    """Unlike ours, it resets the state before the product."""
    gates = nn.sigmoid(array.concatenate([x, h], 1) @ gate_kernel + gate_bias)
    reset, update = array.split(gates, 2, 1)
    candidate = math.tanh(array.concatenate([x, reset * h], 1) @ kernel + bias)
    return {"r": reset, "u": update, "c": candidate, "h": update * (h - candidate) + candidate}
