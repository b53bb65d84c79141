"""The Laplacian, carried forward with the value and its slopes in one pass.

For `y = f(a)`, the slopes are `f′ ∇a`, and the Laplacian is `f′ Δa` plus `f″` on each slope twice.
A linear node has no `f″`, so with d inputs a layer costs d + 2 products.
"""

from samediff.errors import SameDiffError
from samediff.graph import DynamicCustomOp, SDVariable, literal
from samediff.graph.autodiff import varying_with
from samediff.graph.body import merge_siblings
from samediff.graph.context import deriving, next_serial
from samediff.graph.forward import Derivative, Linearisation, Tangents, add_tangents
from samediff.graph.rewrite import Variables
from samediff.graph.subgraph import parameter
from samediff.graph.traversal import sorted_ops, sorted_variables
from samediff.ops.array import arange, broadcast_to, one_hot, ones_like, size
from samediff.ops.array.sizes import dims_of
from samediff.ops.checks import Check
from samediff.ops.control.map import Map
from samediff.ops.elementwise import Elementwise
from samediff.ops.gradient.mixing import check_rows, mixes
from samediff.ops.gradient.results import OneOrList, derived, floats, or_zeros

__all__ = ["laplacian"]

V = SDVariable


def laplacian(u: OneOrList, x: V) -> OneOrList:
    """The sum of the second derivatives of each element of `u`, over the columns of `x`.

    `x` is [batch, d], and row i of `u` depends on row i of `x` alone. It has the shape of `u`.
    """

    return derived("laplacian", u, x, u, lambda: _laplacians(floats(u, "The target"), x))


def _laplacians(targets: Variables, points: V) -> Variables:
    targets, watched = merge_siblings(targets, floats(points, "The variable"))
    if len(watched) != 1 or (x := watched[0]).ndim != 2:
        raise SameDiffError(
            f"laplacian takes one variable of points as rows, [batch, d], but got {points}."
        )
    ops = sorted_ops(targets)
    linear = Linearisation(ops, targets, [x])
    guards, needed = check_rows(linear, x, targets), list(targets)
    # A rule may read a value that gets no gradient, and the slopes of that count too.
    while missing := (found := _Pass(linear, x, varying_with(ops, [x]))).read - linear.reached:
        needed += missing
        linear = Linearisation(ops, needed, [x])
    results = or_zeros([found.laplacians.get(y) for y in targets], targets)
    for flag, op in guards:
        results = [Check.of(y, flag, literal(0), message=mixes(op)) for y in results]
    return results


class _Pass:
    """One walk from the points `x` over the nodes. `moving` holds all that depends on them.

    Attributes:
        slopes: For each value, its derivatives along the d columns, stacked.
        read: The values whose slopes a second derivative asked for.
    """

    def __init__(self, linear: Linearisation, x: V, moving: set[V]) -> None:
        d = size(x, 1)
        units = one_hot(arange(d), d, x.dtype)[:, None, :]
        self.slopes = {x: broadcast_to(units, [d, *dims_of(x)])}
        self.laplacians, self.read, self._moving = Tangents(), set[V](), moving
        for op, derivative in linear.steps:
            with deriving(op.sd, f"{op.name}/laplacian", op.location):
                if any(each in self.laplacians for each in derivative.reads):
                    self.laplacians |= derivative.push(self.laplacians)
                self._along_slopes(op, derivative)

    def _along_slopes(self, op: DynamicCustomOp, derivative: Derivative) -> None:
        """Adds the node's slopes, and its own second derivative along each slope of its inputs."""

        def is_earlier(v: V) -> bool:
            return v in self._moving and v.op is not op

        since, sloped = next_serial(), [x for x in op.args if x in self.slopes]
        has_factors = self._has_factors(op)
        inner = {
            x: ones_like(x) if has_factors else parameter(x)
            for x in sloped
            if x in derivative.reads
        }
        if not inner or not (first := derivative.push(inner)):
            return
        results = merge_siblings([*first.values()])[0] if op.bodies else [*first.values()]
        earlier = [v for v in sorted_variables(results, is_earlier) if is_earlier(v)]
        again = Linearisation(sorted_ops(results, is_earlier), results, earlier)
        self.read.update(read := [v for v in earlier if v in again.reached])
        inner = {v: parameter(v) for v in read if v in self.slopes} | inner
        pushed = again.push((v, inner[v]) for v in read if v in inner)
        second = {y: pushed[t] for y, t in zip(first, results, strict=True) if t in pushed}
        pairs = [(self.slopes[x], each) for x, each in inner.items()]
        if has_factors:
            ((slopes, _),) = pairs
            stacks = [factor * slopes for factor in results]
            totals = [factor * (slopes * slopes).sum(0) for factor in second.values()]
        else:
            stacks = list(Map.around(since, pairs, [*results, *second.values()]).outputs)
            totals = [stack.sum(0) for stack in stacks[len(first) :]]
        self.slopes.update(zip(first, stacks, strict=False))
        add_tangents(self.laplacians, zip(second, totals, strict=True))

    def _has_factors(self, op: DynamicCustomOp) -> bool:
        """Whether `f′` and `f″` are one number for each element, and so the same for all slopes."""
        moving = self._moving.intersection(op.args)
        return isinstance(op, Elementwise) and [x.ndim for x in moving] == [op.outputs[0].ndim]
