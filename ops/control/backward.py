"""The steps that the gradients of loops and branches share."""

from collections.abc import Collection, Sequence

from samediff.graph import Gradients, SDVariable, Subgraph
from samediff.graph.autodiff import gradients
from samediff.graph.body import BodyOp, merge_siblings
from samediff.graph.rewrite import Variables
from samediff.graph.subgraph import parameter
from samediff.graph.traversal import dependents, shape_deciders, sorted_ops, sorted_variables


class BodyGradient:
    """A body's vector-Jacobian product, as nodes on its own parameters and on new cotangents.

    `seeded` are the outputs that get a cotangent and `wanted` the parameters to differentiate,
    both by index. `cotangents` and `results` are keyed in the same way.
    """

    def __init__(self, body: Subgraph, seeded: Collection[int], wanted: Collection[int]) -> None:
        self.body = body = body.with_outputs(merge_siblings(body.outputs)[0])
        self.cotangents = {i: parameter(body.outputs[i]) for i in sorted(seeded)}
        found = gradients(
            [body.outputs[i] for i in self.cotangents],
            [body.inputs[i] for i in sorted(wanted)],
            list(self.cotangents.values()),
        )
        self.results = {i: g for i, g in zip(sorted(wanted), found, strict=True) if g is not None}

    def residuals(self, sources: Variables) -> list[SDVariable]:
        """The values of the forward pass that the gradient reads, of those made from `sources`.

        Sizes are left out: they must be known to the compiler, so the gradient recomputes them.
        """
        results = list(self.results.values())
        ops = sorted_ops(results)
        backward = dependents(ops, self.cotangents.values())
        eligible = dependents(ops, sources) - backward - shape_deciders(results)

        forward = set(self.body.ops)

        def is_residual(v: SDVariable) -> bool:
            # A new loop or branch that needs no cotangent is the sibling of one in the body.
            is_forward = v.op is None or v.op in forward or isinstance(v.op, BodyOp)
            return is_forward and v in eligible and not v._static

        return [v for v in sorted_variables(results, is_residual) if is_residual(v)]


def present(values: Gradients) -> list[int]:
    """The indices of the entries that are not None."""
    return [i for i, value in enumerate(values) if value is not None]


def true_at(flags: Sequence[bool]) -> list[int]:
    """The indices of the entries that are true."""
    return [i for i, flag in enumerate(flags) if flag]
