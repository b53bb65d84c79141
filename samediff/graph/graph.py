"""Graph: the owner of names, leaves and random state."""

from __future__ import annotations

import functools
import itertools
import sys
import typing
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph.context import TOO_DEEP, building, next_serial, user_location
from samediff.graph.data import host_copy
from samediff.graph.derivatives import Differentiation
from samediff.graph.interface import Interface
from samediff.graph.java_names import advice
from samediff.graph.names import GENERATED, NameTable
from samediff.graph.registry import call
from samediff.graph.traversal import sorted_variables
from samediff.graph.types import (
    FLOATS,
    INT32,
    UINT32,
    Dim,
    DType,
    DTypeLike,
    HostArray,
    Shape,
    as_dtype,
    as_int,
    as_shape,
    named_after,
)
from samediff.graph.variable import SDVariable, VariableType

if TYPE_CHECKING:
    from samediff.samediff import SameDiff

P = ParamSpec("P")
R = TypeVar("R")

ENTROPY_NAME, STEP_NAME = "#entropy", "#step"


class Graph:
    """The part of SameDiff that ops build on."""

    def __init__(self, seed: int = 0, dtype: DTypeLike = "float32") -> None:
        self.seed = as_int(seed, "The seed", 0)
        self.dtype = as_dtype(dtype)
        if self.dtype not in FLOATS:
            raise SameDiffError(f"A graph's default dtype must be a float type, not {self.dtype}.")
        self._names = NameTable()
        # Stands for which variables are frozen, in the keys of programs that depend on that.
        self._freezing: Hashable = None
        self._interface = Interface()
        # For a variable, its value after a training step, and the gradient that training is to use.
        self._updates: dict[SDVariable, SDVariable] = {}
        self._given_gradients: dict[SDVariable, SDVariable] = {}
        self._ruling: Hashable = None  # stands for both in keys, as `_freezing` does
        self._derivatives: list[Differentiation] = []
        self._pins: Mapping[str, DType] = {}  # only an engine's own graph has any
        self._draws = 0  # random nodes made so far; each takes its own stream
        self._new_family = itertools.count().__next__
        self._next_evaluation = itertools.count().__next__
        # Fed by the runtime with fresh bits for each evaluation; all random keys derive from it.
        self._entropy = self._leaf(ENTROPY_NAME, VariableType.PLACEHOLDER, UINT32, (2,))
        # The training steps so far. It is not listed, since it is no weight to save or restore.
        self._step = self._leaf(STEP_NAME, VariableType.VARIABLE, INT32, ())
        self._step._array = np.zeros((), INT32)

    def placeholder(
        self, name: str, shape: Iterable[Dim] | int, dtype: DTypeLike | None = None
    ) -> SDVariable:
        """An input. Each dim is a size, a name, or None; dims of the same name must agree."""
        dtype = self.dtype if dtype is None else as_dtype(dtype)
        variable = self._leaf(name, VariableType.PLACEHOLDER, dtype, as_shape(shape))
        self._names.add(variable, name)
        variable.shape = named_after(variable.name, variable.shape)
        return variable

    def constant(
        self, value: Any, name: str | None = None, dtype: DTypeLike | None = None
    ) -> SDVariable:
        """A fixed array, copied now."""
        if isinstance(value, str):
            raise SameDiffError(f"The value comes first: sd.constant(value, name={value!r}).")
        dtype = None if dtype is None else as_dtype(dtype)
        array = host_copy(value, dtype, self.dtype, "A constant")
        return self._holding(array, VariableType.CONSTANT, name)

    def name_scope(self, name: str, reuse: bool = False) -> AbstractContextManager[None]:
        """A `with` block whose names start with `name/`.

        With `reuse`, asking for a variable that exists gives that variable, so layers share it.
        Unnamed layers are shared too, in the order in which they were made.
        """
        return self._names.scope(name, reuse)

    def variables(self, kind: VariableType | None = None) -> list[SDVariable]:
        """The graph's variables of one kind, or of all kinds, in the order they were made."""
        if kind is not None and not isinstance(kind, VariableType):
            raise SameDiffError(
                f"kind is a VariableType, like VariableType.VARIABLE, not {kind!r}."
            )
        return [v for v in self._names if not v._inner and kind in (None, v.kind)]

    def __getitem__(self, name: str | SDVariable) -> SDVariable:
        if not isinstance(name, SDVariable):
            if not isinstance(name, str):
                raise SameDiffError(f"Expected a variable or its name, but got {name!r}.")
            return self._names.find(name)
        if name.sd is not self:
            raise SameDiffError(f"{name} belongs to another SameDiff; graphs do not mix.")
        return name

    def __contains__(self, name: str) -> bool:
        return name in self._names.by_name

    def _leaf(self, name: str, kind: VariableType, dtype: DType, shape: Shape) -> SDVariable:
        return SDVariable(typing.cast("SameDiff", self), name, kind, dtype, shape, user_location())

    def _holding(self, array: HostArray, kind: VariableType, name: str | None) -> SDVariable:
        variable = self._leaf(kind.value, kind, array.dtype, array.shape)
        variable._array = array
        if name is not None:
            self._names.add(variable, name)
        elif building.origin is None:
            self._names.add_unnamed(variable, kind.value)
        return variable

    def _adopt(self, results: Iterable[SDVariable], since: int) -> None:
        """Lists the derived nodes, made after serial number `since`, that `results` need."""
        if building.origin is None:
            for variable in sorted_variables(results, stop=lambda v: v._serial < since):
                unlisted = variable._serial >= since and not self._names.lists(variable)
                if unlisted and (variable.op is None or variable.op.listed):
                    self._names.add_unnamed(variable, variable.name)

    def _peek(self, counter: str) -> int:
        """The number that a counter gives next."""
        number: int = getattr(self, counter)()
        setattr(self, counter, itertools.count(number).__next__)
        return number

    def _changed(self) -> None:
        """Called when a change makes compiled programs stale."""

    def _entropy_for(self, stream: int, count: int) -> HostArray:
        """The bits for evaluation number `count` of a stream, such as the training steps."""
        return np.random.SeedSequence([self.seed, stream, count]).generate_state(2)

    def _build(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls `function` to add to this graph. If it fails, the graph is as it was."""
        mark, draws, outer = self._names.mark(), self._draws, building.sd
        building.sd = typing.cast("SameDiff", self)
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            self._names.roll_back(mark)
            self._draws = draws
            if isinstance(error, RecursionError) and outer is None:
                raise SameDiffError(
                    f"Building went past Python's recursion limit. {TOO_DEEP}"
                ) from None
            raise
        finally:
            building.sd = outer


class Namespace:
    """A module's functions, bound to one graph: `sd.math`, `sd.nn` and the others."""

    def __init__(self, sd: Graph, module: ModuleType) -> None:
        self._sd, self._module = sd, module
        self.__doc__ = module.__doc__
        # Then each call's nodes get a scope of their own, which a picture shows as one box.
        self._groups_nodes = getattr(module, "GROUPS_NODES", False)

    def __dir__(self) -> list[str]:
        return public_functions(self._module)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        function = getattr(self._module, name, None)
        if not isinstance(function, FunctionType):
            raise AttributeError(f"{self!r} has no op {name!r}. {self._advice(name)}")
        sd, names = self._sd, function.__code__.co_varnames[: function.__code__.co_argcount]
        keepdims = names.index("keepdims") if "keepdims" in names else sys.maxsize

        @functools.wraps(function)
        def bound(*args: Any, **kwargs: Any) -> Any:
            start = next_serial()
            if len(args) > keepdims and type(args[keepdims]) is int:
                _warn_of_an_axis(name, args[keepdims])
            is_grouped = self._groups_nodes and building.origin is None
            group = f"{name}{GENERATED}{sd._names.generated}"
            try:
                with sd._names.scope(group) if is_grouped else nullcontext():
                    result = sd._build(function, *args, **kwargs)
            except (TypeError, SameDiffError) as error:
                if _has_a_name_first(function, args):
                    error.add_note(f"No name comes first: {name}(...).rename({args[0]!r}).")
                raise
            if isinstance(result, SDVariable) and building.origin is None:
                # A result of its own, so that renaming it never renames an operand.
                is_listed = result.op is not None and result.op.listed
                if sd[result]._serial < start or not is_listed or is_grouped:
                    result = sd._build(call, "identity", result)
                if is_grouped:
                    sd._names.add_unnamed(result, name)
            return result

        self.__dict__[name] = bound
        return bound

    def _advice(self, name: str) -> str:
        spaces = (each for each in vars(self._sd).values() if isinstance(each, Namespace))
        homes = [f"{space!r}.{name}" for space in spaces if name in dir(space)]
        if homes:
            return f"Use {' or '.join(homes)}."
        return advice(name, [repr(self).replace(".", "")], dir(self))

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SameDiffError(f"{self!r} is not called here. Leave out the (): {self!r}.name(...).")

    def __repr__(self) -> str:
        return f"sd.{self._module.__name__.rpartition('.')[2]}"


def _has_a_name_first(function: FunctionType, args: tuple[Any, ...]) -> bool:
    """SameDiff's ops take their result's name before their operands."""
    takes_text = next(iter(function.__annotations__.values()), None) in (str, "str")
    return not takes_text and [type(each) for each in args[:2]] == [str, SDVariable]


def _warn_of_an_axis(name: str, number: int) -> None:
    """SameDiff's reductions take their axes one by one."""
    message = (
        f"The {number} after the axis of {name} is keepdims, and not an axis. Give several axes as "
        f"one tuple, like (0, 1), or write keepdims={bool(number)}."
    )
    warnings.warn_explicit(message, UserWarning, *user_location())


def public_functions(module: ModuleType) -> list[str]:
    """The names that a namespace offers."""
    members = vars(module).items()
    return sorted(k for k, v in members if isinstance(v, FunctionType) and not k.startswith("_"))
