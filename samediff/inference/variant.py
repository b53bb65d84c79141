"""One executable of an engine: a bucket's, or that of one of its phases."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax

from samediff.compiler.driver import Compilation
from samediff.compiler.phases import Phase
from samediff.compiler.recipes import Recipe, serving
from samediff.compiler.xla import tracing
from samediff.graph import DynamicCustomOp
from samediff.graph.registry import is_built_in
from samediff.graph.traversal import nested_ops
from samediff.graph.types import describe_type
from samediff.inference.buckets import Bucket
from samediff.inference.inspector import Layer, fused_layers
from samediff.inference.plan import Plan
from samediff.inference.profiler import PROGRAM_NAME, layer_times
from samediff.inference.weights import Weights
from samediff.runtime import disk_cache
from samediff.runtime.device import start_cudnn
from samediff.runtime.executable import Arguments, Executable, Results

logger = logging.getLogger("samediff")

# Each argument costs a GPU launch about a microsecond, so weights are compiled in, smallest
# first, up to this many bytes. Beyond it the longer compile is not repaid.
_BAKED_BYTES = 256 << 20


class Variant:
    """The executable, and how to make its arguments.

    With the `checksum` of the engine's file, the code comes from the disk cache or goes into it.
    """

    def __init__(
        self,
        plan: Plan,
        bucket: Bucket,
        phase: Phase | None,
        weights: Weights,
        checksum: str | None,
        sharing: int,
    ) -> None:
        """It is one of so many that are `sharing` the allowance for weights in their code."""
        self._plan, self._bucket, self._phase, self._sharing = plan, bucket, phase, sharing
        self._setup = disk_cache.describe_setup()  # as it is now, when the code is made
        self._traceable: tuple[Executable, list[Layer]] | None = None
        self._bound: tuple[Weights | None, list[jax.Array]] = None, []
        cached = disk_cache.load(self._cache_key(checksum)) if checksum else None
        self.was_compiled = cached is None
        self.executable = cached or self.compilation.compile()
        if checksum and self.was_compiled:
            self.persist(checksum)
        self.bind(weights)
        if cached and plan.target.is_cuda:
            start_cudnn().result()

    @functools.cached_property
    def compilation(self) -> Compilation:
        """Its optimised graph, which code from the cache can do without."""
        plan = self._plan
        recipe = Recipe(
            serving(plan.precision),
            PROGRAM_NAME,
            weights="folded",
            baked_bytes=0 if plan.settings.refittable else _BAKED_BYTES // self._sharing,
            # Only a check can tell that state outgrows its limit by what the data decides.
            checks=plan.settings.checks or bool(plan.states and plan.signature.has_data_sizes),
        )
        if phase := self._phase:
            return Compilation(
                phase.signature, phase.examples, recipe, plan.target, plan.options, phase.state
            )
        feeds = plan.inputs.examples(dict(self._bucket.sizes))
        return Compilation(plan.signature, feeds, recipe, plan.target, plan.options)

    def run_layer_by_layer(self, arguments: Arguments) -> tuple[Results, Sequence[str]]:
        """Runs each node by itself, waits for it and logs it. Also gives the checks' messages."""

        def log(op: DynamicCustomOp, inputs: Sequence[Any], results: Sequence[jax.Array]) -> None:
            if op.args and not any(isinstance(x, jax.core.Tracer) for x in results):
                jax.block_until_ready(results)
                types = ", ".join(describe_type(y.dtype, y.shape) for y in op.outputs)
                logger.info("ran %s (%s): %s", op.name, op.op_name, types)

        messages: list[str] = []
        with tracing(self._plan.options):
            return self.compilation.call(arguments, messages, log), messages

    def run_profiled(self, arguments: Arguments) -> tuple[Results, list[tuple[str, float]]]:
        """Runs under a trace. Also gives each layer's milliseconds."""
        with jax.enable_x64(True):
            arguments = jax.block_until_ready(jax.device_put(arguments))
        if self._traceable is None:
            code = self.executable
            # A trace of a CUDA graph does not say which layer a kernel belongs to.
            if self._plan.target.is_cuda:
                code = self.compilation.lower().without_cuda_graphs().compile()
            with jax.enable_x64(True):
                spare = jax.tree.map(jax.numpy.copy, arguments.state)
            jax.block_until_ready(code.start(arguments._replace(state=spare)))  # loads the kernels
            self._traceable = code, self._layers_of(code)
        code, layers = self._traceable
        return layer_times(lambda: code.start(arguments), layers)

    def persist(self, checksum: str) -> None:
        """Keeps the compiled code on disk, for when the file with this checksum is loaded."""
        if self.was_compiled:  # XLA cannot write out again, whole, what it read from the cache
            disk_cache.store(self._cache_key(checksum), self.executable)

    def bind(self, weights: Weights) -> list[jax.Array]:
        """The weights that are arguments, folded now if they are new."""
        bound = self._bound
        if bound[0] is not weights and self.executable.needs.weights:
            bound = self._bound = weights, weights.folded_on_device(self.compilation.weights)
        return bound[1]

    @functools.cached_property
    def layers(self) -> list[Layer]:
        """The fused layers."""
        return self._layers_of(self.executable)

    def _layers_of(self, code: Executable) -> list[Layer]:
        return fused_layers(code.xla.as_text() or "", self.compilation.outputs)

    def _cache_key(self, checksum: str) -> str:
        # The file names a user's op, but does not hold its code, which may have changed.
        is_settled = all(map(_is_the_librarys, nested_ops(self._plan.signature.program.outputs)))
        text = "" if is_settled else self.compilation.lower().program.as_text()
        path = self._phase.path if self._phase else ()
        return disk_cache.key_of(self._setup, checksum, self._plan.target, self._bucket, path, text)


def _is_the_librarys(op: DynamicCustomOp) -> bool:
    forward = getattr(op, "forward", None) if "forward_op" in op.attributes else None
    return is_built_in(type(op)) and (forward is None or _is_the_librarys(forward))
