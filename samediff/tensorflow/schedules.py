"""Finds what some of a function's results need: its nodes, its inputs, and its assertions."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from samediff.errors import SameDiffError
from samediff.graph.context import DEEPEST_NESTING
from samediff.tensorflow.graphs import BRANCHES, LOOPS, Function, Operation, in_order

Places = frozenset[int]

# These run for their effect, though nothing reads them. All but the first are then refused.
_HAS_AN_EFFECT = re.compile(
    r"Assert|Assign\w*|(Resource)?(Sparse)?Apply\w+|Resource(Scatter|Strided)\w+"
    r"|Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)|LookupTable(Insert|Remove)\w*"
)


@dataclass(frozen=True)
class Visit:
    """A node, with which of its outputs are read and which of its inputs that takes.

    One that is not built only passes on the assertions that it runs after.
    """

    node: Operation
    is_built: bool
    outputs: Places
    inputs: Places


@dataclass(frozen=True)
class Schedule:
    """The steps of one call in order, and the places of the inputs that they read."""

    steps: list[Visit]
    inputs: Places
    has_effects: bool


class Schedules:
    """Remembers each schedule, since loops ask again and again."""

    def __init__(self) -> None:
        self._known: dict[tuple[Function, Places], Schedule] = {}
        self._callers: list[Function] = []

    def of(self, function: Function, wanted: Collection[int]) -> Schedule:
        """For the outputs at these places."""
        if (key := (function, frozenset(wanted))) not in self._known:
            if function in self._callers or len(self._callers) > DEEPEST_NESTING:
                raise SameDiffError(
                    f"A function calls itself, or calls nest more than {DEEPEST_NESTING} deep. "
                    "Write a loop instead."
                )
            if max(wanted, default=-1) >= len(function.outputs):
                raise SameDiffError(
                    "A function lacks a result that is read. Export the model again."
                )
            self._callers.append(function)
            self._known[key] = self._made(function, wanted)
            self._callers.pop()
        return self._known[key]

    def carried(self, cond: Function, body: Function, wanted: Collection[int]) -> Places:
        """The values of a loop that the wanted ones, or its end, depend on."""
        live = self.of(cond, [0]).inputs.union(wanted)
        while not (needed := self.of(body, live).inputs) <= live:
            live |= needed
        return live

    def calls(self, node: Operation, outputs: Places) -> Iterator[tuple[Function, Collection[int]]]:
        """The functions that a node runs, each with the results that it needs of them."""
        if node.op in LOOPS and node.functions.keys() == {"cond", "body"}:
            (cond,), (body,) = node.functions["cond"], node.functions["body"]
            yield from ((cond, [0]), (body, self.carried(cond, body, outputs)))
        else:
            yield from ((each, outputs) for group in node.functions.values() for each in group)

    def _made(self, function: Function, wanted: Collection[int]) -> Schedule:
        results = [function.outputs[i] for i in sorted(wanted)]
        roots = [*(port.node for port in results), *function.controls]
        order = in_order(function.nodes, roots, {port.node for port in function.inputs})
        acting = set(filter(self._has_effects, order))
        after_effects: set[str] = set()
        for node in order:
            if node in acting or not after_effects.isdisjoint(_earlier(node)):
                after_effects.add(node.name)

        read: dict[str, set[int]] = defaultdict(set)
        for port in results:
            read[port.node].add(port.place)
        awaited, steps = after_effects.intersection(roots), []
        for node in (each for each in reversed(order) if each.name in read or each.name in awaited):
            outputs = frozenset(read.get(node.name, ()))
            is_built = bool(outputs) or node in acting
            inputs = self._inputs(node, outputs) if is_built else frozenset()
            steps.append(Visit(node, is_built, outputs, inputs))
            for i in inputs:
                read[node.inputs[i].node].add(node.inputs[i].place)
            awaited |= after_effects.intersection(_earlier(node))
        used = (i for i, x in enumerate(function.inputs) if x.place in read.get(x.node, ()))
        return Schedule(steps[::-1], frozenset(used), bool(acting))

    def _has_effects(self, node: Operation) -> bool:
        called = (each for group in node.functions.values() for each in group)
        is_own = _HAS_AN_EFFECT.fullmatch(node.op)
        return bool(is_own) or any(self.of(each, ()).has_effects for each in called)

    def _inputs(self, node: Operation, outputs: Places) -> Places:
        everything = frozenset(range(len(node.inputs)))
        if node.op == "Assert":  # the rest are for its message
            return everything & {0}
        if node.op == "IdentityN":
            return everything & outputs
        if not node.functions:
            return everything
        first = int(node.op in BRANCHES)
        needed = {*range(first), *(outputs if node.op in LOOPS else ())}
        for function, wanted in self.calls(node, outputs):
            needed.update(first + i for i in self.of(function, wanted).inputs)
        return everything & needed


def _earlier(node: Operation) -> list[str]:
    return [*(port.node for port in node.inputs), *node.controls]
