"""Builds an ONNX model's nodes in a graph."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import onnx

from samediff.errors import SameDiffError
from samediff.graph import SDVariable, VariableType
from samediff.graph.context import next_serial
from samediff.graph.interface import Interface
from samediff.graph.traversal import leaves
from samediff.graph.types import HostArray
from samediff.importing.converters import check_call
from samediff.importing.reports import importing
from samediff.importing.tensors import held, named
from samediff.onnx import definitions
from samediff.onnx.definitions import Opsets, title
from samediff.onnx.files import Model, Source, read_model
from samediff.onnx.pruning import needed_part
from samediff.onnx.ranks import Unranked, for_each_rank
from samediff.onnx.registry import (
    CONVERTERS,
    Body,
    Node,
    TensorSequence,
    canonical,
    users_converter,
)
from samediff.onnx.support import check_support
from samediff.onnx.tensors import declared_shape, dtype_of, read_tensor
from samediff.onnx.weights import Roles
from samediff.ops.array.ranks import WithRank

if TYPE_CHECKING:
    from samediff.samediff import SameDiff

Imported = SDVariable | TensorSequence | Unranked | None
ImportedValues = Sequence[Imported]


def import_model(
    sd: SameDiff, source: Source, outputs: Sequence[str] | None = None
) -> list[SDVariable]:
    """Adds a model to `sd`, with the names of its tensors, and gives its outputs or those named."""
    model = read_model(source)
    if outputs is not None:
        model = model._replace(proto=needed_part(model.proto, outputs))
    check_support(model.proto)
    return sd._build(_Importer(sd, model).run)


@dataclass(frozen=True)
class _Scope:
    """What the nodes of one graph or function can see."""

    opsets: Opsets
    values: ChainMap[str, Imported] = field(default_factory=ChainMap)
    arguments: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    callers: tuple[str, ...] = ()

    def find(self, name: str) -> Imported:
        if name and name not in self.values:
            raise SameDiffError(
                f"nothing before it computes {name!r}. The model is damaged, or its nodes are out "
                "of order; onnx.checker.check_model tells more"
            )
        return self.values.get(name)

    def result(self, name: str) -> SDVariable | Unranked:
        value = self.values.get(name)
        if value is None:
            raise SameDiffError(f"No node computes the output {name!r}. Export the model again.")
        if isinstance(value, TensorSequence):
            raise SameDiffError(
                f"The output {name!r} has the sequence type, which is supported only between the "
                "nodes of one graph. Export the model with its tensors stacked."
            )
        return value


class _Importer:
    def __init__(self, sd: SameDiff, model: Model) -> None:
        self.sd, self.model, self.graph = sd, model, model.proto.graph
        self.functions = definitions.local_functions(model.proto)
        self.roles = Roles(model.proto)
        # Each entry keeps its graph alive, and so its id.
        self._held: dict[tuple[int, str], tuple[onnx.GraphProto, SDVariable]] = {}

    def run(self) -> list[SDVariable]:
        scope = _Scope(definitions.opsets_of(self.model.proto))
        stored = self._initializers(self.graph)
        self.roles.find_rotary_tables(stored)
        for value in self.graph.input:
            if value.name not in stored:
                dtype = dtype_of(value.type.tensor_type.elem_type)
                scope.values[value.name] = self.sd.placeholder(
                    value.name, declared_shape(value), dtype
                )
        scope.values.update({k: self._hold(k, array, self.graph) for k, array in stored.items()})
        for node in self.graph.node:
            if self.roles.is_parted(node) and stored.keys() & node.input:
                scope.values[node.output[0]] = self._hold(
                    node.output[0], stored[node.input[0]], self.graph
                )
            else:
                self._add_named(node, scope)
        outputs = [self._output(output.name, scope) for output in self.graph.output]
        self.sd._interface = self._interface(scope, outputs)
        return outputs

    def _output(self, name: str, scope: _Scope) -> SDVariable:
        y = scope.result(name)
        if isinstance(y, Unranked):
            y = scope.values[name] = WithRank.of(y.value, y.rank).rename(name)
        return y

    def _interface(self, scope: _Scope, outputs: Sequence[SDVariable]) -> Interface:
        inputs, needed = (
            [self._output(x.name, scope) for x in self.graph.input],
            set(leaves(outputs)),
        )
        declared = zip(outputs, self.graph.output, strict=True)
        return Interface(
            metadata={entry.key: entry.value for entry in self.model.proto.metadata_props},
            unread=[x for x in inputs if x.kind is VariableType.PLACEHOLDER and x not in needed],
            # A value that was read while the graph was built is part of its form.
            optional={
                x: x._known is None for x in inputs if x.kind is not VariableType.PLACEHOLDER
            },
            shapes={y: declared_shape(value) for y, value in declared},
        )

    def _initializers(self, graph: onnx.GraphProto) -> dict[str, HostArray]:
        arrays = {t.name: read_tensor(t, self.model.path) for t in graph.initializer}
        return arrays | {
            t.values.name: read_tensor(t, self.model.path) for t in graph.sparse_initializer
        }

    def _hold(self, name: str, array: HostArray, graph: onnx.GraphProto) -> SDVariable:
        """One variable for each initializer, however often its subgraph is built."""
        _, variable = self._held.get((id(graph), name), (None, None))
        if variable is None or not self.sd._names.lists(variable):
            # Sibling subgraphs may each have an initializer of one name.
            variable = held(self.sd, array, self.roles.of(name, array), name)
            self._held[id(graph), name] = graph, variable
        return variable

    def _add_named(self, node: onnx.NodeProto, scope: _Scope) -> None:
        """Adds a node of the main graph, whose outputs keep their names."""
        since = next_serial()
        with self.sd.name_scope(title(node)):
            self._add([node], scope)
        for name in filter(None, node.output):
            if isinstance(y := scope.values[name], SDVariable):
                scope.values[name] = named(y, name, since, node.output)

    def _add(self, nodes: Iterable[onnx.NodeProto], scope: _Scope) -> None:
        for node in nodes:
            with importing(node.op_type, title(node)):
                convert = functools.partial(self._convert, node, scope)
                results = for_each_rank(convert, [scope.find(name) for name in node.input])
                outputs = dict(zip(node.output, results, strict=False))
                for name in filter(None, node.output):
                    if not isinstance(outputs.get(name), SDVariable | TensorSequence | Unranked):
                        raise SameDiffError(f"its output {name!r} is not supported")
                    scope.values[name] = outputs[name]

    def _convert(
        self, node: onnx.NodeProto, scope: _Scope, given: ImportedValues
    ) -> ImportedValues:
        node, domain = _with_arguments(node, scope.arguments), canonical(node.domain)
        opset, inputs = scope.opsets.get(domain, 1), list(given)
        function = CONVERTERS.get((domain, node.op_type))
        if function is None:
            if body := self.functions.get(definitions.call_key(node)):
                return self._call(body, node, inputs, scope)
            schema = definitions.find_schema(domain, node.op_type, opset)
            if schema is not None and definitions.body_versions(schema):
                body = definitions.standard_body(schema, node, inputs, opset)
                return self._call(body, node, inputs, scope)
            if (function := users_converter(node.op_type)) is None:
                raise SameDiffError("this op is not supported")
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {each.name: self._decode(each, scope, node) for each in node.attribute}
        check_call(function, inputs, attributes)
        result = function(
            Node(self.sd, node.op_type, opset, tuple(node.output)), *inputs, **attributes
        )
        return result if isinstance(result, Sequence) else [result]

    def _call(
        self, body: onnx.FunctionProto, node: onnx.NodeProto, inputs: ImportedValues, outer: _Scope
    ) -> ImportedValues:
        name = ":".join(definitions.call_key(node))
        if name in outer.callers:
            raise SameDiffError("its function calls itself, which ONNX forbids")
        scope = _Scope(
            {**outer.opsets, **definitions.opsets_of(body)},
            ChainMap(dict.fromkeys(body.input) | dict(zip(body.input, inputs, strict=False))),
            {each.name: each for each in (*body.attribute_proto, *node.attribute)},
            (*outer.callers, name),
        )
        self._add(body.node, scope)
        return [scope.values.get(name) for name in body.output]

    def _decode(self, attribute: onnx.AttributeProto, scope: _Scope, node: onnx.NodeProto) -> Any:
        def decode(value: Any) -> Any:
            if isinstance(value, list):
                return [decode(item) for item in value]
            if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
                return read_tensor(value, self.model.path)
            if isinstance(value, onnx.GraphProto):
                return self._as_function(value, scope, node.op_type == "If")
            return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value

        return decode(onnx.helper.get_attribute_value(attribute))

    def _as_function(self, graph: onnx.GraphProto, outer: _Scope, any_rank: bool) -> Any:
        def build(*inputs: SDVariable) -> list[Any]:
            if len(inputs) != len(graph.input):
                raise SameDiffError(
                    f"its subgraph takes {len(graph.input)} inputs, not {len(inputs)}"
                )
            scope = replace(outer, values=outer.values.new_child())
            for name, array in self._initializers(graph).items():
                scope.values[name] = self._hold(name, array, graph)
            scope.values.update(zip((value.name for value in graph.input), inputs, strict=True))
            self._add(graph.node, scope)
            results = [scope.result(output.name) for output in graph.output]
            if not any_rank and any(isinstance(y, Unranked) for y in results):
                raise SameDiffError(
                    "an If decides the rank of an output of its subgraph. Export the model with "
                    "the dims that it squeezes fixed"
                )
            return results

        return Body(graph, build)


def _with_arguments(
    node: onnx.NodeProto, arguments: Mapping[str, onnx.AttributeProto]
) -> onnx.NodeProto:
    """A function's node, with the caller's attributes in place of the references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bound = onnx.NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        given = arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if given is not None:
            bound.attribute.append(given)
            bound.attribute[-1].name = attribute.name
    return bound
