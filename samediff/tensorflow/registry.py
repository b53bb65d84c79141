"""The converters, by the TensorFlow op that each one builds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from samediff.errors import SameDiffError
from samediff.graph import SDVariable
from samediff.importing.converters import Converter, from_op_classes, takes_attribute
from samediff.ops.elementwise import Elementwise

if TYPE_CHECKING:
    from samediff.samediff import SameDiff

C = TypeVar("C", bound=Converter)
# For each boolean scalar that is true where an assertion fails, the message.
Failures = dict[SDVariable, str]

CONVERTERS: dict[str, Converter] = {}
# These only tell TensorFlow how or where to run a node.
_HINTS = {
    "config", "config_proto", "executor_type", "grad_a", "grad_b", "grad_x", "grad_y",
    "output_shapes", "parallel_iterations", "use_cudnn_on_gpu",
}  # fmt: skip


@dataclass(frozen=True)
class TensorFlowNode:
    """The node that a converter is building.

    Attributes:
        sd: The graph to build in.
        op_type: The op's name in TensorFlow.
        name: The node's own.
    """

    sd: SameDiff
    op_type: str
    name: str
    _wanted: frozenset[int] = frozenset()  # the outputs that are read
    _failures: Failures = field(default_factory=dict)  # which the converter adds to
    _unordered: set[SDVariable] = field(default_factory=set)  # results in no particular order


def converter(*op_types: str) -> Callable[[C], C]:
    """A decorator that makes a function the converter of these TensorFlow ops.

    The function takes the node, then the inputs, then the attributes by keyword, with TensorFlow's
    defaults, since a file may leave those out. An attribute that it does not take is an error, but
    for the counts and types of its inputs. It returns a variable, a list for an output that is a
    list, or for several outputs a dict by their names in the op's definition, in order.
    """
    if not op_types or not all(isinstance(op_type, str) for op_type in op_types):
        raise SameDiffError('Name the op to convert: @converter("MyOp").')

    def register(function: C) -> C:
        CONVERTERS.update(dict.fromkeys(op_types, function))
        return function

    return register


def all_converters() -> dict[str, Converter]:
    """With those of the users' ops, and our elementwise ones, that have a `tensorflow_name`."""
    return from_op_classes("tensorflow", lambda kind: issubclass(kind, Elementwise)) | CONVERTERS


def is_implied(name: str, attribute: Any) -> bool:
    """Whether an attribute says nothing that the inputs do not, as T, Tidx and N do."""
    is_type = attribute.WhichOneof("value") == "type" or (
        name[:1] == "T" and attribute.HasField("list")
    )
    return name.startswith("_") or name in _HINTS or name == "N" or (is_type and name[:1].isupper())


def taken_attributes(function: Converter, attributes: Any) -> list[str]:
    """Those to pass to a converter. It gets an implied one only if it asks for it by name."""
    takes_any = takes_attribute(function, "")
    return [
        name
        for name, value in attributes.items()
        if takes_attribute(function, name) and not (takes_any and is_implied(name, value))
    ]
