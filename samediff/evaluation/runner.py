"""Evaluates variables, compiling once for each set of outputs and shapes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from samediff.compiler.data_sizes import is_bulky
from samediff.compiler.driver import Compilation
from samediff.compiler.options import CompilerOptions
from samediff.compiler.phases import OpenProgram, Phase
from samediff.compiler.program import Program, Signature
from samediff.compiler.recipes import EVALUATION, Recipe, cleaned_up
from samediff.compiler.target import Target
from samediff.errors import SameDiffError
from samediff.graph import SDVariable, VariableType
from samediff.graph.data import as_array
from samediff.graph.device import chosen_device
from samediff.graph.feeds import read_feeds
from samediff.graph.rewrite import rewrite
from samediff.graph.types import HostArray
from samediff.graph.variable import Feeds
from samediff.runtime.cache import BoundedCache
from samediff.runtime.executable import (
    Arguments,
    Executable,
    checked_outputs,
    device_error,
)

if TYPE_CHECKING:
    from samediff.graph.graph import Graph


class Runner:
    """A graph's executables for `eval`."""

    def __init__(self, sd: Graph, options: CompilerOptions) -> None:
        self.sd, self.options = sd, options
        self._stand_ins: dict[SDVariable, SDVariable] = {}
        self.signatures: BoundedCache[Signature] = BoundedCache(options.cache_size)
        self.executables: BoundedCache[tuple[Compilation, Executable]] = BoundedCache(
            options.cache_size
        )
        self._open: BoundedCache[OpenProgram] = BoundedCache(options.cache_size)

    def prepare(
        self, feeds: Feeds | None, outputs: tuple[SDVariable, ...], training: bool
    ) -> tuple[Executable, Arguments]:
        """The executable for these feeds, and its arguments. No size may depend on the data."""
        return self._prepare(*self._read(feeds, outputs, training))

    def run(
        self, feeds: Feeds | None, outputs: tuple[SDVariable, ...], training: bool
    ) -> list[HostArray]:
        """The values of `outputs`, as arrays that the caller owns."""
        key, signature, arrays = self._read(feeds, outputs, training)
        try:
            if signature.has_data_sizes:
                return self._run_phases(key, signature, arrays)
            executable, arguments = self._prepare(key, signature, arrays)
            return list(checked_outputs(executable.run(arguments), executable.messages))
        except jax.errors.JaxRuntimeError as error:
            raise device_error("run the graph", error) from error

    def _read(
        self, feeds: Feeds | None, outputs: tuple[SDVariable, ...], training: bool
    ) -> tuple[Hashable, Signature, Sequence[Any]]:
        """What decides the executable, the signature, and its feeds."""
        request: Hashable = outputs, training, training and self.sd._freezing
        overridden: dict[SDVariable, SDVariable] = {}
        if self.sd._interface.optional:
            feeds, overridden = self._with_optional_inputs(feeds)
            request = request, *overridden
        signature = self.signatures.get(request) or self.signatures.fill(
            request,
            lambda: self._signature(
                rewrite(outputs, replace=overridden) if overridden else outputs, training
            ),
        )
        arrays = read_feeds(self.sd, signature.placeholders, feeds)
        return (request, signature.key(arrays), chosen_device()), signature, arrays

    def _prepare(
        self, key: Hashable, signature: Signature, arrays: Sequence[Any]
    ) -> tuple[Executable, Arguments]:
        compilation, executable = self.executables.get(key) or self.executables.fill(
            key, lambda: self._compile(signature, arrays)
        )
        return executable, compilation.arguments(arrays)

    def _run_phases(
        self, key: Hashable, signature: Signature, arrays: Sequence[Any]
    ) -> list[HostArray]:
        def prepare(phase: Phase, feeds: Sequence[Any]) -> tuple[Executable, Arguments]:
            executable, arguments = self._prepare(phase, phase.signature, feeds)
            if arguments.entropy is not None:  # a draw that two phases make must be the same
                entropies.append(arguments.entropy)
                arguments = arguments._replace(entropy=entropies[0])
            return executable, arguments

        def open_program() -> OpenProgram:
            signature.check(arrays)
            return OpenProgram(signature, arrays)

        whole, entropies = self._open.get(key) or self._open.fill(key, open_program), list[Any]()
        return whole.run(arrays, prepare)

    def _with_optional_inputs(
        self, feeds: Feeds | None
    ) -> tuple[Feeds | None, dict[SDVariable, SDVariable]]:
        """The feeds, with a placeholder for each initializer that is fed; and those, by it."""
        if not isinstance(feeds, Mapping):
            return feeds, {}
        given, overridden = dict(feeds), {}
        for x, is_open in self.sd._interface.optional.items():
            for data in [given.pop(key) for key in (x.name, x) if key in given]:
                if is_open:
                    stand_in = self.sd._leaf(x.name, VariableType.PLACEHOLDER, x.dtype, x.shape)
                    overridden[x] = self._stand_ins.setdefault(x, stand_in)
                    given[overridden[x]] = data
                elif not np.array_equal(as_array(data, x.dtype, f"The feed for {x}"), x._stored()):
                    raise SameDiffError(
                        f"The stored value of {x.name!r} decided the graph's form when it was "
                        "imported, so it takes no other. Remove that initializer from the model."
                    )
        return given, overridden

    def _signature(self, outputs: Sequence[SDVariable], training: bool) -> Signature:
        """Cleans up first, so that what only a gradient or a dead output reads need not be fed."""
        program = cleaned_up(Program.of(outputs, training), self.options.disabled_passes)
        return Signature(program, is_data=is_bulky)

    def _compile(
        self, signature: Signature, arrays: Sequence[Any]
    ) -> tuple[Compilation, Executable]:
        compilation = Compilation(
            signature, arrays, Recipe(EVALUATION), Target.local(), self.options
        )
        return compilation, compilation.compile()
