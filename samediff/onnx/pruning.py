"""Cuts a model down to what some of its tensors need."""

from collections.abc import Sequence

import onnx

from samediff.errors import SameDiffError, suggest
from samediff.onnx.definitions import nested_nodes, subgraphs


def needed_part(model: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    """A model with these outputs. Its large arrays are copied only if they are needed."""
    graph, needed, kept = model.graph, set(outputs), []
    known = [y for node in graph.node for y in node.output]
    known += [each.name for each in (*graph.input, *graph.initializer)]
    for name in needed - {*filter(None, known)}:
        raise SameDiffError(f"The model has no tensor {name!r}. {suggest(name, known)}")
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            for inner in nested_nodes([node]):
                given = (y.name for body in subgraphs(inner) for y in body.output)
                needed.update(filter(None, (*inner.input, *given)))
    declared = {each.name: each for each in graph.output}
    part = onnx.GraphProto(
        name=graph.name,
        node=kept[::-1],
        input=[x for x in graph.input if x.name in needed],
        output=[declared.get(name, onnx.ValueInfoProto(name=name)) for name in outputs],
        sparse_initializer=[x for x in graph.sparse_initializer if x.values.name in needed],
    )
    rest = {field.name: value for field, value in model.ListFields() if field.name != "graph"}
    smaller = onnx.ModelProto(graph=part, **rest)
    for tensor in (x for x in graph.initializer if x.name in needed):
        smaller.graph.initializer.add().CopyFrom(tensor)
    return smaller
