"""Finds all that a model needs and the importer lacks, before any work."""

import warnings
from collections.abc import Iterator, Mapping

from samediff.errors import SameDiffError
from samediff.graph.context import user_location
from samediff.importing.converters import Converter, takes_attribute
from samediff.importing.reports import Gap, refuse_gaps
from samediff.tensorflow.graphs import Function, Operation
from samediff.tensorflow.leaves import LEAVES
from samediff.tensorflow.registry import is_implied
from samediff.tensorflow.schedules import Schedules
from samediff.tensorflow.tensors import is_supported, type_codes, type_name

_ONLY_STABLEHLO = (
    "The model holds StableHLO in an XlaCallModule node, as Keras on JAX and jax2tf write it, and "
    "not TensorFlow's ops. Export it with KERAS_BACKEND=tensorflow, or to ONNX."
)
# Their types are those of all that passes through, needed or not.
_PASS_THROUGH = ("Assert", "IdentityN")


def check_support(
    main: Function, schedules: Schedules, converters: Mapping[str, Converter]
) -> None:
    """Raises one error that lists each unsupported op, attribute and type."""
    pending, seen = [(main, schedules.of(main, range(len(main.outputs))))], set()
    overridden: list[str] = []
    gaps: dict[Operation, list[Gap]] = {}
    for function, schedule in pending:
        for step in (each for each in schedule.steps if each.is_built):
            if (node := step.node).op == "XlaCallModule":
                raise SameDiffError(_ONLY_STABLEHLO)
            gaps[node] = [(what, f"node {node.name!r}") for what in _gaps(node, converters)]
            overridden += [node.name] * _has_its_own_gradient(node, function)
            for callee, wanted in schedules.calls(node, step.outputs):
                inner = schedules.of(callee, wanted)
                pending += [(callee, inner)] * (id(inner) not in seen)
                seen.add(id(inner))
    refuse_gaps(
        (gap for each in gaps.values() for gap in each),
        "Name outputs= that do not need these, export the model without them, or write converters "
        "for its ops with samediff.tensorflow.converter.",
    )
    if overridden:
        message = (
            f"The model overrides the gradient of {len(overridden)} nodes, such as "
            f"{overridden[0]!r}, as tf.custom_gradient does. Here they have the gradient of what "
            "they compute. If training needs the other, export it spelled with tf.stop_gradient."
        )
        warnings.warn_explicit(message, UserWarning, *user_location())


def _has_its_own_gradient(node: Operation, function: Function) -> bool:
    """TensorFlow's own swish has one, which only saves memory."""

    def sources(reader: Operation, op: str) -> list[Operation]:
        found = (function.nodes.get(function.source(port).node) for port in reader.inputs)
        return [each for each in found if each is not None and each.op == op]

    if node.functions or "_gradient_op_type" not in node.attributes:
        return False
    return node.op != "IdentityN" or not any(sources(x, "Sigmoid") for x in sources(node, "Mul"))


def _gaps(node: Operation, converters: Mapping[str, Converter]) -> Iterator[str]:
    if node.op not in LEAVES and node.op not in converters:
        yield f"the op {node.op}"
        return
    for name, attribute in sorted(node.attributes.items()):
        is_taken = node.op in LEAVES or takes_attribute(converters[node.op], name)
        if not is_taken and not is_implied(name, attribute):
            yield f"the attribute {name!r} of {node.op}"
        elif not node.functions and node.op not in _PASS_THROUGH and not name.startswith("_"):
            codes = (code for code in type_codes(attribute) if not is_supported(code))
            yield from (f"the data type {type_name(code)}" for code in codes)
