"""A graph as a reader thinks of it: loops opened up, and no shape arithmetic."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from samediff.graph import DynamicCustomOp, SDVariable, VariableType, known_dims
from samediff.graph.body import BodyOp
from samediff.graph.literal import uniform_value
from samediff.graph.names import GENERATED
from samediff.graph.traversal import sorted_variables
from samediff.graph.types import FLOATS

Mark = Literal["flows", "cut"]

_PASS_THROUGH = {"identity", "check", "track_average"}
_MADE_UP = re.compile(rf"{GENERATED}|^/.*_output_\d+$")  # by this library, or by torch's exporter
_DERIVATIVES = "grad|vjp|jvp|hvp|jacobian|laplacian|per_example|clipped_sum"
_DERIVED = re.compile(rf"(^|/)({_DERIVATIVES}){GENERATED}[^/]*$")


class Frame(NamedTuple):
    """What holds nodes: a name scope, the nodes of gradients, or one body of an `owner`."""

    title: str
    owner: DynamicCustomOp | None = None

    @property
    def is_one_call(self) -> bool:
        """Whether it is the scope that a loss made up for its nodes."""
        return GENERATED in self.title


Path = tuple[Frame, ...]
GRADIENTS = Frame("gradients ∇")


@dataclass(eq=False)
class Link:
    """One input of a node."""

    source: Entry
    value: SDVariable
    position: int | None = None  # among the arguments of the node's op
    is_next: bool = False  # goes back to a carry or a variable, for the next iteration or step
    mark: Mark | None = None


@dataclass(eq=False)
class Entry:
    """A leaf, an op, an output, or a "port" by which a value enters or leaves a body."""

    kind: Literal["placeholder", "variable", "constant", "op", "port", "output"]
    value: SDVariable
    path: Path = ()
    title: str = ""
    links: list[Link] = field(default_factory=list)
    op: DynamicCustomOp | None = None
    stops_gradient: bool = False
    is_gradient_source: bool = False


Sources = dict[SDVariable, Entry | None]  # None for what is not drawn


def is_named(variable: SDVariable) -> bool:
    """Whether somebody chose its name."""
    return not _MADE_UP.search(variable.name) and (variable.op is None or variable.op.listed)


def reach(starts: Iterable[Entry], neighbours: Callable[[Entry], Iterable[Entry]]) -> set[Entry]:
    """`starts` and all that they lead to."""
    stack = list(starts)
    seen = set(stack)
    while stack:
        fresh = set(neighbours(stack.pop())) - seen
        seen |= fresh
        stack += fresh
    return seen


def inputs_of(node: Entry) -> list[Entry]:
    """The nodes that it reads."""
    return [link.source for link in node.links]


class Outline:
    """The `nodes` that `outputs` need, in an order in which they can run.

    `outputs` come with the names to show. Variables in `kept` are drawn even if they are noise.
    Each variable in `updates` is linked to its next value.
    """

    def __init__(
        self,
        outputs: Sequence[tuple[str, SDVariable]],
        kept: Collection[SDVariable],
        updates: Mapping[SDVariable, SDVariable],
    ) -> None:
        self.nodes: list[Entry] = []
        self.sources: Sources = {}
        self._kept = set(kept)
        self._kept.update(value for value in updates.values() if value._static)
        self._walk([*(value for _, value in outputs), *updates.values()], self.sources, (), [])
        for variable, value in updates.items():
            if (target := self.sources.get(variable)) and (source := self.sources[value]):
                target.links.append(Link(source, value, is_next=True))
        ends = []
        for name, value in outputs:
            if (source := self.sources[value]) is not None:
                link = Link(source, value)
                ends.append(
                    self._add(Entry("output", value, (), name, [link])) if value.op else source
                )
        needed = reach([*ends, *filter(None, map(self.sources.get, kept))], inputs_of)
        self.nodes = [node for node in self.nodes if node in needed]
        self._join_weights_and_readers()

    def _add(self, node: Entry) -> Entry:
        self.nodes.append(node)
        return node

    def _walk(
        self, outputs: Sequence[SDVariable], sources: Sources, base: Path, scope: list[str]
    ) -> None:
        """Adds the nodes of a graph or body, which lies at `base` and in the name `scope`."""
        for value in sorted_variables(outputs):
            if value in sources:
                continue
            op, own = value.op, _scope_of(value)
            path = base + tuple(
                map(Frame, own[len(scope) :] if own[: len(scope)] == scope else own)
            )
            if op is not None and _DERIVED.search(value.name):
                path = base if GRADIENTS in base else (*base, GRADIENTS)
            if op is None:
                sources[value] = self._leaf(value, path)
            elif isinstance(op, BodyOp):
                self._open(op, sources, path)
            else:
                sources.update(dict.fromkeys(op.outputs, self._op(op, sources, path)))

    def _leaf(self, value: SDVariable, path: Path) -> Entry | None:
        is_number = value.kind is VariableType.CONSTANT and not value.shape and not is_named(value)
        if (is_number and value not in self._kept) or value is value.sd._entropy:
            return None
        kind: Literal["placeholder", "variable", "constant"] = value.kind.value  # type: ignore[assignment]
        return self._add(Entry(kind, value, () if kind == "placeholder" else path, value.name))

    def _op(self, op: DynamicCustomOp, sources: Sources, path: Path) -> Entry | None:
        value, is_kept = op.outputs[0], not self._kept.isdisjoint(op.outputs)
        is_copy = op.op_name in _PASS_THROUGH or (op.op_name, len(op.args)) == ("concatenate", 1)
        if is_copy and sources[op.args[0]] is not None:
            return sources[op.args[0]]
        if op.op_name == "fold_in":  # a random key, which in a loop follows the iteration
            return None
        sizes = op.static_inputs()
        links = [
            Link(source, arg, i)
            for i, arg in enumerate(op.args)
            if (source := sources[arg]) and not op.reads_only_shapes
            if not (i in sizes and arg._static)
        ]
        is_random = op.op_name.startswith(("random", "sd_random"))
        if not (links or is_kept or is_random or (is_named(value) and value.dtype in FLOATS)):
            return None
        return self._add(Entry("op", value, path, _call(op), links, op))

    def _open(self, op: BodyOp, sources: Sources, path: Path) -> None:
        def links(value: SDVariable, found: Sources, is_next: bool = False) -> list[Link]:
            return [Link(source, value, None, is_next)] if (source := found[value]) else []

        def port(title: str, value: SDVariable, where: Path, inputs: list[Link]) -> Entry:
            return self._add(Entry("port", value, where, title, inputs, op))

        is_loop, inside = bool(op.varying), (*path, Frame(_heading(op), op))
        carries = op.attributes.get("carries", op.varying if op.op_name == "while" else 0)
        steering = [link for x in op.args[: op.leading] for link in links(x, sources)]
        steering = [link for link in steering if not (is_loop and link.value._static)]
        entries = [sources[operand] for operand in op.operands]
        for i, operand in enumerate(op.operands[: op.varying]):
            title = "carry" if i < carries else "slice"
            entries[i] = port(title, operand, inside, links(operand, sources))
        carried = [entry for entry in entries[:carries] if entry is not None]
        results: list[list[Link]] = [[] for _ in op.outputs]
        for name, body in op.bodies.items():
            inner: Sources = dict(zip(body.inputs, entries, strict=True))
            is_branch = len(op.bodies) > 1 and not is_loop
            where = (*inside, Frame(name.replace("_", " "), op)) if is_branch else inside
            self._walk(body.outputs, inner, where, _scope_of(op.outputs[0]))
            if name == "condition":
                steering += links(body.outputs[0], inner)
            else:
                for i, output in enumerate(body.outputs):
                    results[i] += links(output, inner, is_next=i < carries)
        for i, (output, result) in enumerate(zip(op.outputs, results, strict=True)):
            if i < carries:
                carried[i].links += result
            inputs = [Link(carried[i], output)] if i < carries else result
            inputs += [Link(link.source, link.value) for link in steering]
            title = "last" if i < carries else "stack" if is_loop else "result"
            sources[output] = port(title, output, inside, inputs)

    def _join_weights_and_readers(self) -> None:
        """Puts a layer's weights and ops in one place, which renaming and loops pull apart."""
        readers: dict[Entry, list[Entry]] = {}
        for node in self.nodes:
            for source in inputs_of(node):
                if source.kind in ("variable", "constant"):
                    readers.setdefault(source, []).append(node)
        for weight, (reader, *others) in readers.items():
            if reader.kind != "op" or any(other.path != reader.path for other in others):
                continue
            # An imported model has scopes on its nodes, and none on its weights.
            is_stray = not weight.path and not any(f.owner or f == GRADIENTS for f in reader.path)
            if is_stray or reader.path[-1:] == weight.path[-1:]:
                weight.path = reader.path
            elif not others and reader.path == weight.path[: len(reader.path)]:
                reader.path = weight.path
        # Each weight comes just before its first reader, so that they fold together.
        places = {node: 2 * i for i, node in enumerate(self.nodes)}
        places |= {weight: places[first] - 1 for weight, (first, *_) in readers.items()}
        self.nodes.sort(key=places.__getitem__)


def _scope_of(variable: SDVariable) -> list[str]:
    return [part for part in variable.name.split("/")[:-1] if part]


def _call(op: DynamicCustomOp) -> str:
    """The op's name, with any numbers among its arguments: `power(·, 2)`."""
    numbers = [
        _number(arg) if i not in op.static_inputs() else None for i, arg in enumerate(op.args)
    ]
    numbers += [op.attributes["exponent"]] if op.op_name == "integer_power" else []
    if all(number is None for number in numbers):
        return op.op_name
    return f"{op.op_name}({', '.join('·' if n is None else f'{n:.4g}' for n in numbers)})"


def _number(variable: SDVariable) -> float | None:
    if variable.kind is VariableType.CONSTANT and not variable.shape and not is_named(variable):
        return float(variable.value)
    number = uniform_value(variable)
    return None if number is None else float(number)


def _heading(op: BodyOp) -> str:
    if op.op_name != "scan":
        return op.op_name
    trips = known_dims(op.args[0])[0]
    heading = "loop" if trips is None else f"loop × {trips}"
    return f"{heading}, reversed" if op.attributes["reverse"] else heading
