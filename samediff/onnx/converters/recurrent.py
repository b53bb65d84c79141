"""RNN, GRU and LSTM, each as one scan per direction."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from samediff.errors import SameDiffError, choice
from samediff.graph import SDVariable
from samediff.onnx.registry import Node, converter
from samediff.ops import array, math, nn, rnn
from samediff.ops.rnn.origin import RecurrentOrigin

V = SDVariable
Activation = Callable[[V], V]

LENGTHS_PLACE = 4  # among the inputs


def _affine(x: V, alpha: float = 1.0, beta: float = 0.0) -> V:
    return alpha * x + beta


# Each with how many of alpha and beta it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., V], int]] = {
    "affine": (_affine, 2),
    "elu": (nn.elu, 1),
    "hardsigmoid": (nn.hard_sigmoid, 2),
    "leakyrelu": (nn.leaky_relu, 1),
    "relu": (nn.relu, 0),
    "scaledtanh": (nn.scaled_tanh, 2),
    "sigmoid": (nn.sigmoid, 0),
    "softplus": (nn.softplus, 0),
    "softsign": (nn.softsign, 0),
    "tanh": (math.tanh, 0),
    "thresholdedrelu": (nn.thresholded_relu, 1),
}
_USUAL = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


class _Cell(NamedTuple):
    """One direction's step. `inflow` is its input times the input weights, plus their bias."""

    weights: V  # [hidden, gates * hidden]
    bias: V | None
    peepholes: V | None
    activations: Sequence[Activation]
    clip: float | None
    variant: bool  # a GRU's linear_before_reset, or an LSTM's input_forget

    def gate(self, activation: int, x: V) -> V:
        return self.activations[activation](math.clip(x, -self.clip, self.clip) if self.clip else x)

    def rnn(self, inflow: V, h: V) -> list[V]:
        return [self.gate(0, inflow + nn.linear(h, self.weights, self.bias))]

    def gru(self, inflow: V, h: V) -> list[V]:
        x_update, x_reset, x_new = array.split(inflow, 3, -1)
        h_update, h_reset, h_new = array.split(nn.linear(h, self.weights, self.bias), 3, -1)
        update, reset = self.gate(0, x_update + h_update), self.gate(0, x_reset + h_reset)
        if self.variant:
            h_new = reset * h_new
        else:
            bias = None if self.bias is None else array.split(self.bias, 3)[2]
            h_new = nn.linear(reset * h, array.split(self.weights, 3, -1)[2], bias)
        return [(1 - update) * self.gate(1, x_new + h_new) + update * h]

    def lstm(self, inflow: V, h: V, c: V) -> list[V]:
        def peeping(gate: V, part: int, cell: V) -> V:
            return (
                gate
                if self.peepholes is None
                else gate + array.split(self.peepholes, 3)[part] * cell
            )

        i, o, f, new = array.split(inflow + nn.linear(h, self.weights, self.bias), 4, -1)
        i = self.gate(0, peeping(i, 0, c))
        f = 1 - i if self.variant else self.gate(0, peeping(f, 2, c))
        c = f * c + i * self.gate(1, new)
        return [self.gate(0, peeping(o, 1, c)) * self.activations[2](c), c]


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """The functions; each takes the next alpha and beta, if it has such parameters."""
    supply = {"alpha": iter(alphas), "beta": iter(betas)}
    functions: list[Activation] = []
    for name in names:
        function, count = ACTIVATIONS[choice("activation", name, ACTIVATIONS)]
        given = {key: next(supply[key], None) for key in list(supply)[:count]}
        functions.append(
            functools.partial(function, **{k: v for k, v in given.items() if v is not None})
        )
    return functions


def _run(
    step: Callable[..., list[V]], inflows: V, initials: list[V], lengths: V | None, reverse: bool
) -> Any:
    """Each step's output, and the final states."""

    def cell(states: list[V], inflow: V) -> tuple[list[V], V]:
        following = step(inflow, *states)
        return following, following[0]

    return rnn.unroll(cell, inflows, initials, lengths, reverse)


