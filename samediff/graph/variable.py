"""SDVariable: a value in a graph."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import jax
import numpy as np

from samediff.errors import SameDiffError
from samediff.graph.context import Location, next_serial
from samediff.graph.data import AnyArray, Packed, host_copy, to_device
from samediff.graph.java_names import advice
from samediff.graph.types import FLOATS, DType, DTypeLike, HostArray, Shape, describe_type
from samediff.tables import Table

if TYPE_CHECKING:
    from samediff.graph.op import DynamicCustomOp
    from samediff.samediff import SameDiff

Feeds: TypeAlias = Mapping[Any, Any]
Axes: TypeAlias = int | Iterable[int] | None


class VariableType(enum.Enum):
    """The four kinds of variable."""

    VARIABLE = "variable"
    CONSTANT = "constant"
    PLACEHOLDER = "placeholder"
    ARRAY = "array"


def _operator(name: str, reflected: bool = False) -> Callable[[SDVariable, Any], SDVariable]:
    def apply(self: SDVariable, other: Any) -> SDVariable:
        function: Callable[[Any, Any], SDVariable] = getattr(self.sd.math, name)
        return function(other, self) if reflected else function(self, other)

    return apply


# What NumPy calls for `array + variable` and the like, and the operator that then applies.
_REFLECTED = {
    "add": "__radd__", "subtract": "__rsub__", "multiply": "__rmul__", "divide": "__rtruediv__",
    "floor_divide": "__rfloordiv__", "remainder": "__rmod__", "power": "__rpow__",
    "matmul": "__rmatmul__", "bitwise_and": "__rand__", "bitwise_or": "__ror__",
    "bitwise_xor": "__rxor__", "less": "__gt__", "less_equal": "__ge__", "greater": "__lt__",
    "greater_equal": "__le__", "equal": "__eq__", "not_equal": "__ne__",
}  # fmt: skip


class SDVariable:
    """A value in a graph: a weight, a constant, a placeholder, or the output of an op.

    `name`, `shape`, `dtype` and `kind` are known as soon as it exists. `op` is the node that
    computes it, or None, and `location` the line that made it. Operators build new nodes.
    """

    __slots__ = (
        "__weakref__", "_array", "_frozen", "_index", "_inner", "_is_state", "_known", "_name",
        "_place", "_serial", "_static", "dtype", "kind", "location", "op", "sd", "shape",
    )  # fmt: skip

    def __init__(
        self,
        sd: SameDiff,
        name: str,
        kind: VariableType,
        dtype: DType,
        shape: Shape,
        location: Location,
    ) -> None:
        self.sd, self._name, self.kind = sd, name, kind
        self.dtype, self.shape, self.location = dtype, shape, location
        self.op: DynamicCustomOp | None = None
        self._index = 0  # which of the op's outputs this is
        self._serial = next_serial()
        self._place = self._serial  # for what stands in for a variable, that one's; see `enclose`
        # A partial gathers a value that training keeps spread over several devices.
        self._array: AnyArray | Packed | functools.partial[HostArray] | None = None
        self._frozen = self._is_state = False
        self._inner = False  # depends on the parameters of a loop body
        self._static = kind is VariableType.CONSTANT  # follows from constants and shapes alone
        self._known: HostArray | None = None

    @property
    def name(self) -> str:
        """The name in the graph, scopes included."""
        return self._name

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def trainable(self) -> bool:
        """Whether the optimiser moves it: a float VARIABLE, unless frozen, state or ruled."""
        held_back = self._frozen or self._is_state or self in self.sd._updates
        return self.kind is VariableType.VARIABLE and self.dtype in FLOATS and not held_back

    @property
    def value(self) -> HostArray:
        """A copy of a variable's or constant's array. Assign to it to change a variable."""
        return np.array(self._stored())

    @value.setter
    def value(self, data: Any) -> None:
        self._stored()
        if self.kind is VariableType.CONSTANT:
            raise SameDiffError(f"{self.name!r} is a constant. Call convert_to_variable() first.")
        array = host_copy(data, self.dtype, self.dtype, f"The new value of {self.name!r}")
        if array.shape != self.shape:
            raise SameDiffError(
                f"{self.name!r} has shape {self.shape}, but its new value has shape {array.shape}."
            )
        self._array = array

    def _stored(self) -> AnyArray:
        array = self._array
        if isinstance(array, Packed):
            return array.cut()[self]
        if isinstance(array, functools.partial):
            array = self._array = array()
        if array is None:
            raise SameDiffError(
                f"{self.name!r} is of kind {self.kind.name} and holds no value. Use eval(feeds)."
            )
        return array

    def _on_device(self) -> jax.Array:
        array = self._array
        if isinstance(array, Packed):
            return array.cut()[self]
        if array is None or isinstance(array, (np.ndarray, functools.partial)):
            array = self._array = to_device(self._stored())
        return array

    def rename(self, name: str) -> SDVariable:
        """Gives it a new name in the current scope, and returns it."""
        if self.kind is VariableType.VARIABLE and any(map(self._is_tracked_by, self.sd._names)):
            raise SameDiffError(f"{self.name!r} is a layer's state, and is named by the layer.")
        self.sd._names.add(self, name)
        self.sd._changed()
        return self

    def _is_tracked_by(self, other: SDVariable) -> bool:
        """Batch norm's nodes know their statistics by name."""
        op = other.op
        if op is None:
            return False
        inner = (each.outputs[0] for body in op.bodies.values() for each in body.ops)
        is_own = op.op_name == "track_average" and op.attributes["state"] == self.name
        return is_own or any(map(self._is_tracked_by, inner))

    def convert_to_constant(self) -> SDVariable:
        """Makes a variable a constant, which is never trained and may be folded."""
        if self in self.sd._updates or self in self.sd._given_gradients:
            raise SameDiffError(
                f"{self.name!r} has an update rule or a given gradient. Remove that first, with "
                "sd.update(variable, None) or sd.set_gradients."
            )
        return self._convert(VariableType.CONSTANT)

    def convert_to_variable(self) -> SDVariable:
        """Makes a float constant a trainable variable."""
        if self.dtype not in FLOATS:
            raise SameDiffError(f"{self.name!r} is {self.dtype}; only floats can be trained.")
        return self._convert(VariableType.VARIABLE)

    def _convert(self, kind: VariableType) -> SDVariable:
        self._array = self._stored()
        self.kind, self._static, self._known = kind, kind is VariableType.CONSTANT, None
        self.sd._changed()
        return self

    def eval(self, feeds: Feeds | None = None, *, training: bool = False) -> HostArray:
        """Computes its value. `feeds` are keyed by name or by placeholder."""
        return self.sd._run(feeds, (self,), training)[0]

    def stop_gradient(self) -> SDVariable:
        """The same value, through which no gradient flows."""
        return self.sd.gradient.stop(self)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> SDVariable:
        """The sum over `axis`, or over everything."""
        return self.sd.math.sum(self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> SDVariable:
        """The mean over `axis`, or over everything."""
        return self.sd.math.mean(self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> SDVariable:
        """The maximum over `axis`, or over everything."""
        return self.sd.math.max(self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> SDVariable:
        """The minimum over `axis`, or over everything."""
        return self.sd.math.min(self, axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> SDVariable:
        """The index of the first maximum along `axis`, or in the flattened value."""
        return self.sd.math.argmax(self, axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> SDVariable:
        """The index of the first minimum along `axis`, or in the flattened value."""
        return self.sd.math.argmin(self, axis, keepdims)

    def reshape(self, *shape: Any) -> SDVariable:
        """The same elements in a new shape, given as one argument or dim by dim."""
        return self.sd.array.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> SDVariable:
        """The axes in the given order, or reversed."""
        whole = len(axes) == 1 and not isinstance(axes[0], int)
        return self.sd.array.transpose(self, axes[0] if whole else axes or None)

    @property
    def T(self) -> SDVariable:
        """The axes reversed."""
        return self.transpose()

    def astype(self, dtype: DTypeLike) -> SDVariable:
        """The value cast to `dtype`."""
        return self.sd.array.astype(self, dtype)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __and__(self, other: Any) -> SDVariable:
        return self.sd.bitwise.bitwise_and(self, other)

    def __or__(self, other: Any) -> SDVariable:
        return self.sd.bitwise.bitwise_or(self, other)

    def __xor__(self, other: Any) -> SDVariable:
        return self.sd.bitwise.bitwise_xor(self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> SDVariable:
        return self.sd.bitwise.invert(self)

    def __matmul__(self, other: Any) -> SDVariable:
        return self.sd.linalg.matmul(self, other)

    def __rmatmul__(self, other: Any) -> SDVariable:
        return self.sd.linalg.matmul(other, self)

    def __neg__(self) -> SDVariable:
        return self.sd.math.negative(self)

    def __pos__(self) -> SDVariable:
        return self.sd.array.identity(self)

    def __abs__(self) -> SDVariable:
        return self.sd.math.abs(self)

    def __getitem__(self, index: Any) -> SDVariable:
        return self.sd.array.index(self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise SameDiffError(f"{self.name!r} cannot be changed in place. Use sd.array.where.")

    def __iter__(self) -> Iterator[SDVariable]:
        if not self.shape or not isinstance(self.shape[0], int):
            raise SameDiffError(f"Cannot iterate over {self}: it has no known length. Use sd.scan.")
        return (self[i] for i in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        raise SameDiffError(
            f"{self.name!r} has no value while the graph is built, so Python cannot branch on it. "
            "Use sd.cond or sd.array.where, and & | ~ in place of and, or, not."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        is_plain_call = method == "__call__" and not kwargs
        if is_plain_call and ufunc.__name__ in _REFLECTED and inputs[1] is self:
            return getattr(self, _REFLECTED[ufunc.__name__])(inputs[0])
        raise SameDiffError(
            f"NumPy cannot apply {ufunc.__name__} to {self.name!r}, a graph variable. Use the op "
            "in sd.math, or eval(feeds) for its value."
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SameDiffError(
            f"{self.name!r} is a graph variable, not an array. Use the ops in sd.math and "
            "sd.array on it (sd.array.stack joins several), or eval(feeds) for its value."
        )

    if not TYPE_CHECKING:  # type checkers would accept any name

        def __getattr__(self, name):
            hint = "" if name.startswith("_") else advice(name, ["sdvariable"], dir(SDVariable))
            raise AttributeError(f"SDVariable has no {name!r}. {hint}".strip())

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy or a pickle is the variable of this name in the graph's."""
        if not self.sd._names.lists(self) or self._inner:
            raise SameDiffError(
                f"{self} is inside a loop or from before an edit, so it cannot be copied."
            )
        return operator.getitem, (self.sd, self.name)

    def __str__(self) -> str:
        return f"{self.name!r} {describe_type(self.dtype, self.shape)}"

    def __repr__(self) -> str:
        return f"<SDVariable {self}, {self.op.op_name if self.op else self.kind.value}>"

    def _repr_html_(self) -> str:
        row = (
            self.name,
            self.kind.name,
            describe_type(self.dtype, self.shape),
            self.op.op_name if self.op else "",
        )
        return Table(("Name", "Kind", "Type", "Op"), [row])._repr_html_()
