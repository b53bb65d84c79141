"""How far an engine's precision takes its results from those of float32."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from samediff.compiler import CompilerOptions
from samediff.compiler.driver import Compilation
from samediff.compiler.job import Job
from samediff.compiler.phases import OpenProgram
from samediff.compiler.program import Program, Signature
from samediff.compiler.recipes import FUSE, Recipe, Stage, precision
from samediff.errors import SameDiffError
from samediff.graph.traversal import fed_values, sorted_ops
from samediff.graph.types import FLOATS, HostArray
from samediff.inference.plan import Plan
from samediff.inference.weights import Weights
from samediff.runtime.executable import Arguments, Executable


class Deviation(NamedTuple):
    """The largest absolute error, and the error's norm over that of the exact value."""

    max_abs: float
    relative: float


def deviation(value: HostArray, exact: HostArray) -> Deviation:
    """How far `value` is from `exact`."""
    if np.shape(value) != np.shape(exact):  # rounding changed a size that the data decides
        return Deviation(np.inf, np.inf)
    value, exact = np.asarray(value, float).ravel(), np.asarray(exact, float).ravel()
    error = np.subtract(value, exact, np.zeros_like(exact), where=value != exact)
    scale = np.linalg.norm(exact[np.isfinite(exact)])
    return Deviation(
        float(np.abs(error).max(initial=0)), float(np.linalg.norm(error) / (scale or 1))
    )


def compare(
    plan: Plan,
    weights: Weights,
    arrays: Sequence[Any],
    results: dict[str, HostArray],
    per_layer: bool,
) -> dict[str, Deviation]:
    """The deviations of the engine's `results`; with `per_layer`, of each node before them."""

    def run(stages: Sequence[Stage], options: CompilerOptions) -> list[tuple[str, HostArray]]:
        def compiled(signature: Signature, feeds: Sequence[Any]) -> tuple[Executable, Arguments]:
            compilation = Compilation(
                signature, feeds, Recipe(stages, checks=False), plan.target, options
            )
            names[:] = [y.name for y in compilation.outputs]
            return compilation.compile(), Arguments(
                [feeds[i] for i in compilation.needs.feed_positions],
                list(map(weights.fold, compilation.weights)),
                entropy=np.zeros(2, np.uint32) if compilation.needs.entropy else None,
            )

        names: list[str] = []
        if plan.signature.has_data_sizes:
            whole = OpenProgram(plan.signature, arrays)
            values = whole.run(arrays, lambda phase, feeds: compiled(phase.signature, feeds))
        else:
            executable, arguments = compiled(plan.signature, arrays)
            values = list(executable.run(arguments).outputs)
        return list(zip(names, values, strict=False))

    if per_layer and plan.signature.has_data_sizes:
        raise SameDiffError(
            "per_layer needs sizes that no data decides. Compare the outputs alone."
        )
    exactly, found = dataclasses.replace(plan.options, tf32=False), {}
    if per_layer:
        taps = FUSE, _tap_layers
        pairs = zip(
            run((*taps, precision(plan.precision)), plan.options), run(taps, exactly), strict=True
        )
        layers = list(pairs)[: -len(plan.outputs) - len(plan.states)]
        found = {name: deviation(value, exact) for (_, value), (name, exact) in layers}
    # With no pass, so that a fault in one shows too.
    for name, (_, exact) in zip(plan.settings.outputs, run((), exactly), strict=False):
        found[name] = deviation(results[name], exact)
    return found


def _tap_layers(program: Program, job: Job) -> Program:
    """A stage that puts each float value that the feeds change in front of the outputs."""
    ops = sorted_ops(program.outputs)
    varying = fed_values(ops, program.leaves())
    layers = [y for op in ops if (y := op.outputs[0]) in varying and y.dtype in FLOATS]
    return program.with_outputs([*layers, *program.outputs])
