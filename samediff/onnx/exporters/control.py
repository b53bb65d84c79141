"""Loops and branches. Each loop becomes a Loop, whose body reads outer tensors by name."""

from collections.abc import Sequence
from typing import Any

from samediff.graph import SDVariable, Subgraph, literal
from samediff.graph.rewrite import rewrite
from samediff.graph.subgraph import parameter
from samediff.graph.types import BOOL, INT64
from samediff.onnx.writer import Value, Writer, exporter
from samediff.ops import array
from samediff.ops.control.cond import Absent

V = SDVariable


@exporter("checkpoint")
def checkpoint(w: Writer, op: Any, *inputs: V) -> Sequence[Value]:
    return list(op.body(*inputs))


@exporter("fence")
def fence(w: Writer, op: Any, *inputs: V) -> Sequence[Value]:
    return inputs


@exporter("absent")
def absent(w: Writer, op: Any) -> Value:
    return literal(False)


@exporter("cond")
def branch(w: Writer, op: Any, predicate: V, *operands: V) -> Sequence[Value]:
    def graph(body: Subgraph, other: Subgraph) -> Any:
        outputs = [
            array.zeros_like(other(*body.inputs)[i]) if isinstance(y.op, Absent) else y
            for i, y in enumerate(body.outputs)
        ]
        return w.subgraph([], dict(zip(body.inputs, operands, strict=True)), outputs)

    branches = {"then_branch": graph(*op.branches), "else_branch": graph(*op.branches[::-1])}
    return w.add_many("If", [predicate], len(op.outputs), **branches)


def _loop_inputs(like: V) -> tuple[V, V]:
    """The trip number and the condition, which every body takes first."""
    return parameter(like, (), INT64), parameter(like, (), BOOL)


def _counted_loop(
    w: Writer,
    body: Subgraph,
    length: V,
    operands: Sequence[V],
    carries: int,
    sequences: int,
    reverse: bool,
) -> list[str]:
    trip, going = _loop_inputs(length)
    outer = [length, *operands[carries:]]
    count, *inner = (parameter(x) for x in outer)
    row = count - 1 - trip if reverse else trip
    given = [*(array.take(x, row, 0) for x in inner[:sequences]), *inner[sequences:]]
    outputs = rewrite(body.outputs, replace=dict(zip(body.inputs[carries:], given, strict=True)))
    graph = w.subgraph(
        [trip, going, *body.inputs[:carries]],
        dict(zip([count, *inner], outer, strict=True)),
        [going, *outputs],
    )
    results = w.add_many(
        "Loop", [length, literal(True), *operands[:carries]], len(outputs), body=graph
    )
    if reverse:
        backwards = [w.integers([each]) for each in (-1, -(2**63), 0, -1)]
        results[carries:] = [w.add("Slice", y, *backwards) for y in results[carries:]]
    return results


@exporter("scan")
def scan(w: Writer, op: Any, length: V, *operands: V) -> Sequence[Value]:
    return _counted_loop(w, op.body, length, operands, op.carries, op.sequences, op.reverse)


@exporter("map")
def map_over(w: Writer, op: Any, *operands: V) -> Sequence[Value]:
    return _counted_loop(w, op.body, array.size(operands[0], 0), operands, 0, op.sequences, False)


@exporter("while")
def while_loop(w: Writer, op: Any, *operands: V) -> Sequence[Value]:
    n, body = op.varying, op.body
    graph = w.subgraph(
        [*_loop_inputs(operands[0]), *body.inputs[:n]],
        dict(zip(body.inputs[n:], operands[n:], strict=True)),
        [*op.condition(*body.outputs, *body.inputs[n:]), *body.outputs],
    )
    return w.add_many("Loop", ["", *op.condition(*operands), *operands[:n]], n, body=graph)
