"""An engine compiled for one set of sizes."""

import functools
import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from samediff.compiler import disk_cache
from samediff.compiler.device import on_gpu, start_cudnn
from samediff.compiler.lowering import Lowering
from samediff.compiler.passes import AFTER_PRECISION, BEFORE_PRECISION, optimise
from samediff.compiler.passes.constants import fixed_frontier
from samediff.compiler.precision import to_precision
from samediff.compiler.specialise import Program, simplify
from samediff.compiler.xla import Lowered, lower_function, tracing
from samediff.graph import DynamicCustomOp, Literal, SDVariable, VariableType
from samediff.graph.traversal import sorted_ops, sorted_variables
from samediff.graph.types import FLOAT32, describe_type, element_count
from samediff.inference.inspector import Layer, fused_layers
from samediff.inference.plan import Plan
from samediff.inference.profiler import layer_times
from samediff.inference.profiles import Setting
from samediff.inference.transfer import host_copier
from samediff.inference.weights import Weights
from samediff.ops.cnn.windows import Windowed

logger = logging.getLogger("samediff")

# Each argument costs a GPU launch about a microsecond, so weights are compiled in, smallest
# first, up to this many bytes. Beyond it the longer compile is not repaid.
_BAKED_BYTES = 256 << 20

ENGINE_STREAM = 16

Results = tuple[list[jax.Array], jax.Array | None]


def optimised_program(plan: Plan, setting: Setting) -> Program:
    """The plan for these sizes, in its precision. What follows from weights is left to fold."""
    program = plan.signature.specialise(plan.inputs.examples(setting))
    disabled = {*plan.options.disabled_passes, "fold_constants"}
    outputs = optimise(program.outputs, disabled, BEFORE_PRECISION)
    if plan.precision != FLOAT32 or plan.layer_precisions:
        outputs = simplify(to_precision(outputs, plan.precision, plan.layer_precisions))
    return program.with_outputs(optimise(outputs, disabled, AFTER_PRECISION))


