"""Straight-line code for kernels in which every operand of a formula is at the thread's place."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from samediff.compiler.kernels.formulas.primitives import translate
from samediff.compiler.kernels.formulas.values import KernelValue, Kind, in_order, number, spread
from samediff.compiler.kernels.kernel import Refusal
from samediff.graph.effects import Effects, collecting
from samediff.graph.evaluate import evaluate
from samediff.graph.rewrite import Variables
from samediff.graph.types import BOOL, concrete


def formulas(inputs: Variables, outputs: Variables) -> tuple[list[KernelValue], list[KernelValue]]:
    """A value for each of `inputs`, and `outputs` as formulas of those. Checks are left out."""

    def run(*arrays: jax.Array) -> list[jax.Array]:
        with collecting(Effects()):
            return evaluate(outputs, dict(zip(inputs, arrays, strict=True)))

    types = [jax.ShapeDtypeStruct(concrete(x.shape), x.dtype) for x in inputs]
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        traced = jax.make_jaxpr(run)(*types)
    jaxpr = traced.jaxpr
    variables: list[Any] = [*jaxpr.invars, *jaxpr.constvars]
    read = {*(id(x) for equation in jaxpr.eqns for x in equation.invars), *map(id, jaxpr.outvars)}
    # An input that no formula reads may have any dtype.
    known = {
        x: KernelValue(Kind.FIXED, x.aval.shape, x.aval.dtype if id(x) in read else BOOL)
        for x in variables
    }
    for x, constant in zip(variables[len(inputs) :], map(np.asarray, traced.consts), strict=True):
        if constant.size == 1:
            known[x] = spread(number(constant.item(), x.aval.dtype), x.aval.shape, ())
    return [known[x] for x in jaxpr.invars], translate(jaxpr, known)


def statements(
    wanted: Sequence[KernelValue], names: dict[KernelValue, str], rounds: bool = True
) -> list[str]:
    """The lines that compute an element of each value from those in `names`, which they join.

    Unless it `rounds`, 16-bit values keep float32's precision, as they may in XLA's fusions.
    """
    lines = []
    for value in in_order(wanted, names):
        operands = [names[each.value] for each in value.reads]
        if value.is_view:
            names[value] = operands[0]
        elif value.kind is Kind.FORMULA:
            names[value] = f"v{len(names)}"
            code = value.formula.format(*operands)
            code = value.rounded(code) if rounds else code
            lines.append(f"const {value.wide_type} {names[value]} = {code};")
        else:
            raise Refusal("an op holds an array of its own, or mixes its elements")
    return lines


def pointers(name: str, c_types: Sequence[str], are_read: bool = True) -> list[str]:
    """Parameters of a kernel."""
    return [
        f"{'const ' * are_read}{each}* __restrict__ {name}{i}" for i, each in enumerate(c_types)
    ]
