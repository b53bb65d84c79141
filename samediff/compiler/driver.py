"""The one way from a program to an executable: specialise, optimise, lower, compile."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samediff.compiler import xla
from samediff.compiler.job import Job
from samediff.compiler.options import CompilerOptions
from samediff.compiler.passes.constants import compute_fixed, fixed_frontier
from samediff.compiler.program import Signature
from samediff.compiler.recipes import Recipe
from samediff.compiler.state import written_in_place
from samediff.compiler.target import Target
from samediff.graph import Literal, SDVariable, VariableType
from samediff.graph.effects import Effects, Watcher, collecting
from samediff.graph.evaluate import evaluate
from samediff.graph.rewrite import Variables
from samediff.graph.traversal import sorted_variables
from samediff.graph.types import byte_count
from samediff.runtime.executable import EVALUATION_STREAM, Arguments, Executable, Needs, Results


class Compilation:
    """A program for one signature of feeds, after the stages of a recipe.

    Attributes:
        outputs: The optimised nodes.
        sources: The graph's leaf for each of theirs.
        weights: The values that a run takes as its `weights`, in order.
        needs: Which feeds a run takes, and whether it takes entropy.
        job: What the stages decided.
    """

    def __init__(
        self,
        signature: Signature,
        feeds: Sequence[Any],
        recipe: Recipe,
        target: Target,
        options: CompilerOptions,
        state: Sequence[SDVariable | None] = (),
    ) -> None:
        """The last outputs are new `state`. Each takes the place of a placeholder, or of None."""
        self.recipe, self.target, self.options = recipe, target, options
        self.job = Job(target, frozenset(options.disabled_passes), recipe.is_embedded)
        program = signature.specialise(feeds)
        for stage in recipe.stages:
            program = stage(program, self.job)
        if any(x is not None for x in state):
            program = program.with_outputs(written_in_place(program.outputs, state, target))
        self.outputs, self.sources = program.outputs, program.leaves()
        self._donated, self._state_count = [x for x in state if x is not None], len(state)

        self._baked, self.weights = self._divide_weights()
        needed = sorted_variables(self.outputs, {*self._baked, *self.weights}.__contains__)
        fed = {self.sources[v]: v for v in needed if v.kind is VariableType.PLACEHOLDER}
        only_read = fed.keys() - self._donated
        positions = [i for i, x in enumerate(signature.placeholders) if x in only_read]
        self._feeds = [fed[signature.placeholders[i]] for i in positions]
        self._entropy = fed.get(self.outputs[0].sd._entropy)
        self.needs = Needs(positions, bool(self.weights), self._entropy is not None)

    def arguments(self, feeds: Sequence[Any]) -> Arguments:
        """The arguments of a run on the graph's present weights, with its next random bits."""
        sd, entropy = self.outputs[0].sd, None
        if self.needs.entropy:
            entropy = sd._entropy_for(EVALUATION_STREAM, sd._next_evaluation())
        return Arguments(
            [feeds[i] for i in self.needs.feed_positions],
            [self.sources[leaf]._on_device() for leaf in self.weights],
            entropy=entropy,
        )

    def call(
        self, arguments: Arguments, messages: list[str], watch: Watcher | None = None
    ) -> Results:
        """The program as a JAX function. The messages of its checks are added to `messages`."""
        values = dict(zip(self._feeds, arguments.feeds, strict=True))
        values.update(zip(self.weights, arguments.weights, strict=True))
        values.update(zip(self._donated, arguments.state, strict=True))
        values.update((v, compute_fixed(v, self._stored)) for v in self._baked)
        if self._entropy is not None:
            values[self._entropy] = arguments.entropy
        arrays = {v: jnp.asarray(x, v.dtype) for v, x in values.items()}
        results, _, fault = self.trace(arrays, messages, watch=watch)
        if not self._state_count:
            return Results(results, fault=fault)
        return Results(results[: -self._state_count], results[-self._state_count :], fault)

    def trace(
        self,
        values: Mapping[SDVariable, Any],
        messages: list[str],
        outputs: Variables | None = None,
        watch: Watcher | None = None,
    ) -> Results:
        """Runs the nodes as JAX operations."""
        known, fault = len(messages), jnp.zeros(2, jnp.int64) if self.recipe.checks else None
        with collecting(effects := Effects(fault, messages, watch or self.recipe.watch)):
            results = evaluate(self.outputs if outputs is None else outputs, values)
        return Results(results, fault=effects.fault if messages[known:] else None)

    def lower(self) -> xla.Lowered:
        """What XLA is given for `call`."""

        def type_of(v: SDVariable) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(v.shape, v.dtype)

        example = Arguments(
            list(map(type_of, self._feeds)),
            list(map(type_of, self.weights)),
            list(map(type_of, self._donated)) or (),
            None if self._entropy is None else type_of(self._entropy),
        )
        messages: list[str] = []
        lowered = xla.lower(
            lambda given: self.call(given, messages),
            example,
            self.target,
            self.options,
            name=self.recipe.name,
            keeps_fences=bool(self._donated),
        )
        return lowered._replace(needs=self.needs, messages=messages)

    def compile(self) -> Executable:
        """The executable."""
        return self.lower().compile()

    def _divide_weights(self) -> tuple[Variables, Variables]:
        """The values to write into the code, and those to pass."""

        def is_held(leaf: SDVariable) -> bool:
            return leaf.kind is not VariableType.PLACEHOLDER

        if self.recipe.weights == "read":
            return [], list(filter(is_held, self.sources))
        frontier = fixed_frontier(self.outputs, is_held)
        fixed = sorted((v for v in frontier if not isinstance(v.op, Literal)), key=byte_count)
        budget = (self.target.is_cuda and self.recipe.baked_bytes) or -1
        count = int(np.searchsorted(np.cumsum([byte_count(v) for v in fixed]), budget, "right"))
        return fixed[:count], fixed[count:]

    def _stored(self, leaf: SDVariable) -> Any:
        return np.asarray(self.sources[leaf]._stored())
