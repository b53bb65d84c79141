"""Moves work out of loops, where it runs as one batched op instead of many small ones."""

from samediff.compiler.passes.opened_loop import Opened, on_loops
from samediff.graph import DynamicCustomOp
from samediff.graph.context import next_serial
from samediff.graph.rewrite import Variables, rewrite
from samediff.graph.rules import is_product
from samediff.graph.subgraph import parameter
from samediff.graph.traversal import dependents, sorted_variables
from samediff.ops.control.map import Map
from samediff.ops.control.operands import parameters_of


def _stays_inside(op: DynamicCustomOp) -> bool:
    return op.pinned or bool(op.bodies)


@on_loops
def hoist_from_loops(loop: Opened) -> Variables:
    """Computes before the loop what is invariant, and the products that need no carry."""
    ops = loop.ops(loop.results)
    fixed = [output for op in ops if _stays_inside(op) for output in op.outputs]
    sequential = dependents(ops, [*(carry.current for carry in loop.carries), *fixed])
    sliced = dependents(ops, parameters_of(loop.sequences)) - sequential
    products = [op.outputs[0] for op in ops if is_product(op) and op.outputs[0] in sliced]
    movable = dependents(ops, products) - sequential
    frontier = [
        v for v in sorted_variables(loop.results, lambda v: v not in sequential) if v in movable
    ]
    if frontier and loop.can_keep(
        y for op in loop.ops(frontier) for y in op.outputs if y in sliced
    ):
        slices = {v: parameter(v) for v in frontier}
        loop.sequences += zip(
            Map.around(loop.since, loop.sequences, frontier).outputs, slices.values(), strict=True
        )
        results = rewrite(loop.results, replace=slices)
        loop.carries = [
            c._replace(following=new) for c, new in zip(loop.carries, results, strict=False)
        ]
        loop.stacked = list(results[len(loop.carries) :])
    return loop.close()


@on_loops
def sink_from_loops(loop: Opened) -> Variables:
    """Computes after the loop the products that no carry needs."""
    needed = set(
        sorted_variables((c.following for c in loop.carries), lambda v: v._serial < loop.since)
    )
    ops = [op for op in loop.ops(loop.stacked) if needed.isdisjoint(op.outputs)]
    varying = loop.varying()
    late = dependents(
        ops, (op.outputs[0] for op in ops if is_product(op) and op.outputs[0] in varying)
    )
    late_ops = [op for op in ops if op.outputs[0] in late]
    kept = list(
        dict.fromkeys(x for op in late_ops for x in op.args if x in varying and x not in late)
    )
    if not late or any(map(_stays_inside, late_ops)) or not loop.can_keep([*kept, *late]):
        return loop.op.outputs
    stacked, n = loop.stacked, len(loop.carries)
    loop.stacked = list(dict.fromkeys([*(y for y in stacked if y not in late), *kept]))
    outputs = loop.close()
    stacks = dict(zip(loop.stacked, outputs[n:], strict=True))
    since, slices = next_serial(), {v: parameter(v) for v in kept}
    sunk = [y for y in stacked if y in late]
    after = Map.around(
        since, [(stacks[v], piece) for v, piece in slices.items()], rewrite(sunk, replace=slices)
    )
    stacks.update(zip(sunk, after.outputs, strict=True))
    return [*outputs[:n], *(stacks[y] for y in stacked)]
