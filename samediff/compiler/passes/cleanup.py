"""Removes what no output needs. Whole nodes go by themselves: passes walk back from outputs."""

from samediff.graph import DynamicCustomOp
from samediff.graph.body import BodyOp
from samediff.graph.rewrite import (
    Variables,
    map_bodies,
    rewrite_everywhere,
    same_variables,
    transform,
    with_args,
)
from samediff.graph.traversal import sorted_variables
from samediff.ops.steering import GradientControl


def drop_gradient_control(outputs: Variables) -> Variables:
    """Removes the identities that steer gradients, which would keep other passes from matching."""
    return rewrite_everywhere(
        outputs, lambda op: op.args[:1] if isinstance(op, GradientControl) else None
    )


def prune(outputs: Variables) -> Variables:
    """Drops the outputs, carries and operands of loops and branches that nothing reads."""
    while not same_variables(outputs, smaller := _prune_once(outputs)):
        outputs = smaller
    return outputs


def _prune_once(outputs: Variables) -> Variables:
    live = set(sorted_variables(outputs))
    if not any(isinstance(v.op, BodyOp) for v in live):
        return outputs

    def shrink(old: DynamicCustomOp, args: Variables) -> Variables:
        op = map_bodies(with_args(old, args), prune)
        kept = op.pruned([y in live for y in old.outputs]) if isinstance(op, BodyOp) else None
        if kept is None:
            return op.outputs
        return [dead if new is None else new for new, dead in zip(kept, op.outputs, strict=True)]

    return transform(outputs, shrink)
