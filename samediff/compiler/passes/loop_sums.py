"""Takes out of a loop the sums that only gather over its trips, as a weight's gradient does."""

import functools
from collections.abc import Callable, Iterator

from samediff.compiler.passes.opened_loop import Opened, on_loops
from samediff.graph import DynamicCustomOp, SDVariable, cast, widened
from samediff.graph.rewrite import Variables, with_args
from samediff.graph.subgraph import parameter
from samediff.graph.traversal import consumers
from samediff.graph.types import FLOATS, concrete, element_count
from samediff.ops.array import zeros
from samediff.ops.array.conversion import Cast
from samediff.ops.array.sizes import SumTo, shape
from samediff.ops.control.scan import Carry
from samediff.ops.linalg.products import LETTERS, Product, Subscripts, contract
from samediff.ops.math.reductions import Mean, Sum

_LARGEST_UNSUMMED = 1 << 22


@on_loops
def defer_sums(loop: Opened) -> Variables:
    """Turns a sum of products over the iterations, as a weight's gradient is, into one product."""
    terms, varying = _Terms(loop), loop.varying()
    products = terms.take(
        lambda op: (
            isinstance(op, Product) and varying.issuperset(op.args) and loop.can_keep(op.args)
        )
    )
    if not products:
        return loop.op.outputs
    factors = dict.fromkeys(x for _, op in products for x in op.args)
    # A bias's gradient sums a value that is stacked now anyway.
    sums = terms.take(lambda op: isinstance(op, SumTo) and op.args[0] in factors)
    stacked = loop.stacked
    loop.stacked = list(dict.fromkeys([*stacked, *factors]))
    finals, rest = terms.close()
    stacks = dict(zip(loop.stacked, rest, strict=True))
    for i, op in products + sums:
        if isinstance(op, Product):
            a, b, out = op.subscripts
            step = next(letter for letter in LETTERS if letter not in a + b)
            total = contract(
                stacks[op.args[0]], stacks[op.args[1]], Subscripts(step + a, step + b, out)
            )
        else:
            total = SumTo.of(stacks[op.args[0]], shape(finals[i]))
        finals[i] += cast(total, finals[i].dtype)
    return [*finals, *(stacks[y] for y in stacked)]


@functools.partial(on_loops, stacks_more=False)
def sum_after_loops(loop: Opened) -> Variables:
    """Gathers each element's own total, and sums those once. A loop's rows then stay apart."""
    terms, varying = _Terms(loop), loop.varying()
    sums = terms.take(
        lambda op: (
            isinstance(op, SumTo | Sum | Mean)
            and op.args[0] in varying
            and op.args[0].dtype in FLOATS
            and 0 < (element_count(op.args[0].shape) or 0) <= _LARGEST_UNSUMMED
        )
    )
    if not sums:
        return loop.op.outputs
    alike: dict[object, list[tuple[int, DynamicCustomOp]]] = {}
    for i, op in sums:
        alike.setdefault((i, op.key, op.args[0].shape, op.args[0].dtype), []).append((i, op))
    more = []
    for group in alike.values():
        parts = [widened(op.args[0]) for _, op in group]
        current = parameter(initial := zeros(concrete(parts[0].shape), parts[0].dtype))
        more.append(Carry(initial, current, sum(parts, current)))
    finals, rest = terms.close(*more)
    for ((i, op), *_), unsummed in zip(alike.values(), rest, strict=False):
        sizes = [shape(finals[i])] * isinstance(op, SumTo)
        finals[i] += cast(with_args(op, [unsummed, *sizes]).outputs[0], finals[i].dtype)
    return [*finals, *rest[len(more) :]]


class _Terms:
    """What each trip adds to the carries that do nothing but gather."""

    def __init__(self, loop: Opened) -> None:
        self._loop, self._readers = loop, consumers(loop.results)
        self._changed: set[int] = set()
        self._terms: dict[int, list[SDVariable]] = {}
        for i, (_, current, following) in enumerate(loop.carries):
            terms = list(self._addends(following))
            is_private = len(self._readers.get(current, ())) == len(self._readers[following]) == 1
            if is_private and current.dtype in FLOATS and sum(x is current for x in terms) == 1:
                self._terms[i] = [x for x in terms if x is not current]

    def take(self, suits: Callable[[DynamicCustomOp], bool]) -> list[tuple[int, DynamicCustomOp]]:
        """Removes the terms that such nodes compute. Gives each node with its carry's number."""
        taken = []
        for i, terms in self._terms.items():
            self._terms[i] = []
            for term in terms:
                is_cast = isinstance(term.op, Cast) and term.op.args[0].dtype in FLOATS
                if (op := (term.op.args[0] if term.op and is_cast else term).op) and suits(op):
                    taken.append((i, op))
                    self._changed.add(i)
                else:
                    self._terms[i].append(term)
        return taken

    def close(self, *more: Carry) -> tuple[list[SDVariable], Variables]:
        """Its carries' last values without what was taken; then those of `more`, and its stacks."""
        loop, kept = self._loop, {}
        finals = [carry.initial for carry in loop.carries]
        for i, carry in enumerate(loop.carries):
            if i not in self._changed:
                kept[i] = carry
            elif self._terms[i]:
                kept[i] = carry._replace(following=sum(self._terms[i], carry.current))
        loop.carries = [*kept.values(), *more]
        outputs = loop.close()
        for i, final in zip(kept, outputs, strict=False):
            finals[i] = final
        return finals, outputs[len(kept) :]

    def _addends(self, total: SDVariable) -> Iterator[SDVariable]:
        waiting = [total]
        while waiting:
            op = (x := waiting.pop()).op
            is_sum = op and op.op_name == "add" and len(self._readers[x]) == 1
            if op and is_sum and all(each.shape == x.shape for each in op.args):
                waiting += op.args
            else:
                yield x
