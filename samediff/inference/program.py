"""An engine's graph for one set of sizes, as a JAX function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from samediff.compiler.device import on_gpu
from samediff.compiler.lowering import Lowering
from samediff.compiler.passes import AFTER_PRECISION, BEFORE_PRECISION, FOR_SERVING, optimise
from samediff.compiler.passes.constants import fixed_frontier
from samediff.compiler.precision import to_precision
from samediff.compiler.specialise import simplify
from samediff.compiler.xla import Lowered, lower_function
from samediff.graph import Literal, VariableType
from samediff.graph.traversal import sorted_variables
from samediff.graph.types import FLOAT32, byte_count
from samediff.inference.plan import Plan
from samediff.inference.profiles import Setting
from samediff.inference.weights import Weights

# Each argument costs a GPU launch about a microsecond, so weights are compiled in, smallest
# first, up to this many bytes. Beyond it the longer compile is not repaid.
_BAKED_BYTES = 256 << 20


class Convention(NamedTuple):
    """How to call a compiled program: some feeds, then any weights, then any entropy."""

    feed_positions: list[int]
    takes_weights: bool
    takes_entropy: bool
    messages: list[str]  # of its checks
    xla_options: dict[str, Any]


class SizedProgram:
    """The plan after all passes, in its precision, with what follows from weights set apart."""

    def __init__(self, plan: Plan, setting: Setting) -> None:
        self.plan = plan
        program = plan.signature.specialise(plan.inputs.examples(setting))
        disabled = {*plan.options.disabled_passes, "fold_constants"}
        outputs = optimise(program.outputs, disabled, BEFORE_PRECISION)
        if plan.precision != FLOAT32 or plan.layer_precisions:
            outputs = simplify(to_precision(outputs, plan.precision, plan.layer_precisions))
        self.outputs = optimise(outputs, disabled, [*AFTER_PRECISION, *FOR_SERVING])

        frontier = fixed_frontier(self.outputs, lambda v: v.kind is not VariableType.PLACEHOLDER)
        fixed = sorted((v for v in frontier if not isinstance(v.op, Literal)), key=byte_count)
        budget = _BAKED_BYTES if on_gpu() and not plan.settings.refittable else -1
        count = int(np.searchsorted(np.cumsum([byte_count(v) for v in fixed]), budget, "right"))
        self.baked, self.passed = fixed[:count], fixed[count:]

        needed = sorted_variables(self.outputs, set(fixed).__contains__)
        fed = {program.sources[v]: v for v in needed if v.kind is VariableType.PLACEHOLDER}
        placeholders = plan.signature.placeholders
        self._positions = [i for i, x in enumerate(placeholders) if x in fed]
        self._entropy = [fed[plan.graph._entropy]] if plan.graph._entropy in fed else []
        feeds = [fed[placeholders[i]] for i in self._positions]
        self._inputs = [*feeds, *self.passed, *self._entropy]

    def trace(
        self, lowering: Lowering, weights: Weights, arguments: Sequence[Any]
    ) -> list[jax.Array]:
        """Runs the nodes as JAX operations."""
        values = map(jax.numpy.asarray, [*map(weights.fold, self.baked), *arguments])
        return lowering(dict(zip([*self.baked, *self._inputs], values, strict=True))).flat

    def lower(self, weights: Weights) -> tuple[Lowered, Convention]:
        """What to compile, and how to call it."""
        lowering = Lowering(self.outputs, self.plan.settings.checks)

        def engine(*arguments: Any) -> list[jax.Array]:
            return self.trace(lowering, weights, arguments)

        types = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in self._inputs]
        lowered = lower_function(engine, types, self.plan.options)
        takes = bool(self.passed), bool(self._entropy)
        return lowered, Convention(self._positions, *takes, lowering.messages, lowered.xla_options)
