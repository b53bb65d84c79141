"""A loop's body as formulas."""

from dataclasses import dataclass
from typing import Any

from jax.extend.core import Jaxpr

from samediff.compiler.kernels.formulas.primitives import translate
from samediff.compiler.kernels.formulas.values import KernelValue, Kind, in_order


@dataclass
class Trip:
    """What one trip reads, computes and writes. `values` are in an order in which they can run."""

    carries: list[KernelValue]
    slices: list[KernelValue]
    fixed: list[KernelValue]
    following: list[KernelValue]  # the next carries
    stacked: list[KernelValue]
    values: list[KernelValue]


def body_of(jaxpr: Jaxpr, carries: int, sequences: int) -> Trip:
    """The formulas of a body whose inputs are carries, slices and then fixed values."""
    variables: list[Any] = [*jaxpr.invars, *jaxpr.constvars]
    kinds = [Kind.CARRY] * carries + [Kind.SLICE] * sequences + [Kind.FIXED] * len(variables)
    inputs = [
        KernelValue(kind, x.aval.shape, x.aval.dtype)
        for x, kind in zip(variables, kinds, strict=False)
    ]
    outputs = translate(jaxpr, dict(zip(variables, inputs, strict=True)))
    return Trip(
        inputs[:carries],
        inputs[carries : carries + sequences],
        inputs[carries + sequences :],
        outputs[:carries],
        outputs[carries:],
        in_order([*inputs, *outputs]),
    )
