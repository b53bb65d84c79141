"""The compiled training step: forward, backward and a guarded update in one executable."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from samediff.compiler import CompilerOptions, cpu_fusion
from samediff.compiler.device import on_cpu
from samediff.compiler.xla import compile_function
from samediff.graph import SDVariable
from samediff.graph.types import at_least_float32
from samediff.ops.random.keys import as_key
from samediff.training.chunking import IDLE, Chunking
from samediff.training.ledger import GRADIENT_NOT_FINITE, LOSS_NOT_FINITE, Ledger
from samediff.training.objective import Differentiated
from samediff.training.optimiser import Optimiser, Weights, select
from samediff.training.placement import Placement

STEP_STREAM = 1


class Arguments(NamedTuple):
    """What a call takes. The first two are donated, so the step works in place."""

    variables: list[jax.Array]  # the weights, then the running statistics
    slots: list[jax.Array]
    fixed: list[jax.Array]
    ledger: jax.Array
    tally: jax.Array  # the ledger whose tally to go on with
    feeds: list[Any]
    # If given, `feeds` hold the whole data set, and this the row numbers of a batch for each step.
    rows: Any


class Step:
    """One or more updates, compiled for arguments of one signature.

    `compiled` gives the new variables, slots and ledger, and the last loss. A step that fails, and
    every step after it, changes nothing but the ledger's fault.
    """

    def __init__(
        self,
        program: Differentiated,
        optimiser: Optimiser,
        placement: Placement,
        options: CompilerOptions,
        example: Arguments,
        chunking: Chunking,
    ) -> None:
        self.program, self.optimiser = program, optimiser
        self.options, self.chunking = options, chunking
        self.variables = [*program.objective.weights, *program.objective.statistics]
        layouts = [
            [placement.state_sharding(x.shape) for x in arrays]
            for arrays in (example.variables, example.slots)
        ]
        whole = placement.whole_sharding()
        self.compiled = compile_function(
            self._run,
            example,
            options,
            repeats_a_step=chunking.length > 1,
            donate_argnums=(0, 1),
            out_shardings=(*layouts, whole, whole),
        )
        self._whole = whole
        self._checks: Callable[..., jax.Array | None] | None = None

    def check(self, arguments: Arguments) -> jax.Array | None:
        """Starts the index checks alone, which are known long before the step has run."""
        if self._checks is None and not self.program.checked_values():
            self._checks = lambda *_: None
        needed = arguments.variables, arguments.fixed, arguments.feeds, arguments.ledger
        if self._checks is None:

            def fault(variables: Any, fixed: Any, feeds: Any, ledger: Any) -> jax.Array | None:
                values = self._values(variables, fixed, feeds, Ledger.unpack(ledger))
                return self.program.fault(values)

            self._checks = compile_function(fault, needed, self.options, out_shardings=self._whole)
        return self._checks(*needed)

    def _run(self, *given: Any) -> Any:
        variables, slots, fixed, ledger, tally, feeds, rows = Arguments(*given)
        state = variables, slots, Ledger.unpack(ledger).with_tally_of(Ledger.unpack(tally)).pack()
        if rows is None:
            state, loss = self._advance(state, fixed, feeds, True)
            return *state, loss

        def advance(state: Any, numbers: jax.Array) -> Any:
            batch = [jnp.take(x, numbers, 0, mode="clip") if x.ndim else x for x in feeds]
            return self._advance(state, fixed, batch, numbers[0] != IDLE)[0]

        return *self.chunking.loop(advance, state, rows), None

    def _advance(self, state: Any, fixed: Any, feeds: Any, is_wanted: Any) -> tuple[Any, jax.Array]:
        variables, slots, vector = state
        program, ledger = self.program, Ledger.unpack(vector)
        values = self._values(variables, fixed, feeds, ledger)
        loss, gradients, statistics, fault = program(values)

        is_guarded = program.is_scaled or self.optimiser.config.guard_gradients
        overflowed = ~_all_finite(gradients.values()) if is_guarded else jnp.bool_(False)
        # A loss scale that is too large is no failure: the update is skipped, and the scale halved.
        is_hopeless = overflowed & (ledger.scale <= 1) if program.is_scaled else overflowed
        number = jnp.where(is_hopeless, GRADIENT_NOT_FINITE, 0)
        number = jnp.where(jnp.isfinite(loss), number, LOSS_NOT_FINITE)
        failed = ledger._replace(loss=loss, fault=number)
        if fault is not None:
            failed = failed._replace(
                fault=jnp.where(fault[0] > 0, fault[0], number), fault_value=fault[1]
            )
        counted = ledger.counted(loss, program.examples)
        counted = counted.rescaled(overflowed) if program.is_scaled else counted
        runs, is_whole = is_wanted & (ledger.fault == 0), failed.fault == 0
        vector = jnp.where(runs, jnp.where(is_whole, counted.pack(), failed.pack()), vector)

        def updated() -> Any:
            weights, new_slots = self.optimiser.update(
                {x.name: values[x] for x in program.objective.weights},
                slots,
                gradients,
                program.examples,
                loss,
                functools.partial(self._loss_at, values),
            )
            named = weights | statistics
            return [named[x.name] for x in self.variables], new_slots

        return (*_guarded(runs & is_whole & ~overflowed, updated, (variables, slots)), vector), loss

    def _values(
        self, variables: Any, fixed: Any, feeds: Any, ledger: Ledger
    ) -> dict[SDVariable, Any]:
        program, sd = self.program, self.program.objective.sd
        leaves = *self.variables, *program.fixed, *program.objective.signature.placeholders
        values = dict(zip(leaves, (*variables, *fixed, *feeds), strict=True))
        values[program.scale] = ledger.scale.astype(jnp.float32)
        if sd._entropy in set(program.sources.values()):
            key = as_key(jnp.asarray(sd._entropy_for(STEP_STREAM, 0)))
            key = jax.random.fold_in(key, ledger.steps.astype(jnp.int64).astype(jnp.uint32))
            values[sd._entropy] = jax.random.key_data(key)
        return values

    def _loss_at(self, values: dict[SDVariable, Any], weights: Weights) -> jax.Array:
        """The batch's loss at other weights, whose gradient for JAX is the graph's own."""

        def forward(weights: Weights) -> tuple[jax.Array, Weights]:
            with jax.enable_x64(True):
                trial = {x: weights[x.name] for x in self.program.objective.weights}
                return self.program(values | trial)[:2]

        def backward(gradients: Weights, seed: jax.Array) -> tuple[Weights]:
            return ({name: (seed * g).astype(g.dtype) for name, g in gradients.items()},)

        loss = jax.custom_vjp(lambda weights: forward(weights)[0])
        loss.defvjp(forward, backward)
        result: jax.Array = loss(weights)
        return result


def _guarded(condition: jax.Array, new: Callable[[], Any], old: Any) -> Any:
    """A GPU would ask the host about a branch; a CPU would copy the moments for a select."""
    if on_cpu():
        return jax.lax.cond(condition, new, lambda: old)
    # The barrier keeps the condition's own arithmetic out of each weight's kernel.
    return select(jax.lax.optimization_barrier(condition), new(), old)


def _all_finite(arrays: Iterable[jax.Array]) -> jax.Array:
    """A NaN or an infinity survives a sum. Adding arrays of one shape first saves kernels."""
    totals: dict[tuple[int, ...], jax.Array] = {}
    for x in arrays:
        totals[x.shape] = totals.get(x.shape, 0) + x.astype(at_least_float32(x.dtype))
    return jnp.isfinite(sum(map(cpu_fusion.total, totals.values())))
