"""A GraphDef's nodes and functions, in one form."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samediff.errors import SameDiffError

CALLS = "PartitionedCall", "StatefulPartitionedCall"
LOOPS = "While", "StatelessWhile"
BRANCHES = "If", "StatelessIf", "Case", "StatelessCase"
_DAMAGED = "The graph is damaged; export it again."


class Port(NamedTuple):
    """A node's output. Inside a function, `place` counts within the `group` of that name."""

    node: str
    place: int = 0
    group: str = ""

    def __str__(self) -> str:
        return f"{self.node}:{self.place}" if self.place else self.node


@dataclass(frozen=True, eq=False)
class Operation:
    """A node. It runs after its `controls`, and its attributes are still protobuf messages.

    `functions` are those that a call, a loop or a branch runs, by attribute.
    """

    name: str
    op: str
    inputs: Sequence[Port] = ()
    controls: Sequence[str] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    functions: Mapping[str, Sequence[Function]] = field(default_factory=dict)


@dataclass(eq=False)
class Function:
    """The part of `nodes` that lies between `inputs` and `outputs`. A call also runs `controls`."""

    nodes: dict[str, Operation]
    inputs: Sequence[Port] = ()
    outputs: Sequence[Port] = ()
    controls: Sequence[str] = ()

    def source(self, port: Port) -> Port:
        """What a tensor is, behind any identities."""
        for _ in self.nodes:
            node = self.nodes.get(port.node)
            if node is None or node.op not in ("Identity", "IdentityN") or port in self.inputs:
                break
            if port.place >= len(node.inputs):
                break
            port = node.inputs[port.place]
        return port


def port_of(text: str) -> Port:
    """From "node", "node:1" or "node:group:1"."""
    name, *rest = text.split(":")
    if len(rest) > 2 or (rest and not rest[-1].isdecimal()):
        raise SameDiffError(f"{text!r} is not the name of a tensor, as 'node' and 'node:1' are.")
    return Port(name, int(rest[-1]) if rest else 0, "".join(rest[:-1]))


def read_graph(graph: Any) -> dict[str, Operation]:
    """The main graph's nodes, each with the functions that it runs."""
    library = {each.signature.name: Function({}) for each in graph.library.function}
    for each in graph.library.function:
        function, signature = library[each.signature.name], each.signature
        # An argument may have the name of a node.
        arguments = {x.name: Port(f"{x.name} (argument)") for x in signature.input_arg}
        function.nodes.update(_operations(each.node_def, library, arguments))
        function.inputs, function.controls = [*arguments.values()], [*each.control_ret.values()]
        results = (each.ret.get(y.name, "") for y in signature.output_arg)
        function.outputs = [arguments.get(text) or port_of(text) for text in results]
    return _operations(graph.node, library, {})


def _operations(
    nodes: Sequence[Any], library: Mapping[str, Function], arguments: Mapping[str, Port]
) -> dict[str, Operation]:
    def function(name: str) -> Function:
        if name not in library:
            raise SameDiffError(f"The function {name!r} is called, but is missing. {_DAMAGED}")
        return library[name]

    found, names = {}, {node.name for node in nodes}
    for node in nodes:
        op, attributes, functions = node.op, dict(node.attr), {}
        if op in library:
            op, attributes, functions = CALLS[0], {}, {"f": [library[op]]}
        elif op in (*CALLS, *LOOPS, *BRANCHES):
            for name, value in node.attr.items():
                if called := [value.func] if value.HasField("func") else value.list.func:
                    functions[name] = [function(each.name) for each in called]
                    del attributes[name]
        inputs = [arguments.get(x) or port_of(x) for x in node.input if not x.startswith("^")]
        after = (x[1:] for x in node.input if x.startswith("^"))
        controls = [name for name in after if name in names]
        found[node.name] = Operation(node.name, op, inputs, controls, attributes, functions)
    if len(found) < len(nodes):
        raise SameDiffError(f"Two nodes have one name. {_DAMAGED}")
    return found


def in_order(
    nodes: Mapping[str, Operation], roots: Iterable[str], ends: Collection[str] = ()
) -> list[Operation]:
    """The nodes that `roots` run after, and those, each after its own. The `ends` are left out."""
    done: dict[str, Operation] = {}
    opened, stack = set(), [(name, False) for name in reversed(list(roots))]
    while stack:
        name, is_ready = stack.pop()
        if is_ready:
            done[name] = nodes[name]
        elif name not in done and name not in ends:
            if name not in nodes or name in opened:
                cause = "needs its own result" if name in nodes else "is read, but is missing"
                raise SameDiffError(f"The node {name!r} {cause}. {_DAMAGED}")
            opened.add(name)
            earlier = [*(port.node for port in nodes[name].inputs), *nodes[name].controls]
            stack += [(name, True), *((each, False) for each in reversed(earlier))]
    return list(done.values())
