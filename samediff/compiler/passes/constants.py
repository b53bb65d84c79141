"""Computes once what does not depend on the feeds."""

import math
from collections.abc import Callable

import jax
import numpy as np

from samediff.graph import DynamicCustomOp, SDVariable, VariableType, literal
from samediff.graph.context import deriving
from samediff.graph.evaluate import evaluate
from samediff.graph.known import on_host
from samediff.graph.rewrite import Variables, rewrite
from samediff.graph.traversal import consumers, leaves, sorted_ops
from samediff.graph.types import element_count

# Anything may fold into this many elements; beyond, a result must be no larger than its inputs.
_SMALL = 256


def fixed_frontier(
    outputs: Variables, is_fixed_leaf: Callable[[SDVariable], bool]
) -> list[SDVariable]:
    """The last values that follow from literals and fixed leaves alone.

    Broadcasts and other ops that enlarge their inputs stay behind, as XLA makes those on the fly.
    """
    fixed = {leaf for leaf in leaves(outputs) if is_fixed_leaf(leaf)}
    folded: set[DynamicCustomOp | None] = set()
    for op in sorted_ops(outputs):
        if fixed.issuperset(op.args) and not op.pinned and not op.bodies and not _enlarges(op):
            fixed.update(op.outputs)
            folded.add(op)
    return [
        v
        for v, readers in consumers(outputs).items()
        if v in fixed and not folded.issuperset(readers)
    ]


def _enlarges(op: DynamicCustomOp) -> bool:
    def total(variables: Variables) -> float:
        counts = [element_count(variable.shape) for variable in variables]
        return sum(math.inf if count is None else count for count in counts)

    return bool(op.args) and total(op.outputs) > max(_SMALL, total(op.args))


def fold_constants(outputs: Variables) -> Variables:
    """Replaces by its value each computation on constants, all in one call."""
    frontier = fixed_frontier(outputs, lambda leaf: leaf.kind is VariableType.CONSTANT)
    computed = [v for v in frontier if v.op is not None and v.op.args]
    if not computed:
        return outputs
    constants = leaves(computed)
    with on_host(), jax.enable_x64(True), jax.ensure_compile_time_eval():
        run = jax.jit(lambda *arrays: evaluate(computed, dict(zip(constants, arrays, strict=True))))
        values = run(*(np.asarray(constant._stored()) for constant in constants))
    replace = {}
    for variable, value in zip(computed, map(np.asarray, values), strict=True):
        with deriving(variable.sd, variable.name, variable.location):
            is_small = value.size <= _SMALL
            replace[variable] = (
                literal(value)
                if is_small
                else variable.sd._holding(value, VariableType.CONSTANT, None)
            )
    return rewrite(outputs, replace=replace)
