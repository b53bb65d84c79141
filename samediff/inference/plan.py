"""What an engine is made from, and what its file holds: a graph, weights and settings."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from samediff.compiler import CompilerOptions
from samediff.compiler.data_sizes import is_bulky
from samediff.compiler.program import Program, Signature
from samediff.compiler.quantized.freezing import with_stored_weights
from samediff.compiler.recipes import cleaned_up
from samediff.compiler.target import Target
from samediff.errors import SameDiffError, choice, suggest
from samediff.graph import DType, DTypeLike, SDVariable, VariableType
from samediff.graph.copying import copy_into
from samediff.graph.pins import is_pinned_by
from samediff.graph.rewrite import Variables, rewrite
from samediff.graph.traversal import leaves, nested_ops
from samediff.graph.types import HostArray, as_dtype, as_int, may_equal
from samediff.inference.profiles import Inputs, InputSizes, with_minus_one
from samediff.ops.namespaces import OpGraph
from samediff.storage.graphs import decode, encode

PRECISIONS = ("float32", "float16", "bfloat16")


class Binding(NamedTuple):
    """An input or output of an engine. Inputs come first, and -1 is a dim that varies."""

    name: str
    position: int
    is_input: bool
    dtype: DType
    shape: tuple[int, ...]
    is_shape_input: bool


@dataclass(frozen=True)
class Settings:
    """The arguments of `SameDiff.build_engine`, as plain data."""

    outputs: Sequence[str]
    profiles: Sequence[Mapping[Any, Any]] | None = None
    precision: str = "float32"
    layer_precisions: Mapping[str, str] = field(default_factory=dict)
    shapes: Sequence[Mapping[Any, Any]] = ()
    batch_dim: str | None = None
    refittable: bool = False
    exclusive_profiles: bool = False
    checks: bool = True
    tf32: bool = True
    disabled_passes: Sequence[str] = ()
    tune_xla: bool = True
    cache_size: int = 64
    unread_inputs: Sequence[str] = ()  # the graph's other placeholders, whose feeds are ignored
    padded_dims: Sequence[str] | Mapping[str, Sequence[int] | None] = ()
    updates: Mapping[str, str] = field(default_factory=dict)
    merge_requests: bool = False

    def new_graph(self, seed: int, dtype: DTypeLike) -> OpGraph:
        """An empty graph for an engine with these settings."""
        graph = OpGraph(seed, dtype)
        graph._pins = {
            name: as_dtype(choice("precision", pin, PRECISIONS))
            for name, pin in self.layer_precisions.items()
        }
        return graph


class Plan:
    """A graph of the engine's own, with nothing in it that depends on shapes or on a device."""

    def __init__(
        self,
        outputs: Variables,
        declared: Variables,
        settings: Settings,
        updates: Mapping[SDVariable, SDVariable] = {},
    ) -> None:
        self.settings, self.graph, self.outputs = settings, outputs[0].sd, outputs
        self._declared, self._updates = declared, updates
        # A variable that is state is an input too, but no binding.
        hidden = {
            x: self.graph._leaf(x.name, VariableType.PLACEHOLDER, x.dtype, x.shape)
            for x in updates
            if x.kind is VariableType.VARIABLE
        }
        self.states = {x.name: updates[x] for x in (*declared, *hidden) if x in updates}
        self.required = dict.fromkeys(x.name for x in declared if x not in updates).keys()
        computed = [*outputs, *self.states.values()]
        program = Program.of(rewrite(computed, replace=hidden) if hidden else computed, False)
        self.padded_dims = _padded_dims(settings)
        self.signature = Signature(program, [*declared, *hidden.values()], self._is_data)
        self.inputs, self.target = Inputs(self.signature, settings.unread_inputs), Target.local()
        self.options = CompilerOptions(
            settings.tf32, settings.disabled_passes, settings.tune_xla, settings.cache_size
        )
        self.precision = as_dtype(choice("precision", settings.precision, PRECISIONS))
        given = settings.profiles
        if given is not None and (not isinstance(given, list | tuple) or not given):
            raise SameDiffError(
                "profiles is a list of at least one dict: [{'x': (min, opt, max)}]."
            )
        # An empty profile accepts every shape.
        self.profiles = [{}] if given is None else [self.inputs.profile(each) for each in given]
        if not isinstance(settings.shapes, list | tuple):
            raise SameDiffError("shapes is a list of dicts: [{'x': (1, 3)}, {'x': (8, 3)}].")
        self.shapes = [self.inputs.input_sizes(each) for each in settings.shapes]
        self.shapes_by_profile = [(n, s) for s in self.shapes for n in self._profiles_holding(s)]
        for name in self.states.keys() & self.inputs.dynamic:
            if name in self.inputs.shape_inputs:
                raise SameDiffError(f"The value of {name!r} decides shapes, so it cannot be state.")
            if given is None:
                raise SameDiffError(
                    f"The state {name!r} needs profiles, which say how it may grow."
                )
        held = leaves([*computed, *hidden])
        self.weights = {x.name: x for x in held if x.kind is VariableType.VARIABLE}
        named = [
            *((x.name, x) for x in declared),
            *zip(settings.outputs, self.outputs, strict=True),
        ]
        self.bindings = tuple(
            Binding(
                name,
                i,
                i < len(declared),
                x.dtype,
                with_minus_one(x.shape),
                i < len(declared) and name in self.inputs.shape_inputs,
            )
            for i, (name, x) in enumerate(named)
        )

    @classmethod
    def of(
        cls, outputs: Variables, settings: Settings, updates: Mapping[SDVariable, SDVariable] = {}
    ) -> Self:
        """A snapshot of `outputs` in inference mode."""
        sd = outputs[0].sd
        for x, y in updates.items():
            _check_update(x, y)
        computed = [*outputs, *updates.values()]
        copies = copy_into(settings.new_graph(sd.seed, sd.dtype), [*computed, *updates])
        program = Program.of([copies[y] for y in computed], training=False)
        nodes = {op.name for op in nested_ops(program.outputs)}
        for name in settings.layer_precisions:
            if not any(is_pinned_by(name, node) for node in nodes):
                raise SameDiffError(
                    f"The engine has no node or scope {name!r} to pin. {suggest(name, nodes)}"
                )
        program = cleaned_up(program, settings.disabled_passes)
        states, inputs = [copies[x] for x in updates], sd.variables(VariableType.PLACEHOLDER)
        needed = {*program.leaves().values(), *states}
        computed = list(rewrite(program.outputs, replace=program.sources))
        if not settings.refittable:
            computed = list(
                with_stored_weights(computed, lambda x: np.asarray(x._stored()), {*states})
            )
        names = {x.name: y.name for x, y in updates.items()}
        unread = [x.name for x in inputs if copies.get(x) not in needed]
        return cls(
            computed[: len(outputs)],
            [copies[x] for x in inputs if copies.get(x) in needed],
            dataclasses.replace(settings, unread_inputs=unread, updates=names),
            dict(zip(states, computed[len(outputs) :], strict=True)),
        )

    @classmethod
    def decode(cls, document: dict[str, Any], tensors: Mapping[str, HostArray]) -> Self:
        """Undoes `encoded`."""
        settings = Settings(**document["settings"])
        graph = settings.new_graph(document["seed"], document["dtype"])
        variables, count = decode(graph, document["graph"], tensors), len(settings.outputs)
        end = len(variables) - 2 * len(settings.updates)
        updates = dict(zip(variables[end::2], variables[end + 1 :: 2], strict=True))
        return cls(variables[:count], variables[count:end], settings, updates)

    def profile_index(self, index: int) -> int:
        """`index`, if there is such a profile."""
        index, last = as_int(index, "A profile's index"), len(self.profiles) - 1
        if not 0 <= index <= last:
            raise SameDiffError(
                f"There is no profile {index}; the engine has profiles 0 to {last}."
            )
        return index

    def _is_data(self, x: SDVariable) -> bool:
        """An input that decides a size is a shape input, unless it is plainly not meant as one."""
        if x.name in self.states or self.padded_dims.keys() & {*x.shape}:
            return True
        profiles = (
            self.settings.profiles if isinstance(self.settings.profiles, list | tuple) else []
        )
        ranges = [each.get(x, each.get(x.name)) for each in profiles if isinstance(each, Mapping)]
        return x.ndim > 1 and is_bulky(x) and all(_holds_shapes(each, x.ndim) for each in ranges)

    def _profiles_holding(self, input_sizes: InputSizes) -> list[int]:
        found = []
        for number, profile in enumerate(self.profiles):
            with contextlib.suppress(SameDiffError):
                self.inputs.check(profile, number, input_sizes)
                found.append(number)
        if not found:
            raise SameDiffError(
                f"The shapes {input_sizes} are in no profile. Drop them, or widen one."
            )
        return found

    def encoded(self) -> tuple[dict[str, Any], Mapping[str, HostArray]]:
        """The contents of the engine's file."""
        profiles = None if self.settings.profiles is None else self.profiles
        settings = dataclasses.replace(self.settings, profiles=profiles, shapes=self.shapes)
        updates = (each for pair in self._updates.items() for each in pair)
        graph, tensors = encode([*self.outputs, *self._declared, *updates])
        listed = {k: v for k, v in self.padded_dims.items() if k != settings.batch_dim or v}
        return {
            "settings": vars(settings) | {"padded_dims": listed},
            "seed": self.graph.seed,
            "dtype": self.graph.dtype.name,
            "graph": graph,
        }, tensors


