"""Finds what keeps a gradient from a variable."""

from collections.abc import Iterator
from dataclasses import dataclass

from samediff.errors import SameDiffError
from samediff.graph import DynamicCustomOp, SDVariable
from samediff.graph.autodiff import gradients
from samediff.graph.body import BodyOp
from samediff.graph.rewrite import Variables
from samediff.graph.traversal import dependents, sorted_ops
from samediff.graph.types import BOOL, FLOATS


@dataclass(frozen=True)
class GradientReport:
    """Whether a gradient reaches a variable; true if it does. It prints as a sentence.

    Attributes:
        reaches: Whether it does.
        reason: None, "no path", "frozen", "stop", "comparison", "integer", "no gradient" (as for
            `floor`) or "error" (a barrier, or a loop with no bound).
        blockers: The nodes at which the paths end. Each has a `name` and a `location`.
        message: The explanation.
    """

    reaches: bool
    reason: str | None
    blockers: tuple[DynamicCustomOp, ...]
    message: str

    def __bool__(self) -> bool:
        return self.reaches

    def __repr__(self) -> str:
        return self.message


_EXPLANATIONS = {
    "stop": "stops it",
    "comparison": "is a comparison, which has no gradient",
    "integer": "gives integers, which have no gradient",
    "no gradient": "passes no gradient to this input",
}


def explain_gradient(loss: SDVariable, source: SDVariable) -> GradientReport:
    """See `SameDiff.explain_gradient`."""
    opening = f"No gradient of {loss.name!r} reaches {source.name!r}"
    if source.dtype not in FLOATS:
        return GradientReport(
            False, "integer", (), f"{opening}: it is {source.dtype}, not a float."
        )
    if loss not in _fed_by([loss], [source]):
        return GradientReport(False, "no path", (), f"{opening}: there is no path between them.")
    try:
        reaches = gradients([loss], [source])[0] is not None
    except SameDiffError as error:
        return GradientReport(False, "error", (), f"{opening}. {error}")
    if not reaches:
        blockers = tuple(dict.fromkeys(_blockers([loss], [source])))
        causes = "; ".join(f"the {op} {_EXPLANATIONS[_reason(op)]}" for op in blockers)
        return GradientReport(False, _reason(blockers[0]), blockers, f"{opening}: {causes}.")
    if source._frozen:
        advice = f"it is frozen (made at {source.location}). Call sd.unfreeze({source.name!r})"
        return GradientReport(False, "frozen", (), f"{opening} in training: {advice}.")
    return GradientReport(True, None, (), f"The gradient of {loss.name!r} reaches {source.name!r}.")


def _reason(op: DynamicCustomOp) -> str:
    dtype = op.outputs[0].dtype
    if dtype not in FLOATS:
        return "comparison" if dtype == BOOL else "integer"
    return "stop" if op.op_name == "stop_gradient" else "no gradient"


def _fed_by(targets: Variables, sources: Variables) -> set[SDVariable]:
    return dependents((op for op in sorted_ops(targets) if not op.reads_only_shapes), sources)


def _blockers(targets: Variables, sources: Variables) -> Iterator[DynamicCustomOp]:
    """The nodes that a gradient enters, but does not leave towards `sources`."""
    on_path = list(fed := _fed_by(targets, sources))
    found = gradients([y for y in targets if y.dtype in FLOATS], on_path)
    entered = {v for v, gradient in zip(on_path, found, strict=True) if gradient is not None}
    entered.update(y for y in targets if y in fed)
    for op in reversed(sorted_ops(targets)):
        if entered.isdisjoint(op.outputs):
            continue
        missed = [arg for arg in op.args if arg in fed and arg not in entered]
        # The blame for an integer goes to the node where it stopped being a float.
        entered.update(arg for arg in missed if arg.dtype not in FLOATS)
        if any(arg.dtype in FLOATS for arg in missed):
            yield from list(_inner_blockers(op, missed)) or [op]


def _inner_blockers(op: DynamicCustomOp, missed: Variables) -> Iterator[DynamicCustomOp]:
    if isinstance(op, BodyOp):
        for body in op.bodies.values():
            pairs = zip(body.inputs, op.operands, strict=True)
            yield from _blockers(
                body.outputs, [inner for inner, outer in pairs if outer in set(missed)]
            )
