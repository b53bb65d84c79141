"""An engine compiled for one set of sizes."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax

from samediff.compiler import disk_cache
from samediff.compiler.compiled import Compiled
from samediff.compiler.device import on_gpu, start_cudnn
from samediff.compiler.lowering import Lowering
from samediff.compiler.xla import tracing
from samediff.graph import DynamicCustomOp
from samediff.graph.graph import Graph
from samediff.graph.registry import is_built_in
from samediff.graph.traversal import nested_ops
from samediff.graph.types import describe_type
from samediff.inference.inspector import Layer, fused_layers
from samediff.inference.plan import Plan
from samediff.inference.profiler import layer_times
from samediff.inference.profiles import Setting
from samediff.inference.program import Convention, SizedProgram
from samediff.inference.weights import Weights

logger = logging.getLogger("samediff")

ENGINE_STREAM = 16


class Executable:
    """The compiled code, and how to make its arguments.

    With the `checksum` of the engine's file, the code comes from the disk cache or goes into it.
    """

    def __init__(
        self, plan: Plan, setting: Setting, weights: Weights, checksum: str | None
    ) -> None:
        self._plan, self._setting = plan, setting
        self._traceable: tuple[Compiled, list[Layer]] | None = None
        self._bound: tuple[Weights | None, list[jax.Array]] = None, []
        cached = disk_cache.load(self._cache_key(checksum, weights)) if checksum else None
        self.was_compiled = cached is None
        self.convention: Convention
        self.compiled, self.convention = cached or self._compile(weights)
        if checksum and self.was_compiled:
            self.persist(checksum, weights)
        self.bind(weights)
        if cached and on_gpu():
            start_cudnn().result()

    @functools.cached_property
    def program(self) -> SizedProgram:
        """Its graph, which code from the cache can do without."""
        return SizedProgram(self._plan, self._setting)

    def arguments(self, arrays: Sequence[Any], weights: Weights, graph: Graph) -> list[Any]:
        """What `compiled` takes: from one array per input, and the random bits of `graph`."""
        arguments = [arrays[i] for i in self.convention.feed_positions] + self.bind(weights)
        if self.convention.takes_entropy:
            arguments.append(graph._entropy_for(ENGINE_STREAM, graph._next_evaluation()))
        return arguments

    def run_layer_by_layer(
        self, arguments: Sequence[Any], weights: Weights
    ) -> tuple[list[jax.Array], list[str]]:
        """Runs each node by itself, waits for it and logs it. Also gives the checks' messages."""

        def log(op: DynamicCustomOp, inputs: Sequence[Any], results: Sequence[jax.Array]) -> None:
            if op.args and not any(isinstance(x, jax.core.Tracer) for x in results):
                jax.block_until_ready(results)
                types = ", ".join(describe_type(y.dtype, y.shape) for y in op.outputs)
                logger.info("ran %s (%s): %s", op.name, op.op_name, types)

        lowering = Lowering(self.program.outputs, self._plan.settings.checks, log)
        with tracing(self._plan.options):
            results = self.program.trace(lowering, weights, arguments)
        return results, lowering.messages

    def run_profiled(
        self, arguments: Sequence[Any], weights: Weights
    ) -> tuple[list[jax.Array], list[tuple[str, float]]]:
        """Runs under a trace. Also gives each layer's milliseconds."""
        with jax.enable_x64(True):
            arguments = jax.block_until_ready(jax.device_put(arguments))
        if self._traceable is None:
            compiled = self.compiled
            if on_gpu():  # a trace of a CUDA graph does not say which layer a kernel belongs to
                compiled = self.program.lower(weights)[0].without_cuda_graphs().compile()
            jax.block_until_ready(compiled(*arguments))  # loads the kernels
            self._traceable = compiled, self._layers_of(compiled)
        compiled, layers = self._traceable
        return layer_times(lambda: compiled(*arguments), layers)

    def persist(self, checksum: str, weights: Weights) -> None:
        """Keeps the compiled code on disk, for when the file with this checksum is loaded."""
        if self.was_compiled:  # XLA cannot write out again, whole, what it read from the cache
            disk_cache.store(self._cache_key(checksum, weights), self.compiled, self.convention)

    def bind(self, weights: Weights) -> list[jax.Array]:
        """The weights that are arguments, folded now if they are new."""
        bound = self._bound
        if bound[0] is not weights and self.convention.takes_weights:
            bound = self._bound = weights, weights.folded_on_device(self.program.passed)
        return bound[1]

    @functools.cached_property
    def layers(self) -> list[Layer]:
        """The fused layers."""
        return self._layers_of(self.compiled)

    def _layers_of(self, compiled: Compiled) -> list[Layer]:
        return fused_layers(compiled.xla.as_text() or "", self.program.outputs)

    def _compile(self, weights: Weights) -> tuple[Compiled, Convention]:
        lowered, convention = self.program.lower(weights)
        return lowered.compile(), convention

    def _cache_key(self, checksum: str, weights: Weights) -> str:
        # The file names a user's op, but does not hold its code, which may have changed.
        is_settled = all(map(_is_the_librarys, nested_ops(self._plan.outputs)))
        text = "" if is_settled else self.program.lower(weights)[0].program.as_text()
        return disk_cache.key_of(checksum, sorted(self._setting.items()), text)


def _is_the_librarys(op: DynamicCustomOp) -> bool:
    forward = getattr(op, "forward", None) if "forward_op" in op.attributes else None
    return is_built_in(type(op)) and (forward is None or _is_the_librarys(forward))