def _padded_dims(settings: Settings) -> dict[str, list[int] | None]:
    """Each padded dim, the batch's first, with the sizes that were listed for it."""
    given = (
        [settings.padded_dims] if isinstance(settings.padded_dims, str) else settings.padded_dims
    )
    usage = "padded_dims is a list of dims' names, or a dict such as {'time': [32, 128]}"
    if not isinstance(given, Mapping | list | tuple):
        raise SameDiffError(f"{usage}, not {given!r}.")
    found: dict[str, list[int] | None] = {}
    for name in (*([] if settings.batch_dim is None else [settings.batch_dim]), *given):
        if not isinstance(name, str):
            raise SameDiffError(f"No input has a dim named {name!r}; {usage}.")
        sizes = given.get(name) if isinstance(given, Mapping) else None
        if sizes is not None and (isinstance(sizes, str) or not isinstance(sizes, Iterable)):
            raise SameDiffError(f"{usage}, but it gives {name!r} {sizes!r}.")
        found[name] = (
            None if sizes is None else [as_int(n, f"A size of {name!r}", 1) for n in sizes]
        )
    return found


def _holds_shapes(bounds: Any, rank: int) -> bool:
    """Whether a profile's entry, if there is one, has shapes of this rank, and not values."""
    if not isinstance(bounds, Sequence):
        return True
    return all(np.array(bound, object).shape == (rank,) for bound in bounds)


def _check_update(x: SDVariable, y: SDVariable) -> None:
    if x.kind not in (VariableType.VARIABLE, VariableType.PLACEHOLDER):
        raise SameDiffError(
            f"{x} cannot be state: the keys of updates are variables or placeholders."
        )
    may_grow = tuple(dim if isinstance(dim, int) else None for dim in x.shape)
    if x.dtype != y.dtype or not may_equal(may_grow, y.shape):
        raise SameDiffError(f"The state {x} cannot take the value {y}. Cast or reshape that.")
