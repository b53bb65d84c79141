"""samediff as an `onnx.backend`: `prepare(model).run(inputs)`.

A graph needs each rank when it is built. Where a small input decides one, as the axes of a
reduction do, the model is imported for each value of that input, and for each set of shapes.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend import base

from samediff.errors import SameDiffError
from samediff.graph import SDVariable
from samediff.graph.data import as_array
from samediff.graph.device import current_device
from samediff.graph.types import HostArray
from samediff.importing.values import UnknownValue
from samediff.onnx.importer import import_model
from samediff.onnx.support import check_support
from samediff.onnx.tensors import declared_shape, describe, dtype_of
from samediff.runtime.cache import BoundedCache
from samediff.samediff import SameDiff

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_LARGEST_FIXED_INPUT = 64
_CACHE_SIZE = 16


class PreparedModel(base.BackendRep):
    """A model that is ready to run."""

    def __init__(self, model: onnx.ModelProto) -> None:
        stored = {tensor.name for tensor in model.graph.initializer}
        self._model = model
        self._inputs = {x.name: x for x in model.graph.input if x.name not in stored}
        self._optional = frozenset(stored & {x.name for x in model.graph.input})
        self._others: BoundedCache[PreparedModel] = BoundedCache(_CACHE_SIZE)
        self._fixed: list[str] = []
        self._variants: BoundedCache[list[SDVariable]] = BoundedCache(_CACHE_SIZE)
        self._outputs: list[SDVariable] | None = None
        with contextlib.suppress(UnknownValue):
            self._outputs = import_model(SameDiff(), model)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position and by name, for inputs in a list or a dict."""
        if isinstance(inputs, Mapping) and (fed_too := self._optional.intersection(inputs)):
            return self._others.fill(fed_too, lambda: self._without(fed_too)).run(inputs)
        feeds = self._by_name(inputs)
        outputs = (self._names_agree(feeds) and self._outputs) or self._variant(feeds)
        fed = {name: array for name, array in feeds.items() if name not in self._fixed}
        values = outputs[0].sd.output(fed, outputs)
        names = [output.name for output in outputs]
        named: Any = base.namedtupledict("Outputs", names)
        results: tuple[Any, ...] = named(*(values[name] for name in names))
        return results

    def _without(self, initializers: frozenset[str]) -> "PreparedModel":
        """The model with plain inputs in their place."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        del model.graph.initializer[:]
        kept = (t for t in self._model.graph.initializer if t.name not in initializers)
        model.graph.initializer.extend(kept)
        return PreparedModel(model)

    def _by_name(self, inputs: Any) -> dict[str, HostArray]:
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            inputs = (
                dict(zip(self._inputs, given, strict=False))
                if len(given) == len(self._inputs)
                else {}
            )
        if inputs.keys() != self._inputs.keys():
            raise SameDiffError(f"Give one array for each of the inputs {list(self._inputs)}.")
        return {
            name: np.asarray(
                as_array(
                    inputs[name], dtype_of(x.type.tensor_type.elem_type), f"The input {name!r}"
                )
            )
            for name, x in self._inputs.items()
        }

    def _names_agree(self, feeds: Mapping[str, HostArray]) -> bool:
        """Runtimes do not hold a model to its dims' names, and some models count on that."""
        sizes: dict[str, int] = {}
        return all(
            sizes.setdefault(dim, size) == size
            for name, x in self._inputs.items()
            for dim, size in zip(declared_shape(x), feeds[name].shape, strict=False)
            if isinstance(dim, str)
        )

    def _variant(self, feeds: Mapping[str, HostArray]) -> list[SDVariable]:
        while True:
            key = tuple((x.shape, name in self._fixed and x.tobytes()) for name, x in feeds.items())
            try:
                return self._variants.get(key) or self._variants.fill(
                    key, lambda: import_model(SameDiff(), self._specialised(feeds))
                )
            except UnknownValue as unknown:
                more = [x for x in unknown.inputs if feeds[x].size <= _LARGEST_FIXED_INPUT]
                if not more:
                    raise
                self._fixed = [*self._fixed, *more]

    def _specialised(self, feeds: Mapping[str, HostArray]) -> onnx.ModelProto:
        """The model for the shapes of these feeds, with the fixed ones as constants."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        del model.graph.input[:]
        for name, array in feeds.items():
            if name in self._fixed:
                value = numpy_helper.from_array(array)
                model.graph.node.insert(0, helper.make_node("Constant", [], [name], value=value))
            else:
                model.graph.input.append(describe(name, array.dtype, array.shape))
        return model


def supports_device(device: str) -> bool:
    """Whether "CPU" or "CUDA" is the device that JAX computes on here."""
    return device.partition(":")[0] == {"cpu": "CPU", "gpu": "CUDA"}.get(current_device().platform)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether all ops, attributes and types of the model are supported."""
    try:
        check_support(model)
    except SameDiffError:
        return False
    return True


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
    """Imports a model. It runs on JAX's default device, whatever `device` says."""
    return PreparedModel(model)


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
) -> tuple[Any, ...]:
    """Imports a model and runs it once."""
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", **kwargs: Any
) -> tuple[Any, ...]:
    """Runs one node, at the newest opset unless `opset_version=` names another."""
    feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    graph = helper.make_graph(
        [node],
        node.op_type,
        [describe(name, array.dtype, array.shape) for name, array in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
    return run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device)
