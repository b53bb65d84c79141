"""Cond: runs one of two subgraphs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp

from samediff.errors import SameDiffError
from samediff.graph import (
    DType,
    DynamicCustomOp,
    Gradients,
    SDVariable,
    Shape,
    Subgraph,
    known_value,
)
from samediff.graph.body import BodyOp, join_bodies
from samediff.graph.effects import current_effects
from samediff.graph.evaluate import evaluate_body
from samediff.graph.rewrite import Variables, rewrite
from samediff.graph.subgraph import enclose, parameter
from samediff.graph.types import BOOL, concrete, is_concrete, may_equal, unify
from samediff.ops.array import zeros, zeros_like
from samediff.ops.control.backward import BodyGradient, present, true_at
from samediff.ops.control.operands import operand_pairs, operands_of, parameters_of, spread, unite


class Absent(DynamicCustomOp):
    """Stands for an output that only the other branch makes. The Cond gives zeros for it."""

    op_name = "absent"
    pinned = True
    listed = False

    def lower(self) -> jax.Array:
        return jnp.zeros((), bool)

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [BOOL]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [()]


def is_absent(output: SDVariable) -> bool:
    """Whether a branch leaves this output to the other."""
    return isinstance(output.op, Absent)


def shared_dims(*shapes: Shape) -> Shape:
    """What is known of a value that has either of two shapes."""
    return tuple(a if a == b else None for a, b in zip(shapes[0], shapes[-1], strict=True))


class Cond(BodyOp):
    """Runs `if_true` or `if_false`, by its first input. Only the branch taken is computed.

    The branches of a `ragged` one may differ in their dims.
    """

    op_name, onnx_name, tensorflow_name = "cond", "If", "If"
    leading = 1
    if_true: Subgraph
    if_false: Subgraph
    family: int
    ragged: bool = False

    @classmethod
    def around(
        cls,
        since: int,
        predicate: SDVariable,
        if_true: Variables,
        if_false: Variables,
        family: int,
        ragged: bool = False,
    ) -> Self:
        """Makes branches of all the nodes that were made after serial number `since`."""
        (a, b), captured = enclose((), if_true, if_false, since=since, keep_all=True)
        return cls.node(predicate, *captured, if_true=a, if_false=b, family=family, ragged=ragged)

    @property
    def branches(self) -> tuple[Subgraph, Subgraph]:
        """Both bodies, the true one first."""
        return self.if_true, self.if_false

    def _candidates(self) -> list[list[SDVariable]]:
        """For each output, the values that the branches give it."""
        pairs = zip(self.if_true.outputs, self.if_false.outputs, strict=True)
        return [[output for output in pair if not is_absent(output)] for pair in pairs]

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [values[0].dtype for values in self._candidates()]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        for a, b in (values for values in self._candidates() if len(values) == 2):
            agree = a.ndim == b.ndim if self.ragged else may_equal(a.shape, b.shape)
            if a.dtype != b.dtype or not agree:
                raise SameDiffError(
                    f"the branches must agree in shape and dtype, but give {a.dtype} {a.shape} "
                    f"and {b.dtype} {b.shape}. Reshape or cast one of them"
                )
        common = shared_dims if self.ragged else unify
        return [common(*(value.shape for value in values)) for values in self._candidates()]

    def lower(self, predicate: jax.Array, *arrays: jax.Array) -> Sequence[jax.Array]:
        effects = current_effects()

        def branch(side: bool) -> list[jax.Array]:
            body = self.branches[not side]
            with effects.taken_if(predicate == side):
                values = evaluate_body(body, *arrays)
            return [
                jnp.zeros(concrete(y.shape), y.dtype) if is_absent(inner) else value
                for value, inner, y in zip(values, body.outputs, self.outputs, strict=True)
            ]

        sides = (effects.threading(partial(branch, side)) for side in (True, False))
        effects.fault, results = jax.lax.cond(predicate, *sides, effects.fault)
        return list(results)

    def shortcut(self, args: Variables) -> Variables | None:
        """A branch that new sizes rule out is not typed for them, as it may not fit them."""
        predicate = None if args[0] is self.args[0] else known_value(args[0])
        taken = None if predicate is None else self.branches[not predicate]
        return None if taken is None or any(map(is_absent, taken.outputs)) else taken(*args[1:])

    def simplify(self) -> Variables | None:
        predicate = known_value(self.args[0])
        if predicate is None:
            return None
        pairs = list(zip(self.branches[not predicate](*self.operands), self.outputs, strict=True))
        if not all(is_concrete(y.shape) for value, y in pairs if is_absent(value)):
            return None
        return [zeros(y.shape, y.dtype) if is_absent(value) else value for value, y in pairs]

    def pull_back(self, gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
        found = [
            BodyGradient(
                body,
                [i for i in present(gradients) if not is_absent(body.outputs[i])],
                true_at(wanted[1:]),
            )
            for body in self.branches
        ]
        reached = sorted({i for gradient in found for i in gradient.results})
        if not reached:
            return [None] * len(self.args)
        residuals = [[v for v in each.residuals(each.body.inputs) if v.op] for each in found]
        stored = self._store_residuals([each.body for each in found], residuals)
        seeds = {i: g for i, g in enumerate(gradients) if g is not None}
        operands = [*self.operands, *stored, *seeds.values()]

        def backward(gradient: BodyGradient, own: Variables, offset: int) -> Subgraph:
            inputs = tuple(map(parameter, operands))
            cotangents = dict(zip(seeds, inputs[len(inputs) - len(seeds) :], strict=True))
            replace = dict(zip(gradient.body.inputs, inputs, strict=False))
            replace |= dict(zip(own, inputs[len(self.operands) + offset :], strict=False))
            replace |= {inner: cotangents[i] for i, inner in gradient.cotangents.items()}
            results = [gradient.results.get(i) for i in reached]
            filled = [
                zeros_like(inputs[i]) if g is None else g
                for i, g in zip(reached, results, strict=True)
            ]
            return Subgraph(inputs, tuple(rewrite(filled, replace=replace)))

        node = Cond.node(
            self.args[0],
            *operands,
            if_true=backward(found[0], residuals[0], 0),
            if_false=backward(found[1], residuals[1], len(residuals[0])),
            family=self.sd._new_family(),
        )
        return [None, *spread(len(self.operands), reached, node.outputs)]

    def _store_residuals(
        self, bodies: Sequence[Subgraph], residuals: Sequence[Variables]
    ) -> Variables:
        """The residuals of both branches, as the outputs of a sibling."""
        a, b = residuals
        if not a and not b:
            return []
        return self.sibling(
            if_true=bodies[0].with_outputs([*a, *(Absent.of() for _ in b)]),
            if_false=bodies[1].with_outputs([*(Absent.of() for _ in a), *b]),
        ).outputs

    def sibling_key(self) -> Hashable:
        return Cond, self.family, self.args[0]

    def merged_with(self, other: Self) -> tuple[Variables, Variables]:
        bodies = []
        for mine, theirs in zip(self.branches, other.branches, strict=True):
            united, stand_ins = unite(
                operand_pairs(self.operands, mine), operand_pairs(other.operands, theirs)
            )
            bodies.append(
                Subgraph(parameters_of(united), tuple(join_bodies(mine, theirs, stand_ins)))
            )
        pairs = list(zip(bodies[0].outputs, bodies[1].outputs, strict=True))
        distinct = list(dict.fromkeys(pairs))
        merged = self.rebuilt(
            [self.args[0], *operands_of(united)],
            if_true=bodies[0].with_outputs(a for a, _ in distinct),
            if_false=bodies[1].with_outputs(b for _, b in distinct),
        )
        outputs = dict(zip(distinct, merged.outputs, strict=True))
        results = [outputs[pair] for pair in pairs]
        return results[: len(self.outputs)], results[len(self.outputs) :]
