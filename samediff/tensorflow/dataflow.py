"""Turns TensorFlow 1's frames, Switch and Merge into the While and If of TensorFlow 2.

```text
loop:     x → Enter → Merge → Switch → Exit, or → body → NextIteration → Merge
branch:   x → Switch(p) → either side → Merge
```
"""

from collections import defaultdict
from collections.abc import Sequence

from samediff.tensorflow.graphs import Function, Operation, Port, in_order

_Nodes = dict[str, Operation]
# The predicates under which a tensor has a value, each with the side that it is on.
_Sides = frozenset[tuple[Port, int]]
_ARGUMENT = "an argument of a loop"


def with_functions(nodes: _Nodes) -> None:
    """Changes `nodes` in place. An Exit or a Merge stays, as a name for the new node's result."""
    readers = defaultdict(list)
    frames = defaultdict(list)
    for node in nodes.values():
        for port in node.inputs:
            readers[port.node].append(node)
        if node.op == "Enter" and "frame_name" in node.attributes:
            frames[node.attributes["frame_name"].s].append(node)
    for enters in frames.values():
        _make_loop(nodes, enters, readers)
    if any(node.op == "Merge" for node in nodes.values()):
        _make_branches(nodes)


def _make_loop(
    nodes: _Nodes, enters: Sequence[Operation], readers: dict[str, list[Operation]]
) -> None:
    def is_op(port: Port, op: str) -> bool:
        return port.node in original and original[port.node].op == op

    original = dict(nodes)
    carries = {
        merge: enter
        for enter in enters
        for merge in readers[enter.name]
        if merge.op == "Merge" and any(is_op(x, "NextIteration") for x in merge.inputs)
    }
    switches = {
        switch: place
        for place, merge in enumerate(carries)
        for switch in readers[merge.name]
        if switch.op == "Switch" and is_op(switch.inputs[-1], "LoopCond")
    }
    if not switches:
        return
    name = next(iter(switches)).inputs[-1].node
    fixed = [enter for enter in enters if enter not in carries.values()]
    arguments = [Port(node.name) for node in (*carries, *fixed)]
    following = [nodes[x.node] for m in carries for x in m.inputs if is_op(x, "NextIteration")]
    results = [*(Port(node.name) for node in following), *arguments[len(carries) :]]
    entering = [*carries.values(), *fixed]
    for node in (*following, nodes[name]):
        nodes[node.name] = Operation(node.name, "Identity", node.inputs, node.controls)
    loop = f"{name} (loop)"
    nodes[loop] = Operation(
        loop,
        "While",
        [x for enter in entering for x in enter.inputs],
        [each for enter in entering for each in enter.controls],
        functions={
            "cond": [Function(nodes, arguments, [Port(name)])],
            "body": [Function(nodes, arguments, results)],
        },
    )
    nodes.update((node.name, Operation(node.name, _ARGUMENT)) for node in (*carries, *enters))
    for switch, place in switches.items():
        nodes[switch.name] = Operation(switch.name, "IdentityN", [arguments[place]] * 2)
        for node in (each for each in readers[switch.name] if each.op == "Exit"):
            nodes[node.name] = Operation(node.name, "Identity", [Port(loop, place)])


def _make_branches(nodes: _Nodes) -> None:
    whole, order = Function(nodes), in_order(nodes, list(nodes))
    sides: dict[str, _Sides] = {}

    def predicate_of(switch: Operation) -> Port:
        """A nested branch's predicate comes through the outer one's Switch, which stays."""
        return whole.source(switch.inputs[-1])

    def sides_of(port: Port) -> _Sides:
        node = nodes[port.node]
        own = [(predicate_of(node), port.place)] if node.op == "Switch" else []
        return sides[port.node].union(own)

    # The merges of one branch share their predicate and their scope.
    groups: dict[tuple[Port, str], list[tuple[Operation, Port, Port]]] = {}
    for node in order:
        given = [*map(sides_of, node.inputs), *(sides[name] for name in node.controls)]
        sides[node.name] = frozenset().union(*given)
        if node.op == "Merge" and len(node.inputs) == 2:
            a, b = given[:2]
            sides[node.name] = a & b
            deciding = [(p, side) for p, side in a - b if (p, 1 - side) in b - a]
            if len(deciding) == 1 and len(a ^ b) == 2:
                (predicate, side), scope = deciding[0], node.name.rpartition("/")[0]
                if_false, if_true = node.inputs[::-1] if side else node.inputs
                groups.setdefault((predicate, scope), []).append((node, if_true, if_false))

    for (predicate, _), merges in groups.items():
        names, *results = zip(*merges, strict=True)
        name = f"{names[0].name} (branch)"
        sides[name] = sides[names[0].name]
        arguments, controls = _edge(nodes, [*results[0], *results[1]], predicate, sides)
        passed = [
            nodes[x.node].inputs[0]
            if nodes[x.node].op == "Switch" and predicate_of(nodes[x.node]) == predicate
            else x
            for x in arguments
        ]
        functions = {
            key: [Function(nodes, arguments, side, [x.node for x in side])]
            for key, side in zip(("then_branch", "else_branch"), results, strict=True)
        }
        nodes[name] = Operation(name, "If", [predicate, *passed], controls, functions=functions)
        for place, merge in enumerate(names):
            nodes[merge.name] = Operation(merge.name, "Identity", [Port(name, place)])


def _edge(
    nodes: _Nodes, results: Sequence[Port], predicate: Port, sides: dict[str, _Sides]
) -> tuple[list[Port], list[str]]:
    """The tensors that enter a branch, and the nodes outside that it runs after."""

    def is_inside(name: str) -> bool:
        return not sides[name].isdisjoint([(predicate, 0), (predicate, 1)])

    entering: dict[Port, None] = {}
    controls, seen, stack = [], set(), list(results)
    while stack:
        if not is_inside((port := stack.pop()).node):
            entering[port] = None
        elif port.node not in seen:
            seen.add(port.node)
            node = nodes[port.node]
            stack += [*node.inputs, *(Port(name) for name in node.controls if is_inside(name))]
            controls += [name for name in node.controls if not is_inside(name)]
    return list(entering), controls
