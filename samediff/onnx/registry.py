"""The converters, by the ONNX op that each one builds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import onnx

from samediff.errors import SameDiffError
from samediff.graph import SDVariable
from samediff.importing.converters import Converter, from_op_classes

if TYPE_CHECKING:
    from samediff.samediff import SameDiff

C = TypeVar("C", bound=Converter)

CONVERTERS: dict[tuple[str, str], Converter] = {}


@dataclass(frozen=True)
class Node:
    """The ONNX node that a converter is building.

    Attributes:
        sd: The graph to build in.
        op_type: The op's name in ONNX.
        opset: The version of the op's domain that the model uses.
        outputs: The names of its outputs; "" for one that the model leaves out.
    """

    sd: SameDiff
    op_type: str
    opset: int
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class TensorSequence:
    """An ONNX sequence. It exists only while the model is imported; the graph has its items."""

    items: tuple[SDVariable, ...]


@dataclass(frozen=True)
class Body:
    """A graph attribute. Calling it on its inputs builds its nodes, and gives its outputs."""

    graph: onnx.GraphProto
    build: Callable[..., list[SDVariable]]

    def __call__(self, *inputs: SDVariable) -> list[SDVariable]:
        return self.build(*inputs)


def converter(*op_types: str, domain: str = "") -> Callable[[C], C]:
    """A decorator that makes a function the converter of these ONNX ops.

    The function takes the `Node`, then the inputs (None for one left out), then the attributes by
    keyword. It returns a variable, or one per output. An attribute that it does not take is an
    error. A graph attribute arrives as a function from a subgraph's inputs to its outputs.
    """
    if not op_types or not all(isinstance(op_type, str) for op_type in op_types):
        raise SameDiffError('Name the op to convert: @converter("MyOp", domain="com.example").')

    def register(function: C) -> C:
        CONVERTERS.update({(canonical(domain), op_type): function for op_type in op_types})
        return function

    return register


def canonical(domain: str) -> str:
    """The one spelling of a domain; the standard one has two."""
    return "" if domain == "ai.onnx" else domain


def users_converter(op_type: str) -> Converter | None:
    """That of a user's op with this `onnx_name`, in any domain. It is the last resort."""
    return from_op_classes("onnx").get(op_type)
