"""The gradient of an op on padding is the gradient of the nodes that run it on padding."""

from collections.abc import Sequence

from samediff.compiler.padding.numbers import known_sizes
from samediff.compiler.padding.values import Axis, Padded, rooms
from samediff.compiler.padding.walk import Walk, padding_rule
from samediff.graph import DynamicCustomOp
from samediff.graph.autodiff import backpropagate
from samediff.graph.traversal import sorted_ops
from samediff.graph.types import FLOATS
from samediff.graph.vjp import Vjp, differentiable_inputs
from samediff.ops import array
from samediff.ops.linear import Adjoint


def _pulled_back(
    forward: DynamicCustomOp,
    inputs: Sequence[Padded],
    varied: Sequence[int],
    cotangents: Sequence[Padded],
    walk: Walk,
) -> list[Padded]:
    inputs = list(inputs)
    for i in varied:
        inputs[i] = Padded(array.identity(inputs[i].array), inputs[i].axes)
    results = [y for y in walk.apply(forward, inputs) if y.array.dtype in FLOATS]
    seeds = [g.like(y.axes).filled(0).array for g, y in zip(cotangents, results, strict=True)]
    targets, sources = [y.array for y in results], [inputs[i].array for i in varied]
    ops = sorted_ops(targets, {x.array for x in inputs}.__contains__)
    return [
        Padded(array.zeros_like(x) if g is None else g, inputs[i].axes)
        for i, x, g in zip(
            varied, sources, backpropagate(ops, targets, sources, seeds), strict=True
        )
    ]


@padding_rule.register
def _vjp(op: Vjp, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    # A gradient of 0 times the slope at a NaN would be NaN.
    args = [x.with_copies() for x in inputs[: op.arity]]
    varied = differentiable_inputs(op.forward)
    return _pulled_back(op.forward, args, varied, inputs[op.arity :], walk)


@padding_rule.register
def _adjoint(op: Adjoint, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    g, *others, shape = inputs
    axes = list(map(Axis.of, known_sizes(shape)))
    x = Padded(array.zeros(rooms(axes), g.array.dtype), axes)
    return _pulled_back(op.forward, [x, *others], [0], [g], walk)
