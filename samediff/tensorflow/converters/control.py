"""Calls, branches, assertions, and the ops that pass a value on."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from samediff.graph import SDVariable, cast, known_value, literal
from samediff.graph.context import in_branches
from samediff.graph.types import BOOL
from samediff.importing.values import scalar
from samediff.ops import array, gradient, math
from samediff.ops.checks import checked
from samediff.ops.control.cond import Cond
from samediff.tensorflow.calls import Callee, Outcome
from samediff.tensorflow.lists import TensorList
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable


@converter("Identity", "Snapshot", "DeepCopy", "GuaranteeConst")
def identity(node: Node, x: Any) -> Any:
    return x


@converter("IdentityN")
def identities(node: Node, *inputs: Any) -> list[Any]:
    return list(inputs)


@converter("ReadVariableOp")
def read_variable(node: Node, variable: V, *, dtype: Any) -> V:
    return variable


@converter("StopGradient")
def stop_gradient(node: Node, x: Any) -> Any:
    return gradient.stop(x) if isinstance(x, V) else x


@converter("PreventGradient")
def prevent_gradient(node: Node, x: V, *, message: str = "") -> V:
    return gradient.barrier(x, message)


@converter("CheckNumerics", "CheckNumericsV2")
def check_numerics(node: Node, x: V, *, message: str) -> V:
    return checked(x, ~math.isfinite(x), f"{_plain(message)}: a tensor holds {{}}")


@converter("Assert")
def assertion(node: Node, condition: V, *texts: str, summarize: int = 3) -> list[V]:
    """It is checked with the outputs that run after it, so that shapes stay known."""
    if not known_value(condition):
        said = f": {_plain(' '.join(texts))[:300].rstrip('. ')}" if texts else ""
        node._failures[~scalar(condition)] = f"the assertion {_plain(node.name)!r} failed{said}"
    return []


def _plain(text: str) -> str:
    """A check's message has its value in braces."""
    return text.replace("{", "(").replace("}", ")")


@converter("PartitionedCall", "StatefulPartitionedCall")
def call(node: Node, *inputs: Any, f: Callee) -> list[Any]:
    return _given(node, f(inputs, node._wanted))


@converter("If", "StatelessIf")
def branch(
    node: Node, condition: V, *inputs: Any, then_branch: Callee, else_branch: Callee
) -> list[Any]:
    predicate = cast(condition, BOOL) if not condition.ndim else array.size(condition) > 0
    sides = (functools.partial(each, inputs, node._wanted) for each in (then_branch, else_branch))
    return _given(node, _either(predicate, *sides))


@converter("Case", "StatelessCase")
def case(node: Node, index: V, *inputs: Any, branches: Sequence[Callee]) -> list[Any]:
    def among(first: int) -> Outcome:
        own = functools.partial(branches[first], inputs, node._wanted)
        is_last = first == len(branches) - 1  # which also takes an index out of range
        return own() if is_last else _either(index == first, own, lambda: among(first + 1))

    return _given(node, among(0))


@converter("Switch")
def switch(node: Node, x: V, predicate: V) -> dict[str, V | None]:
    """One that no Merge follows. Reading the side that is not taken is an error."""

    def side(is_taken: V) -> V | None:
        if (known := known_value(is_taken)) is not None:
            return x if known else None
        return checked(x, ~is_taken, "it reads a branch that was not taken", is_taken)

    return {"output_false": side(~predicate), "output_true": side(predicate)}


def _given(node: Node, outcome: Outcome) -> list[Any]:
    node._failures.update(outcome.failures)
    return outcome.values


def _either(
    predicate: V, if_true: Callable[[], Outcome], if_false: Callable[[], Outcome]
) -> Outcome:
    if (known := known_value(predicate)) is not None:
        return if_true() if known else if_false()
    with in_branches() as since:
        (a, first), (b, second) = if_true(), if_false()
        places = [i for i, (x, y) in enumerate(zip(a, b, strict=True)) if x is not y]
        pairs = [_as_arrays(a[i], b[i]) for i in places]
        pairs += [(bad, literal(False)) for bad in first]
        pairs += [(literal(False), bad) for bad in second]
    if not pairs:
        return Outcome(a, {})
    family, (trues, falses) = predicate.sd._new_family(), zip(*pairs, strict=True)
    outputs = Cond.around(since, predicate, trues, falses, family, ragged=True).outputs
    for i, y in zip(places, outputs, strict=False):
        a[i] = replace(TensorList.of(y), grows=a[i].grows) if isinstance(a[i], TensorList) else y
    messages = [*first.values(), *second.values()]
    return Outcome(a, dict(zip(outputs[len(places) :], messages, strict=True)))


def _as_arrays(a: Any, b: Any) -> tuple[V, V]:
    """A list that one side leaves empty takes its items' shape from the other."""
    if not isinstance(a, TensorList):
        return a, b
    example = next((item for each in (a, b) for _, item in each.writes), None)
    return a.stacked(example), b.stacked(example)
