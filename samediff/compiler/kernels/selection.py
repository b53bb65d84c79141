"""Selects what runs each node. It follows differentiation, as a kernel has one gradient only."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from samediff.compiler.job import Choice, Job
from samediff.compiler.kernels.cuda.own import OwnKernel
from samediff.compiler.kernels.kernel import Kernel, Refusal, Site
from samediff.compiler.kernels.regions import Region
from samediff.compiler.kernels.trials import SWITCH, Trials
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


def select_kernels(
    outputs: Variables, kernels: Sequence[type[Kernel]], job: Job, in_engine: bool = False
) -> Variables:
    """Gives each node, and its gradient, the first of `kernels` that takes it and passes."""
    selection = _Selection(kernels, job, in_engine)
    while True:
        selection.choices.clear()
        selected = selection.apply(outputs, job.is_embedded)
        if selection.trials.hold():
            break
    job.choices += selection.choices
    selection.constants.clear()  # which the kernels' sites would keep alive
    return selected


class _Selection:
    def __init__(self, kernels: Sequence[type[Kernel]], job: Job, in_engine: bool) -> None:
        self.kernels, self.job, self.in_engine = kernels, job, in_engine
        self.trials = Trials(may_time=SWITCH not in job.disabled_passes)
        self.choices: list[Choice] = []
        self.alike: dict[Hashable, Kernel] = {}
        self.captured: dict[SDVariable, SDVariable] = {}  # what a body's parameter stands for
        self.constants: dict[SDVariable, HostArray] = {}

    def apply(self, outputs: Variables, is_mapped: bool) -> Variables:
        plain = Site(self.job.target, self.in_engine, is_mapped, frozenset(), self.constant)
        for kind in self.kernels if self.job.target.is_cuda and not is_mapped else ():
            if kind.switch not in self.job.disabled_passes:
                outputs = kind.gather(outputs, plain)
        wanted = _wanted_gradients(outputs)
        chosen: dict[Hashable, Kernel | None] = {}

        def choose(old: DynamicCustomOp, args: Variables) -> Variables:
            op = with_args(old, args)
            if isinstance(op, Region):
                taken = self.first_that_takes(op, plain)
                return taken.outputs if taken else op.body(*args)
            if isinstance(op, BodyOp):
                if self.has_kernels(op) and (whole := self.first_that_takes(op, plain)):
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
                site = dataclasses.replace(plain, gradients=wanted.get(key, frozenset()))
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
        kinds = [each for each in self.kernels if isinstance(op, each.implements)]
        node, refusals = self.first_of(kinds, op, site)
        self.choices.append(Choice(op.op_name, node.description() if node else PLAIN, refusals))
        return node

    def first_of(
        self, kinds: Sequence[type[Kernel]], op: DynamicCustomOp, site: Site
    ) -> tuple[Kernel | None, tuple[str, ...]]:
        """The node, and why those before it were passed over."""
        if not kinds:
            return None, ()
        kind, rest = kinds[0], functools.cache(lambda: self.first_of(kinds[1:], op, site))
        try:
            if kind.switch in self.job.disabled_passes:
                raise Refusal(f"{kind.switch!r} is disabled")
            if site.gradients and not kind.differentiable:
                raise Refusal("it has no backward pass")
            if lacking := [i for i in site.gradients if i >= kind.differentiable]:
                raise Refusal(f"it gives no gradient for input {min(lacking)}")
            node = self.written(kind, op, site)
            if isinstance(node, OwnKernel) and (
                objection := self.trials.objection(node, lambda: rest()[0] or op)
            ):
                raise Refusal(objection)
        except Refusal as refusal:
            return rest()[0], (f"{kind.title}: {refusal}", *rest()[1])
        return node, ()

    def written(self, kind: type[Kernel], op: DynamicCustomOp, site: Site) -> Kernel:
        """Layers repeat, and a region's kernel takes longer to write than to find."""
        if not isinstance(op, Region):
            return kind.replacing(op, site)
        if op.key not in self.alike:
            self.alike[op.key] = kind.replacing(op, site)
        return kind.node(*op.args, **{**self.alike[op.key].attributes, **op.attributes})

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
