"""Selects what runs each node. It follows differentiation, as a kernel has one gradient only."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from samediff.compiler.job import Choice, Job
from samediff.compiler.kernels.kernel import Kernel, Refusal, Site
from samediff.compiler.passes.constants import compute_fixed
from samediff.graph import DynamicCustomOp, SDVariable
from samediff.graph.body import BodyOp
from samediff.graph.rewrite import Variables, map_bodies, transform, with_args
from samediff.graph.traversal import sorted_ops, sorted_variables
from samediff.graph.types import HostArray, concrete
from samediff.graph.vjp import Vjp, differentiable_inputs
from samediff.ops.control.map import Map

PLAIN = "XLA"
# A constant is computed on the host to see its structure, if it has no more elements than this.
_LARGEST_CONSTANT = 1 << 28


def select_kernels(outputs: Variables, kernels: Sequence[type[Kernel]], job: Job) -> Variables:
    """Gives each node, and its gradient, the first of `kernels` that takes it."""
    selection = _Selection(kernels, job)
    selected = selection.apply(outputs, job.is_embedded)
    selection.constants.clear()  # which the kernels' sites would keep alive
    return selected


class _Selection:
    def __init__(self, kernels: Sequence[type[Kernel]], job: Job) -> None:
        self.kernels, self.job = kernels, job
        self.captured: dict[SDVariable, SDVariable] = {}  # what a body's parameter stands for
        self.constants: dict[SDVariable, HostArray] = {}

    def apply(self, outputs: Variables, is_mapped: bool) -> Variables:
        wanted = _wanted_gradients(outputs)
        chosen: dict[Hashable, Kernel | None] = {}

        def choose(old: DynamicCustomOp, args: Variables) -> Variables:
            op = with_args(old, args)
            if isinstance(op, BodyOp):
                site = Site(self.job.target, is_mapped, frozenset(), self.constant)
                if self.has_kernels(op) and (whole := self.first_that_takes(op, site)):
                    return whole.outputs
                for body in op.bodies.values():
                    self.captured.update(
                        list(zip(body.inputs, op.operands, strict=True))[op.varying :]
                    )
                inside = functools.partial(self.apply, is_mapped=is_mapped or isinstance(op, Map))
                return map_bodies(op, inside).outputs
            forward = _forward(op)
            if not self.has_kernels(forward):
                return op.outputs
            if (key := _identity(old)) not in chosen:
                site = Site(self.job.target, is_mapped, wanted.get(key, frozenset()), self.constant)
                chosen[key] = self.first_that_takes(forward, site)
            if (kernel := chosen[key]) is None:
                return op.outputs
            if not isinstance(op, Vjp):
                return kernel.outputs
            gradients = kernel.do_diff(op.args[op.arity :])[: kernel.differentiable]
            found = {i: g for i, g in enumerate(gradients) if g is not None}
            pairs = zip(differentiable_inputs(forward), op.outputs, strict=True)
            return [found.get(i, unread) for i, unread in pairs]

        return transform(outputs, choose)

    def has_kernels(self, op: DynamicCustomOp) -> bool:
        return any(isinstance(op, kernel.implements) for kernel in self.kernels)

    def first_that_takes(self, op: DynamicCustomOp, site: Site) -> Kernel | None:
        refusals: list[str] = []
        for kernel in (each for each in self.kernels if isinstance(op, each.implements)):
            try:
                if kernel.switch in self.job.disabled_passes:
                    raise Refusal(f"{kernel.switch!r} is disabled")
                if site.gradients and not kernel.differentiable:
                    raise Refusal("it has no backward pass")
                if lacking := [i for i in site.gradients if i >= kernel.differentiable]:
                    raise Refusal(f"it gives no gradient for input {min(lacking)}")
                node = kernel.replacing(op, site)
            except Refusal as refusal:
                refusals.append(f"{kernel.title}: {refusal}")
            else:
                self.job.choices.append(Choice(op.op_name, node.description(), tuple(refusals)))
                return node
        self.job.choices.append(Choice(op.op_name, PLAIN, tuple(refusals)))
        return None

    def constant(self, x: SDVariable) -> HostArray | None:
        while x in self.captured:
            x = self.captured[x]
        if (
            x._static
            and x not in self.constants
            and math.prod(concrete(x.shape)) <= _LARGEST_CONSTANT
        ):
            self.constants[x] = compute_fixed(x, lambda leaf: np.asarray(leaf._stored()))
        return self.constants.get(x)


def _forward(op: DynamicCustomOp) -> DynamicCustomOp:
    return op.forward if isinstance(op, Vjp) else op


def _identity(op: DynamicCustomOp) -> Hashable:
    """Equal for a node and for its gradient."""
    return _forward(op).key, _forward(op).args


def _wanted_gradients(outputs: Variables) -> Mapping[Hashable, frozenset[int]]:
    live = set(sorted_variables(outputs))
    wanted: dict[Hashable, frozenset[int]] = {}
    for op in sorted_ops(outputs):
        if isinstance(op, Vjp):
            pairs = zip(differentiable_inputs(op.forward), op.outputs, strict=True)
            read = frozenset(i for i, gradient in pairs if gradient in live)
            wanted[_identity(op)] = read.union(wanted.get(_identity(op), ()))
    return wanted
