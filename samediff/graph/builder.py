"""Calls a registered op by name, with SameDiff's positional arguments."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, Self

from samediff.errors import SameDiffError
from samediff.graph.types import DTypeLike, as_dtype

if TYPE_CHECKING:
    from samediff.graph.op import DynamicCustomOp
    from samediff.graph.operands import Operand


class OpBuilder:
    """Collects an op's inputs and arguments; `DynamicCustomOp.builder(op_name)` makes one.

    Arguments of each type fill the op's attributes of that type in the order they are declared,
    as `i_args` and its siblings list them. A tuple attribute takes all that the others leave.
    """

    def __init__(self, op_class: type[DynamicCustomOp]) -> None:
        self._op_class = op_class
        self._inputs: list[Operand] = []
        self._arguments: dict[str, list[Any]] = {"int": [], "float": [], "bool": [], "dtype": []}

    def add_inputs(self, *inputs: Operand) -> Self:
        """Appends inputs."""
        self._inputs += inputs
        return self

    def add_integer_arguments(self, *values: int) -> Self:
        """Appends integer arguments."""
        self._arguments["int"] += values
        return self

    def add_floating_point_arguments(self, *values: float) -> Self:
        """Appends float arguments."""
        self._arguments["float"] += map(float, values)
        return self

    def add_boolean_arguments(self, *values: bool) -> Self:
        """Appends boolean arguments."""
        self._arguments["bool"] += map(bool, values)
        return self

    def add_data_type_arguments(self, *values: DTypeLike) -> Self:
        """Appends dtype arguments."""
        self._arguments["dtype"] += map(as_dtype, values)
        return self

    def build(self, name: str | None = None, **attributes: Any) -> DynamicCustomOp:
        """Adds the node to its inputs' graph. Attributes may be given by keyword too."""
        declared = {
            field: str(annotation).lower()
            for base in reversed(self._op_class.__mro__)
            for field, annotation in inspect.get_annotations(base).items()
            if field in self._op_class._defaults and field not in attributes
        }
        for kind, given in self._arguments.items():
            values = list(given)
            fields = [field for field, annotation in declared.items() if kind in annotation]
            for position, field in enumerate(fields):
                if values and "tuple" in declared[field]:
                    count = max(1, len(values) - (len(fields) - position - 1))
                    attributes[field], values = tuple(values[:count]), values[count:]
                elif values:
                    attributes[field] = values.pop(0)
            if values:
                raise SameDiffError(
                    f"{self._op_class.op_name} got {len(given)} {kind} arguments, but its {kind} "
                    f"attributes are {fields}."
                )
        return self._op_class.node(*self._inputs, name=name, **attributes)
