"""How far an engine's precision takes its results from those of float32."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from samediff.compiler import CompilerOptions
from samediff.compiler.lowering import Lowering
from samediff.compiler.passes import PORTABLE, optimise
from samediff.compiler.precision import to_precision
from samediff.compiler.xla import compile_function
from samediff.graph import SDVariable, VariableType
from samediff.graph.rewrite import Variables
from samediff.graph.traversal import dependents, sorted_ops
from samediff.graph.types import FLOATS, HostArray
from samediff.inference.plan import Plan
from samediff.inference.weights import Weights


class Deviation(NamedTuple):
    """The largest absolute error, and the error's norm over that of the exact value."""

    max_abs: float
    relative: float


def deviation(value: HostArray, exact: HostArray) -> Deviation:
    """How far `value` is from `exact`."""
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
    program = plan.signature.specialise(arrays)
    outputs = optimise(program.outputs, plan.options.disabled_passes, PORTABLE)
    fed: dict[SDVariable, Any] = dict(zip(plan.signature.placeholders, arrays, strict=True))
    fed[plan.graph._entropy] = np.zeros(2, np.uint32)
    values = {
        leaf: fed[x] if x in fed else weights.fold(leaf) for leaf, x in program.leaves().items()
    }

    def run(variables: Variables, options: CompilerOptions) -> list[HostArray]:
        lowering, arguments = Lowering(variables, checks=False), list(values.values())
        compiled = compile_function(
            lambda *data: lowering(dict(zip(values, data, strict=True))).outputs, arguments, options
        )
        return compiled.run(arguments)

    ops = sorted_ops(outputs) if per_layer else []
    varying = dependents(ops, (leaf for leaf in values if leaf.kind is VariableType.PLACEHOLDER))
    layers = [y for op in ops if (y := op.outputs[0]) in varying and y.dtype in FLOATS]
    exact = run([*layers, *outputs], dataclasses.replace(plan.options, tf32=False))
    rounded = (
        run(to_precision(layers, plan.precision, plan.layer_precisions), plan.options)
        if layers
        else []
    )
    names = [*(y.name for y in layers), *plan.settings.outputs]
    found = [*rounded, *(results[name] for name in plan.settings.outputs)]
    return dict(zip(names, map(deviation, found, exact), strict=True))
