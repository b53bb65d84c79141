"""Finds attention: two products around a softmax, with whatever exporters put in between."""

from collections.abc import Callable, Iterable

from samediff.compiler.fusions.attention_builder import build_attention
from samediff.compiler.fusions.fusion import Fusion
from samediff.compiler.job import Job, Miss
from samediff.compiler.patterns import Chain, Match, Number, Trail, Value, node
from samediff.graph import DynamicCustomOp, SDVariable
from samediff.graph.rewrite import Variables, redirected
from samediff.graph.traversal import consumers, dependents, sorted_ops
from samediff.ops.linalg.products import Product
from samediff.ops.nn.softmaxes import Softmax

inner, other, fill = Chain.INNER, Value("other"), Number("fill")

_SCORING = node(Product, name="scoring")
_SCORES = Chain(
    "score steps",
    _SCORING | node("transpose", _SCORING, name="turn"),
    {
        "scaled": Number("factor") * inner,
        "added": inner + other,
        "subtracted": inner - other,
        "kept": node("where", other, inner, fill),
        "hidden": node("where", other, fill, inner),
        "regrouped": node("reshape", inner),
        "multiplied": inner * other,
    },
    "between the first product and the softmax",
)
_WEIGHTS = Chain(
    "weight steps",
    node(Softmax, _SCORES, name="softmax"),
    {
        "guarded": node("where", node("isnan", inner), 0, inner),
        "silenced": node("where", other, 0, inner),
        "spared": node("where", other, inner, 0),
        "dropped": node("dropout", inner, name="dropout"),
        "regrouped": node("reshape", inner),
        "multiplied": inner * other,
    },
    "between the softmax and the second product",
).named("weights")
_ATTENTION = node(Product, _WEIGHTS, name="mixing") | node(Product, other, _WEIGHTS, name="mixing")

# How many nodes may lie between a softmax and a product for a miss to be reported.
_NEAR = 16


def _inner_values(m: Match) -> Variables:
    steps = [*m["score steps"], *m["weight steps"]]
    ends = (m[name].outputs[0] for name in ("scoring", "turn", "softmax") if name in m.bound)
    return [*ends, *(result for *_, result in steps)]


_FUSION = Fusion({"softmax"}, _ATTENTION, build_attention, _inner_values)


def fuse_attention(outputs: Variables, job: Job) -> Variables:
    """Makes each attention one op, and notes each softmax between two products that stays."""
    found, refusals = _FUSION.search(outputs)
    softmaxes = [op for op in sorted_ops(outputs) if isinstance(op, Softmax)]
    readers = consumers(outputs) if softmaxes else {}
    for op in softmaxes:
        before = _up_to_products(op, lambda each: (x.op for x in each.args))
        after = _up_to_products(
            op, lambda each: (r for y in each.outputs for r in readers.get(y, ()))
        )
        scoring, mixing = (
            [p.outputs[0] for p in ops if isinstance(p, Product)] for ops in (before, after)
        )
        if scoring and mixing and found.keys().isdisjoint(mixing):
            reason = refusals.get(mixing[0]) or _obstacle(scoring, mixing[0], {*before, op, *after})
            job.misses.append(Miss(op.name, reason))
    return redirected(outputs, found)


def _obstacle(scoring: Variables, mixed: SDVariable, near: set[DynamicCustomOp]) -> str:
    """What stops the pattern. Only a node on the way from product to product is to blame."""
    trail = Trail(dependents(sorted_ops([mixed], stop=lambda v: v.op not in near), scoring))
    next(_ATTENTION.search(mixed, trail), None)
    return trail.reason


def _up_to_products(
    start: DynamicCustomOp,
    neighbours: Callable[[DynamicCustomOp], Iterable[DynamicCustomOp | None]],
) -> list[DynamicCustomOp]:
    """The nodes that a walk in one direction meets, the nearest first. A product ends its path."""
    layer = [start]
    seen: dict[DynamicCustomOp, None] = {}
    for _ in range(_NEAR):
        met = dict.fromkeys(n for op in layer for n in neighbours(op) if n and n not in seen)
        seen.update(met)
        layer = [op for op in met if not isinstance(op, Product)]
    return list(seen)
