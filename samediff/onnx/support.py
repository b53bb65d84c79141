"""Finds all that a model needs and the importer lacks, before any work."""

from collections.abc import Iterable, Iterator

import onnx

from samediff.errors import SameDiffError
from samediff.importing.converters import takes_attribute
from samediff.importing.reports import Gap, refuse_gaps
from samediff.onnx.definitions import (
    Opsets,
    body_versions,
    call_key,
    find_schema,
    local_functions,
    nested_nodes,
    opsets_of,
    subgraphs,
    title,
)
from samediff.onnx.registry import CONVERTERS, canonical, users_converter
from samediff.onnx.tensors import TYPE_CODES, type_name

# Before this opset, broadcasting and several defaults were different.
_OLDEST_OPSET = 7
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def check_support(model: onnx.ModelProto) -> None:
    """Raises one error that lists each unsupported op, attribute and type."""
    opset, newest = opsets_of(model).get("", 0), onnx.defs.onnx_opset_version()
    if opset > newest:
        raise SameDiffError(
            f"The model uses opset {opset}, but the installed onnx knows those up to {newest}. "
            "Run `pip install --upgrade onnx`, or export at an earlier opset."
        )
    advice = "write converters for its ops with samediff.onnx.converter"
    refuse_gaps(_gaps(model), f"Export the model without these, or {advice}.")


def _gaps(model: onnx.ModelProto) -> Iterator[Gap]:
    functions = local_functions(model)
    yield from _input_gaps(model.graph)
    for value in model.graph.output:
        if (kind := value.type.WhichOneof("value")) not in (None, "tensor_type"):
            yield f"the {kind.replace('_', ' ')}", f"output {value.name!r}"
    pending: list[tuple[Iterable[onnx.NodeProto], Opsets]] = [(model.graph.node, opsets_of(model))]
    graphs, called = [model.graph], set()
    for nodes, opsets in pending:
        for node in nested_nodes(nodes):
            graphs += subgraphs(node)
            key = call_key(node)
            if key[:2] in CONVERTERS or key not in functions:
                yield from ((what, f"node {title(node)!r}") for what in _node_gaps(node, opsets))
            elif key not in called:
                called.add(key)
                pending.append((functions[key].node, {**opsets, **opsets_of(functions[key])}))
    for tensor in (tensor for graph in graphs for tensor in graph.initializer):
        yield from ((what, f"initializer {tensor.name!r}") for what in _type_gaps(tensor.data_type))


def _input_gaps(graph: onnx.GraphProto) -> Iterator[Gap]:
    stored = {tensor.name for tensor in graph.initializer}
    for value in (value for value in graph.input if value.name not in stored):
        kind, where = value.type.WhichOneof("value") or "missing_type", f"input {value.name!r}"
        if kind != "tensor_type":
            yield f"the {kind.replace('_', ' ')}", where
        elif not value.type.tensor_type.HasField("shape"):
            yield "an input of unknown rank (declare its shape)", where
        else:
            yield from ((what, where) for what in _type_gaps(value.type.tensor_type.elem_type))


def _node_gaps(node: onnx.NodeProto, opsets: Opsets) -> Iterator[str]:
    domain = canonical(node.domain)
    name, opset = f"{domain}.{node.op_type}".lstrip("."), opsets.get(domain, 1)
    function = CONVERTERS.get((domain, node.op_type))
    schema = find_schema(domain, node.op_type, opset)
    is_defined = function is not None or (schema and body_versions(schema))
    if not is_defined and (function := users_converter(node.op_type)) is None:
        yield f"the op {name}"
        return
    oldest = None if domain else find_schema(domain, node.op_type, _OLDEST_OPSET)
    if schema and oldest and schema.since_version < oldest.since_version:
        yield f"the op {name} at opset {opset} (onnx.version_converter updates it)"
        return
    for attribute in node.attribute:
        if function is not None:
            is_handled = takes_attribute(function, attribute.name)
        else:
            is_handled = schema is not None and attribute.name in schema.attributes
        if not is_handled:
            yield f"the attribute {attribute.name!r} of {name}"
        elif attribute.HasField("t"):
            yield from _type_gaps(attribute.t.data_type)
        elif not domain and attribute.name in _TYPE_ATTRIBUTES and attribute.i:
            yield from _type_gaps(attribute.i)


def _type_gaps(code: int) -> list[str]:
    return [] if code in TYPE_CODES.values() else [f"the data type {type_name(code)}"]
