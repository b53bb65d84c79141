"""A loop taken apart, for the passes that change what it computes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from samediff.graph import DynamicCustomOp, SDVariable
from samediff.graph.context import next_serial
from samediff.graph.rewrite import Pass, Variables, rewrite
from samediff.graph.subgraph import parameter
from samediff.graph.traversal import dependents, sorted_ops
from samediff.graph.types import element_count
from samediff.ops.control.operands import OperandPair, parameters_of
from samediff.ops.control.scan import Carry, Scan

# Moving work out means keeping a value for every iteration. That may take this many times what
# the loop reads and stacks anyway, or this many elements in all, whichever is more.
_GROWTH, _NEGLIGIBLE = 4, 1 << 22


@dataclass
class Opened:
    """A Scan taken apart. It reads outer values directly, so invariants leave by themselves."""

    op: Scan
    since: int
    carries: list[Carry]
    sequences: list[OperandPair]
    stacked: list[SDVariable]

    @classmethod
    def of(cls, op: Scan) -> "Opened":
        n, m, since = op.carries, op.varying, next_serial()
        inner = [parameter(each) for each in op.body.inputs[:m]]
        results = op.body(*inner, *op.operands[m:])
        carries = list(map(Carry, op.operands, inner, results[:n]))
        return cls(
            op,
            since,
            carries,
            list(zip(op.operands[n:m], inner[n:], strict=True)),
            list(results[n:]),
        )

    @property
    def results(self) -> list[SDVariable]:
        return [*(carry.following for carry in self.carries), *self.stacked]

    def ops(self, results: Iterable[SDVariable]) -> list[DynamicCustomOp]:
        return sorted_ops(results, stop=lambda v: v._serial < self.since)

    def varying(self) -> set[SDVariable]:
        inner = [*(carry.current for carry in self.carries), *parameters_of(self.sequences)]
        return dependents(self.ops(self.results), inner)

    def can_keep(self, values: Iterable[SDVariable]) -> bool:
        held = sum(_size(v) for v in (*parameters_of(self.sequences), *self.stacked))
        length = max(self.op.length or 0, 1)
        return all(_size(v) <= max(_GROWTH * held, _NEGLIGIBLE // length) for v in values)

    def close(self) -> Variables:
        keep = {key: getattr(self.op, key) for key in ("reverse", "checkpoint", "unroll")}
        return Scan.around(
            self.since, self.op.args[0], self.carries, self.sequences, self.stacked, **keep
        ).outputs


def _size(x: SDVariable) -> int:
    return element_count(x.shape) or 0


def on_loops(transform: Callable[[Opened], Variables], stacks_more: bool = True) -> Pass:
    """A pass that transforms each loop; if it `stacks_more`, none that is to use little memory."""

    def apply(op: DynamicCustomOp) -> Variables | None:
        if not isinstance(op, Scan) or (op.checkpoint and stacks_more) or (op.length or 0) < 2:
            return None
        return transform(Opened.of(op))

    return lambda outputs: rewrite(outputs, apply)
