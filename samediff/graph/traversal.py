"""Walks over nodes. Nothing here recurses, so a graph may be as deep as memory allows."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from samediff.graph.variable import SDVariable, VariableType

if TYPE_CHECKING:
    from samediff.graph.op import DynamicCustomOp

Stop = Callable[[SDVariable], bool]


def sorted_variables(
    outputs: Iterable[SDVariable],
    stop: Stop | None = None,
    redirect: Mapping[SDVariable, SDVariable] | None = None,
) -> list[SDVariable]:
    """All that `outputs` depend on, each after its own dependencies.

    A variable for which `stop` holds is included, but not looked behind. One that is in
    `redirect` depends only on its stand-in.
    """
    order: list[SDVariable] = []
    seen: set[SDVariable] = set()
    stack = [(variable, False) for variable in reversed(list(outputs))]
    while stack:
        variable, finished = stack.pop()
        if finished:
            order.append(variable)
        elif variable not in seen:
            seen.add(variable)
            stack.append((variable, True))
            if redirect and variable in redirect:
                stack.append((redirect[variable], False))
            elif variable.op is not None and not (stop and stop(variable)):
                stack += [(arg, False) for arg in reversed(variable.op.args) if arg not in seen]
    return order


def sorted_ops(outputs: Iterable[SDVariable], stop: Stop | None = None) -> list[DynamicCustomOp]:
    """The nodes that `outputs` need, in an order in which they can run."""
    variables = sorted_variables(outputs, stop)
    return list(dict.fromkeys(v.op for v in variables if v.op and not (stop and stop(v))))


def nested_ops(outputs: Iterable[SDVariable]) -> Iterator[DynamicCustomOp]:
    """As `sorted_ops`, with the nodes inside loops and branches too."""
    for op in sorted_ops(outputs):
        for body in op.bodies.values():
            yield from nested_ops(body.outputs)
        yield op


def with_inner_ops(op: DynamicCustomOp) -> Iterator[DynamicCustomOp]:
    """The node, and those in its bodies at any depth."""
    yield op
    for body in op.bodies.values():
        for inner in body.ops:
            yield from with_inner_ops(inner)


def leaves(outputs: Iterable[SDVariable], ends: Container[SDVariable] = ()) -> list[SDVariable]:
    """The placeholders, variables and constants that `outputs` need. `ends` count as such too."""
    reached = sorted_variables(outputs, ends.__contains__ if ends else None)
    return [variable for variable in reached if variable.op is None or variable in ends]


def dependents(ops: Iterable[DynamicCustomOp], sources: Iterable[SDVariable]) -> set[SDVariable]:
    """`sources`, and all that the sorted `ops` compute from them."""
    reached = set(sources)
    for op in ops:
        if not reached.isdisjoint(op.args):
            reached.update(op.outputs)
    return reached


def fed_values(ops: Iterable[DynamicCustomOp], inputs: Iterable[SDVariable]) -> set[SDVariable]:
    """The placeholders among `inputs`, and all that the sorted `ops` compute from them."""
    return dependents(ops, (x for x in inputs if x.kind is VariableType.PLACEHOLDER))


def consumers(outputs: Sequence[SDVariable]) -> dict[SDVariable, list[DynamicCustomOp | None]]:
    """For each variable, the nodes that read it; None stands for being one of `outputs`."""
    readers: dict[SDVariable, list[DynamicCustomOp | None]] = {}
    for op in sorted_ops(outputs):
        for arg in op.args:
            readers.setdefault(arg, []).append(op)
    for output in outputs:
        readers.setdefault(output, []).append(None)
    return readers


def unread(variables: Sequence[SDVariable]) -> list[SDVariable]:
    """The outputs of those nodes among `variables` that no other of them reads."""
    ops = dict.fromkeys(v.op for v in variables if v.op)
    read = {arg.op for op in sorted_ops(variables) for arg in op.args}  # an edit unlists some
    # What a branch made stays listed, but runs only as part of its Cond.
    inner = {
        each.name for op in ops for body in op.bodies.values() for each in nested_ops(body.outputs)
    }
    return [v for v in variables if v.op and v.op not in read and v.op.name not in inner]


def shape_deciders(outputs: Iterable[SDVariable]) -> set[SDVariable]:
    """The variables whose values must be known before `outputs` can be compiled."""
    needed: set[SDVariable] = set()
    for op in reversed(sorted_ops(outputs)):
        is_opaque = op.reads_only_shapes or op.op_name == "sd_data_size"
        if not needed.isdisjoint(op.outputs) and not is_opaque:
            needed.update(op.args)
        else:
            needed.update(op.args[i] for i in op.shape_deciding_inputs())
    return needed