class Executable:
    """The compiled code, and how to make its arguments."""

    def __init__(self, plan: Plan, setting: Setting, weights: Weights, reuse_code: bool) -> None:
        self.plan = plan
        if on_gpu() and any(isinstance(op, Windowed) for op in sorted_ops(plan.outputs)):
            start_cudnn()
        program = optimised_program(plan, setting)
        self.outputs = program.outputs
        frontier = fixed_frontier(
            self.outputs, lambda leaf: leaf.kind is not VariableType.PLACEHOLDER
        )
        fixed = sorted((v for v in frontier if not isinstance(v.op, Literal)), key=_bytes)
        budget = _BAKED_BYTES if on_gpu() and not plan.settings.refittable else -1
        baked = int(np.searchsorted(np.cumsum([_bytes(v) for v in fixed]), budget, "right"))
        self._baked, self._passed = fixed[:baked], fixed[baked:]
        is_fixed = set(fixed).__contains__
        fed = {
            program.sources[v]: v
            for v in sorted_variables(self.outputs, is_fixed)
            if v.kind is VariableType.PLACEHOLDER
        }
        placeholders = plan.signature.placeholders
        self._positions = [i for i, x in enumerate(placeholders) if x in fed]
        self._entropy = [fed[plan.graph._entropy]] if plan.graph._entropy in fed else []
        self._inputs = [
            *(fed[placeholders[i]] for i in self._positions),
            *self._passed,
            *self._entropy,
        ]
        self._is_wide = any(v.dtype.itemsize == 8 for v in self._inputs)
        self._bound = weights, weights.folded_on_device(self._passed)
        self.messages: list[str] = []
        self._traceable: tuple[jax.stages.Compiled, list[Layer]] | None = None
        cached = None
        if reuse_code:
            key, self.xla_options = self._cache_key(weights)
            cached = disk_cache.load(key)
        self.was_compiled = cached is None
        self.compiled = cached or self._compile(weights)
        self.to_host = host_copier(self.compiled, plan.options)
        if reuse_code and self.was_compiled:
            disk_cache.store(key, self.compiled)

    def __call__(self, arrays: Sequence[Any], weights: Weights) -> Results:
        """Starts a run on one array per input of the engine."""
        return self._launch(self.compiled, self._arguments(arrays, weights))

    def run_layer_by_layer(
        self, arrays: Sequence[Any], weights: Weights
    ) -> tuple[Results, list[str]]:
        """Runs each node by itself, waits for it and logs it. Also gives the checks' messages."""

        def log(op: DynamicCustomOp, inputs: Sequence[Any], results: Sequence[jax.Array]) -> None:
            if op.args and not any(isinstance(x, jax.core.Tracer) for x in results):
                jax.block_until_ready(results)
                types = ", ".join(describe_type(y.dtype, y.shape) for y in op.outputs)
                logger.info("ran %s (%s): %s", op.name, op.op_name, types)

        lowering = Lowering(self.outputs, self.plan.settings.checks, log)
        with tracing(self.plan.options):
            arguments = [*map(weights.fold, self._baked), *self._arguments(arrays, weights)]
            return self._run(lowering, arguments), lowering.messages

    def run_profiled(
        self, arrays: Sequence[Any], weights: Weights
    ) -> tuple[Results, list[tuple[str, float]]]:
        """Runs under a trace. Also gives each layer's milliseconds."""
        if self._traceable is None:
            # A trace of a CUDA graph does not say which layer a kernel belongs to.
            compiled = (
                self._lower(weights).without_cuda_graphs().compile() if on_gpu() else self.compiled
            )
            # The first run loads the kernels.
            jax.block_until_ready(self._launch(compiled, self._arguments(arrays, weights)))
            self._traceable = compiled, fused_layers(compiled.as_text() or "")
        compiled, layers = self._traceable
        with jax.enable_x64(True):
            arguments = jax.block_until_ready(jax.device_put(self._arguments(arrays, weights)))
        return layer_times(lambda: self._launch(compiled, arguments), layers)

    def persist(self, weights: Weights) -> None:
        """Keeps the compiled code on disk, for the next time that the engine is loaded."""
        disk_cache.store(self._cache_key(weights)[0], self.compiled)

    def bind(self, weights: Weights) -> list[jax.Array]:
        """The weights that are arguments, folded now if they are new."""
        bound = self._bound
        if bound[0] is not weights:
            bound = self._bound = weights, weights.folded_on_device(self._passed)
        return bound[1]

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """The device memory that a run needs besides its inputs, outputs and weights."""
        analysis: Any = self.compiled.memory_analysis()
        return int(analysis.temp_size_in_bytes)

    @functools.cached_property
    def layers(self) -> list[Layer]:
        """The fused layers."""
        return fused_layers(self.compiled.as_text() or "")

    def _launch(self, compiled: Callable[..., Results], arguments: Sequence[Any]) -> Results:
        if not self._is_wide:
            return compiled(*arguments)
        with jax.enable_x64(True):
            return compiled(*arguments)

    def _arguments(self, arrays: Sequence[Any], weights: Weights) -> list[Any]:
        arguments = [arrays[i] for i in self._positions] + self.bind(weights)
        if self._entropy:
            graph = self.plan.graph
            arguments.append(graph._entropy_for(ENGINE_STREAM, graph._next_evaluation()))
        return arguments

    def _run(self, lowering: Lowering, arguments: Sequence[Any]) -> Results:
        values = map(jax.numpy.asarray, arguments)
        results = lowering(dict(zip([*self._baked, *self._inputs], values, strict=True)))
        return results.outputs, results.fault

    def _lower(self, weights: Weights | None) -> Lowered:
        """With no `weights`, those that would be compiled in are arguments too."""
        lowering = Lowering(self.outputs, self.plan.settings.checks)
        constants = [weights.fold(v) for v in self._baked] if weights else []
        inputs = [*self._baked, *self._inputs][len(constants) :]

        def engine(*arguments: Any) -> Results:
            return self._run(lowering, [*constants, *arguments])

        types = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in inputs]
        lowered = lower_function(engine, types, self.plan.options)
        self.messages = lowering.messages
        return lowered

    def _compile(self, weights: Weights) -> jax.stages.Compiled:
        lowered = self._lower(weights)
        self.xla_options = lowered.xla_options
        return lowered.compile()

    def _cache_key(self, weights: Weights) -> tuple[str, dict[str, Any]]:
        """Also gives the XLA options. It folds no weights, which would slow each load."""
        lowered = self._lower(None)
        facts: list[object] = [variable.name for variable in sorted_variables(self.outputs)]
        for v in sorted_variables(self._baked):
            if v.op is not None:
                facts.append((v.op.key, [arg.name for arg in v.op.args]))
            else:
                facts.append(hashlib.sha256(np.ravel(weights.fold(v)).view(np.uint8).data).digest())
        return disk_cache.key_of(lowered, facts), lowered.xla_options


def _bytes(variable: SDVariable) -> int:
    return (element_count(variable.shape) or 0) * variable.dtype.itemsize
