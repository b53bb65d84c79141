"""Sequences of a known length, as exporters write for `split`, `unbind` and `stack`."""

from samediff.errors import SameDiffError
from samediff.graph import SDVariable, literal
from samediff.graph.types import INT64, as_axis
from samediff.importing.values import fixed_dim, fixed_integers
from samediff.onnx.converters.shapes import split
from samediff.onnx.registry import Body, Node, TensorSequence, converter
from samediff.ops import array

V = SDVariable


def _position(sequence: TensorSequence, position: V, last: int) -> int:
    (place,), length = fixed_integers(position, "its position"), len(sequence.items)
    if not -length <= place <= last:
        raise SameDiffError(f"position {place} is outside a sequence of {length} tensors")
    return place + length if place < 0 else place


@converter("SequenceConstruct")
def construct(node: Node, *items: V) -> TensorSequence:
    return TensorSequence(items)


@converter("SequenceEmpty")
def empty(node: Node, *, dtype: int = 1) -> TensorSequence:
    return TensorSequence(())


@converter("SplitToSequence")
def split_to_sequence(
    node: Node, x: V, lengths: V | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    if lengths is not None and lengths.ndim:
        return TensorSequence(tuple(split(node, x, lengths, axis=axis)))
    (step,) = [1] if lengths is None else fixed_integers(lengths, "the length of its parts")
    parts = array.split(x, range(step, fixed_dim(x, as_axis(axis, x.ndim)), step), axis)
    return TensorSequence(
        tuple(array.squeeze(p, axis) if lengths is None and not keepdims else p for p in parts)
    )


@converter("SequenceInsert")
def insert(
    node: Node, sequence: TensorSequence, item: V, position: V | None = None
) -> TensorSequence:
    items = sequence.items
    place = len(items) if position is None else _position(sequence, position, len(items))
    return TensorSequence((*items[:place], item, *items[place:]))


@converter("SequenceErase")
def erase(node: Node, sequence: TensorSequence, position: V | None = None) -> TensorSequence:
    items = sequence.items
    place = _position(sequence, literal(-1) if position is None else position, len(items) - 1)
    return TensorSequence((*items[:place], *items[place + 1 :]))


@converter("SequenceAt")
def at(node: Node, sequence: TensorSequence, position: V) -> V:
    return sequence.items[_position(sequence, position, len(sequence.items) - 1)]


@converter("SequenceLength")
def length_of(node: Node, sequence: TensorSequence) -> V:
    return literal(len(sequence.items), INT64)


@converter("SequenceMap")
def map_over(
    node: Node, first: TensorSequence, *others: V | TensorSequence, body: Body
) -> list[TensorSequence]:
    rows = [
        body(item, *(x.items[i] if isinstance(x, TensorSequence) else x for x in others))
        for i, item in enumerate(first.items)
    ]
    return [TensorSequence(tuple(row[i] for row in rows)) for i in range(len(node.outputs))]


@converter("ConcatFromSequence")
def join(node: Node, sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> V:
    return (array.stack if new_axis else array.concatenate)(sequence.items, axis)
