"""Runs convolutions channels last, as the hardware prefers, with few transposes between them."""

import itertools

from samediff.compiler.nodes import differentiated_inputs
from samediff.graph import DynamicCustomOp, SDVariable
from samediff.graph.rewrite import Variables, rewrite, transform, with_args
from samediff.graph.rules import axis_rule
from samediff.graph.traversal import consumers, sorted_ops
from samediff.graph.vjp import Vjp
from samediff.ops.array import expand_dims, moveaxis, transpose
from samediff.ops.array.shapes import Transpose, inverse_permutation
from samediff.ops.cnn.convolution import Conv
from samediff.ops.elementwise import Elementwise


def channels_last(outputs: Variables) -> Variables:
    """Wraps each convolution in transposes, and moves them on until they cancel."""
    restored: dict[SDVariable, SDVariable] = {}  # channels-first values, with their sources
    around = _around_convolutions(outputs)

    def last(x: SDVariable, rank: int) -> SDVariable:
        if x in restored and x.ndim == rank:
            return restored[x]
        return transpose(expand_dims(x, range(rank - x.ndim)), _to_last(rank)) if x.ndim else x

    def first(y: SDVariable) -> SDVariable:
        result = Transpose.of(y, axes=inverse_permutation(_to_last(y.ndim)))
        restored[result] = y
        return result

    def visit(old: DynamicCustomOp, args: Variables) -> Variables:
        op = with_args(old, args)
        if isinstance(op, Transpose) and old.outputs[0] in around:  # the model's own
            if inverse_permutation(op.axes) == _to_last(len(op.axes)):
                restored[op.outputs[0]] = args[0]
            return op.outputs
        return move(op) or op.outputs

    def move(op: DynamicCustomOp) -> Variables | None:
        if isinstance(conv := op.forward if isinstance(op, Vjp) else op, Conv):
            if conv.channels_last:
                return None
            x, kernel, *gradient = (last(each, each.ndim) for each in op.args)
            moved = conv.rebuilt([x, kernel], channels_last=True)
            return [
                first(y)
                for y in (moved.do_diff(gradient) if gradient else moved.outputs)
                if y is not None
            ]
        if restored.keys().isdisjoint(op.args) or not (rule := axis_rule(op)) or not rule.reordered:
            return None
        rank = max(arg.ndim for arg in op.args)
        is_whole = [list(labels) == list(range(rank)) for labels in rule.inputs]
        if not any(x in restored for x in itertools.compress(op.args, is_whole)):
            return None
        places, kept = inverse_permutation(_to_last(rank)), rule.outputs[0]
        # A result with fewer axes is not transposed back, so those must keep their order.
        is_in_order = list(kept) == [a for a in _to_last(rank) if a in kept]
        if (changes := rule.reordered(places)) is None or (len(kept) < rank and not is_in_order):
            return None
        pairs = zip(op.args, is_whole, strict=True)
        new = op.rebuilt(
            [last(x, rank) if whole or rule.broadcasts else x for x, whole in pairs], **changes
        )
        return [first(y) if y.ndim == rank else y for y in new.outputs]

    return transform(outputs, visit)


def _around_convolutions(outputs: Variables) -> set[SDVariable]:
    """What elementwise nodes tie to a convolution's input or result, and so has channels first."""
    convolutions = [
        op for op in sorted_ops(outputs) if isinstance(op, Conv) and not op.channels_last
    ]
    waiting = [x for op in convolutions for x in (op.args[0], op.outputs[0])]
    found: set[SDVariable] = set()
    readers = consumers(outputs) if waiting else {}
    while waiting:
        if (x := waiting.pop()) not in found:
            found.add(x)
            ties = (op for op in (x.op, *readers[x]) if isinstance(op, Elementwise))
            waiting += (y for op in ties for y in (*op.args, *op.outputs) if y.shape == x.shape)
    return found


def kernels_last(outputs: Variables) -> Variables:
    """On a CPU, lays kernels out as XLA wants them there, which an engine then does only once."""
    differentiated = differentiated_inputs(outputs)

    def move(op: DynamicCustomOp) -> Variables | None:
        if (
            not isinstance(op, Conv)
            or not op.channels_last
            or op.maps_last
            or op.args in differentiated
        ):
            return None
        return op.rebuilt([op.args[0], moveaxis(op.args[1], 0, -1)], maps_last=True).outputs

    return rewrite(outputs, move)


def _to_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)
