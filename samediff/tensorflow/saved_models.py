"""What a SavedModel adds to its graph: signatures, and the values of its variables."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from samediff.errors import SameDiffError, suggest
from samediff.graph.types import HostArray
from samediff.tensorflow.checkpoints import CheckpointReader
from samediff.tensorflow.files import TensorFlowModel
from samediff.tensorflow.graphs import CALLS, Function, Operation, Port, in_order, port_of
from samediff.tensorflow.messages import VariableDef

_USUAL = "serving_default"
_DEEPEST_CALL = 8


class Keys(NamedTuple):
    """A signature: the TensorInfo of each input, and the tensor of each output, by key."""

    inputs: dict[str, Any]
    outputs: dict[str, Port]


def signature_of(meta: Any, name: str | None, is_needed: bool) -> Keys:
    """The one of that name, or else the usual or the only one."""
    names = sorted(key for key in meta.signature_def if not key.startswith("__saved_model"))
    if name is None and (_USUAL in names or len(names) == 1):
        name = _USUAL if _USUAL in names else names[0]
    if name is None and not is_needed:
        return Keys({}, {})
    if not names:
        raise SameDiffError(
            "The SavedModel has no signature. Save it with signatures=, or with Keras's export."
        )
    if name not in names:
        hint = suggest(name, names) if name else ""
        raise SameDiffError(f"Give one of the model's signatures, {names}, as signature=. {hint}")
    found = meta.signature_def[name]
    for key in (k for k, x in (*found.inputs.items(), *found.outputs.items()) if not x.name):
        raise SameDiffError(
            f"{key!r} is a sparse or ragged tensor. Export the model with dense ones."
        )
    outputs = {key: port_of(y.name) for key, y in sorted(found.outputs.items())}
    return Keys(dict(sorted(found.inputs.items())), outputs)


class SavedVariables:
    """Follows the graph's own restoring nodes, since names need not be unique."""

    def __init__(self, model: TensorFlowModel, nodes: dict[str, Operation]) -> None:
        self._model, self._nodes = model, nodes

    def value_of(self, node: Operation) -> HostArray:
        """What the checkpoint holds for a variable's node."""
        if self._model.meta is None or self._model.path is None:
            raise SameDiffError(
                "it is a variable, whose value a graph alone does not hold. Give the SavedModel's "
                "folder, or freeze the graph"
            )
        if node.name not in self._keys:
            raise SameDiffError("the model does not restore it whole. Freeze the graph first")
        return self._checkpoint.read(self._keys[node.name])

    def is_trainable(self, node: Operation) -> bool:
        """What TensorFlow said of it."""
        objects = self._model.meta.object_graph_def.nodes
        if (number := self._objects.get(self._keys[node.name], len(objects))) < len(objects):
            return bool(objects[number].variable.trainable)
        return node.name in self._listed_as_trainable

    @functools.cached_property
    def _checkpoint(self) -> CheckpointReader:
        assert self._model.path is not None
        return CheckpointReader(self._model.path)

    @functools.cached_property
    def _objects(self) -> dict[str, int]:
        return self._checkpoint.objects()

    @functools.cached_property
    def _listed_as_trainable(self) -> set[str]:
        listed = self._model.meta.collection_def["trainable_variables"].bytes_list.value
        return {port_of(VariableDef.FromString(each).variable_name).node for each in listed}

    @functools.cached_property
    def _keys(self) -> dict[str, str]:
        root = port_of(self._model.meta.saver_def.restore_op_name).node
        handles = {Port(name): name for name in self._nodes}
        return _restored(Function(self._nodes, controls=[root] if root else []), handles, 0)


def _restored(function: Function, handles: Mapping[Port, str], depth: int) -> dict[str, str]:
    """The key that is assigned to each variable. `handles` has their names in the main graph."""
    keys: dict[str, str] = {}
    roots = [*function.controls, *(port.node for port in function.outputs)]
    for node in in_order(function.nodes, roots, {port.node for port in function.inputs}):
        sources = list(map(function.source, node.inputs))
        if node.op in CALLS and depth < _DEEPEST_CALL:
            for inner in node.functions.get("f", ()):
                passed = zip(inner.inputs, sources, strict=False)
                keys |= _restored(
                    inner, {a: handles[x] for a, x in passed if x in handles}, depth + 1
                )
        elif node.op in ("Assign", "AssignVariableOp") and len(sources) == 2:
            reader = function.nodes.get(sources[1].node)
            if sources[0] in handles and reader is not None and reader.op == "RestoreV2":
                names, slices = (texts_of(function, x) for x in reader.inputs[1:])
                if (place := sources[1].place) < len(names) and not any(slices[place : place + 1]):
                    keys[handles[sources[0]]] = names[place]
    return keys


def texts_of(function: Function, port: Port) -> list[str]:
    """The strings in a constant, if the tensor is one."""
    node = function.nodes.get(function.source(port).node)
    if node is None or node.op != "Const" or "value" not in node.attributes:
        return []
    return [each.decode(errors="replace") for each in node.attributes["value"].tensor.string_val]
