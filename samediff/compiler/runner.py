"""Evaluates variables, compiling once for each set of outputs and shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from samediff.compiler.cache import BoundedCache
from samediff.compiler.lowering import Lowering, checked_outputs
from samediff.compiler.options import CompilerOptions
from samediff.compiler.passes import CLEANUP, optimise
from samediff.compiler.specialise import Program, Signature
from samediff.compiler.xla import compile_function, device_error
from samediff.graph import SDVariable, VariableType
from samediff.graph.feeds import read_feeds
from samediff.graph.types import HostArray
from samediff.graph.variable import Feeds

if TYPE_CHECKING:
    from samediff.graph.graph import Graph

EVALUATION_STREAM = 0


class Executable:
    """A program compiled for one signature. Weights are read at each call."""

    def __init__(
        self, signature: Signature, arrays: Sequence[Any], options: CompilerOptions
    ) -> None:
        program = signature.specialise(arrays)
        program = program.with_outputs(optimise(program.outputs, options.disabled_passes))
        position = {placeholder: i for i, placeholder in enumerate(signature.placeholders)}
        sources = program.leaves()
        fed = [leaf for leaf, source in sources.items() if source in position]
        held = [leaf for leaf in sources if leaf.kind is not VariableType.PLACEHOLDER]
        entropy = [leaf for leaf, source in sources.items() if source is source.sd._entropy]
        self.feed_positions = [position[sources[leaf]] for leaf in fed]
        self.weights = [sources[leaf] for leaf in held]
        self.is_random = bool(entropy)
        inputs, lowering = [*fed, *held, *entropy], Lowering(program.outputs)
        self.messages = lowering.messages

        def run(*values: jax.Array) -> list[jax.Array]:
            return lowering(dict(zip(inputs, values, strict=True))).flat

        types = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in inputs]
        self.compiled = compile_function(run, types, options)


class Runner:
    """A graph's executables for `eval`."""

    def __init__(self, sd: Graph, options: CompilerOptions) -> None:
        self.sd, self.options = sd, options
        self.signatures: BoundedCache[Signature] = BoundedCache(options.cache_size)
        self.executables: BoundedCache[Executable] = BoundedCache(options.cache_size)

    def prepare(
        self, feeds: Feeds | None, outputs: tuple[SDVariable, ...], training: bool
    ) -> tuple[Executable, list[Any]]:
        """The executable for these feeds, and its arguments."""
        request = outputs, training, training and self.sd._freezing
        signature = self.signatures.get(request) or self.signatures.fill(
            request, lambda: self._signature(outputs, training)
        )
        arrays = read_feeds(self.sd, signature.placeholders, feeds)
        key = request, signature.key(arrays)
        executable = self.executables.get(key) or self.executables.fill(
            key, lambda: Executable(signature, arrays, self.options)
        )
        arguments: list[Any] = [arrays[i] for i in executable.feed_positions]
        arguments += [weight._on_device() for weight in executable.weights]
        if executable.is_random:
            arguments.append(self.sd._entropy_for(EVALUATION_STREAM, self.sd._next_evaluation()))
        return executable, arguments

    def run(
        self, feeds: Feeds | None, outputs: tuple[SDVariable, ...], training: bool
    ) -> list[HostArray]:
        """The values of `outputs`, as arrays that the caller owns."""
        executable, arguments = self.prepare(feeds, outputs, training)
        try:
            return checked_outputs(executable.compiled.run(arguments), executable.messages)
        except jax.errors.JaxRuntimeError as error:
            raise device_error("run the graph", error) from error

    def _signature(self, outputs: tuple[SDVariable, ...], training: bool) -> Signature:
        """Cleans up first, so that what only a gradient or a dead output reads need not be fed."""
        program = Program.of(outputs, training)
        return Signature(
            program.with_outputs(optimise(program.outputs, self.options.disabled_passes, CLEANUP))
        )