def spelled_out(
    op_type: str, x: Any, input_weights: Any, weights: Any, biases: V | None = None,
    lengths: V | None = None, initial_h: V | None = None, initial_c: V | None = None,
    peepholes: V | None = None, *, activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (), activation_beta: Sequence[float] = (),
    clip: float | None = None, direction: str = "forward", hidden_size: int | None = None,
    input_forget: int = 0, linear_before_reset: int = 0,
) -> list[V]:  # fmt: skip
    """The outputs of a node whose layout has time first."""
    orders = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    reverses, usual = orders[choice("direction", direction, orders)], _USUAL[op_type]
    if hidden_size and isinstance(weights.shape[2], int) and hidden_size != weights.shape[2]:
        raise SameDiffError(f"its hidden_size is {hidden_size}, but its weights are {weights}")
    functions = _activations(activations or usual * 2, activation_alpha, activation_beta)
    if lengths is not None:  # a NaN in the padding would reach the input weights' gradient
        x = array.where(array.sequence_mask(lengths, array.size(x, 0)).T[..., None], x, 0)
    zeros = array.zeros([array.size(x, 1), array.size(weights, 2)], x.dtype)
    given = [initial_h, initial_c] if op_type == "LSTM" else [initial_h]
    runs = []
    for d, reverse in enumerate(reverses):
        input_bias, bias = (None, None) if biases is None else array.split(biases[d], 2)
        cell = _Cell(
            weights[d].T,
            bias,
            None if peepholes is None else peepholes[d],
            functions[d * len(usual) :],
            clip,
            bool(input_forget or linear_before_reset),
        )
        initials = [zeros if each is None else each[d] for each in given]
        inflows = nn.linear(x, input_weights[d].T, input_bias)
        runs.append(_run(getattr(cell, op_type.lower()), inflows, initials, lengths, reverse))
    y = array.stack([outputs for outputs, _ in runs], 1)
    finals = [array.stack([states[i] for _, states in runs]) for i in range(len(given))]
    if lengths is not None:  # a sequence with no steps gives zeros, and not its initial state
        finals = [array.where((lengths > 0)[:, None], final, 0) for final in finals]
    return [y, *finals]


@converter("GRU", "LSTM", "RNN")
def recurrent(
    node: Node, x: V, input_weights: V, weights: V, biases: V | None = None,
    lengths: V | None = None, initial_h: V | None = None, initial_c: V | None = None,
    peepholes: V | None = None, *, activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (), activation_beta: Sequence[float] = (),
    clip: float | None = None, direction: str = "forward", hidden_size: int | None = None,
    input_forget: int = 0, layout: int = 0, linear_before_reset: int = 0,
) -> Sequence[V]:  # fmt: skip
    def turned(value: V | None) -> V | None:
        return array.swapaxes(value, 0, 1) if layout and value is not None else value

    states = map(turned, (initial_h, initial_c))
    inputs = [turned(x), input_weights, weights, biases, lengths, *states, peepholes]
    attributes: dict[str, Any] = {
        "activations": activations, "activation_alpha": activation_alpha,
        "activation_beta": activation_beta, "clip": clip, "direction": direction,
        "hidden_size": hidden_size, "input_forget": input_forget,
        "linear_before_reset": linear_before_reset,
    }  # fmt: skip
    if not hidden_size and isinstance(weights.shape[2], int):
        attributes["hidden_size"] = weights.shape[2]  # onnxruntime insists on it
    settings = {name: value for name, value in attributes.items() if value}
    given = {place: value for place, value in enumerate(inputs) if value is not None}
    origin = {"op_type": node.op_type, "places": list(given), "settings": list(settings.items())}
    y, *finals = (
        RecurrentOrigin.of(value, *given.values(), output=i, **origin)
        for i, value in enumerate(spelled_out(node.op_type, *inputs, **settings))
    )
    if layout:
        return [y.transpose(2, 0, 1, 3), *(array.swapaxes(final, 0, 1) for final in finals)]
    return [y, *finals]
