"""The compiled training step: forward, backward and a guarded update in one executable."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from samediff.compiler import xla
from samediff.graph import SDVariable
from samediff.ops.random.keys import as_key
from samediff.runtime.executable import STEP_STREAM, Arguments, Executable, Results
from samediff.training import guard
from samediff.training.chunking import IDLE, Chunking
from samediff.training.ledger import (
    GRADIENT_NOT_FINITE,
    LOSS_NOT_FINITE,
    STATE_NOT_FINITE,
    UPDATE_NOT_FINITE,
    Ledger,
)
from samediff.training.objective import Differentiated
from samediff.training.optimiser import Optimiser
from samediff.training.packing import Packing
from samediff.training.placement import Placement
from samediff.training.update_rule import NamedArrays


class StepFeeds(NamedTuple):
    """The feeds of a step's `Arguments`."""

    ledger: jax.Array
    tally: jax.Array  # the ledger whose tally to go on with
    batch: list[Any]
    # If given, `batch` holds the whole data set, and this the row numbers of a batch for each step.
    rows: Any


class StepState(NamedTuple):
    """The state of a step's `Arguments` and `Results`. Each list has its own `Packing`."""

    variables: list[Any]  # the weights, then those that have a rule
    slots: list[Any]


class Step:
    """One or more updates, compiled for arguments of one signature.

    Its weights are the variables that it leaves alone. Its outputs are the new ledger, the last
    loss and the taps, which have a first axis of steps if it was given rows. A step that fails, and
    every step after it, changes nothing but the ledger's fault.
    """

    def __init__(
        self,
        program: Differentiated,
        optimiser: Optimiser,
        placement: Placement,
        example: Arguments,
        chunking: Chunking,
        packings: tuple[Packing, Packing],
    ) -> None:
        self.program, self.optimiser = program, optimiser
        self.target, self.options = program.compilation.target, program.compilation.options
        self.chunking, self._packings = chunking, packings
        self.variables = [*program.objective.weights, *program.objective.updated]
        self._whole = placement.whole_sharding()
        shardings = [[placement.state_sharding(x.shape) for x in each] for each in example.state]
        layout = Results([self._whole] * 3, StepState(*shardings))
        self.executable = xla.lower(
            self._run, example, self.target, self.options, layout, chunking.length > 1
        ).compile()
        self._may_fail = bool(program.checked_values())
        self._checks: Executable | None = None

    def check(self, arguments: Arguments) -> jax.Array | None:
        """Starts the index checks alone, which are known long before the step has run."""
        if not self._may_fail:
            return None
        # The state must outlive this run, so it goes in as weights.
        reading = Arguments(
            arguments.feeds, [StepState(*arguments.state).variables, arguments.weights]
        )
        if self._checks is None:
            layout = Results((), fault=self._whole)
            self._checks = xla.lower(
                self._fault, reading, self.target, self.options, layout
            ).compile()
        fault: jax.Array | None = self._checks.start(reading).fault
        return fault

    def _fault(self, arguments: Arguments) -> Results:
        feeds, (variables, fixed) = StepFeeds(*arguments.feeds), arguments.weights
        variables = self._packings[0].unpack(variables)
        values = self._values(variables, fixed, feeds.batch, Ledger.unpack(feeds.ledger))
        return Results((), fault=self.program.fault(values))

    def _run(self, arguments: Arguments) -> Results:
        (ledger, tally, feeds, rows), fixed = arguments.feeds, arguments.weights
        start = Ledger.unpack(ledger).with_tally_of(Ledger.unpack(tally))
        state = (*map(Packing.unpack, self._packings, arguments.state), start.pack())
        if rows is None:
            state, loss, taps = self._advance(state, fixed, feeds, True)
            return Results([state[2], loss, taps], self._packed(state))

        def advance(carry: Any, numbers: jax.Array) -> Any:
            state, stacks = carry
            done = (Ledger.unpack(state[2]).steps - start.steps).astype(jnp.int32)
            batch = [jnp.take(x, numbers, 0, mode="clip") if x.ndim else x for x in feeds]
            state, _, taps = self._advance(state, fixed, batch, numbers[0] != IDLE)
            return state, [stack.at[done].set(x) for stack, x in zip(stacks, taps, strict=True)]

        stacks = [jnp.zeros((len(rows), *x.shape), x.dtype) for x in self.program.parts.taps]
        state, stacks = self.chunking.loop(advance, (state, stacks), rows)
        return Results([state[2], None, stacks], self._packed(state))

    def _packed(self, state: Any) -> StepState:
        return StepState(*map(Packing.pack, self._packings, state))

    def _advance(
        self, state: Any, fixed: Any, feeds: Any, is_wanted: Any
    ) -> tuple[Any, jax.Array, Sequence[jax.Array]]:
        variables, slots, vector = state
        program, ledger = self.program, Ledger.unpack(vector)
        values = self._values(variables, fixed, feeds, ledger)
        weights = {x.name: values[x] for x in program.objective.weights}
        values = self._with_weights(values, self.optimiser.at_gradient(weights, slots))
        loss, gradients, updates, taps, fault = program(values)
        compute = functools.partial(
            self.optimiser.update,
            examples=program.examples,
            loss_at=functools.partial(self._loss_at, values),
        )
        update = guard.Update(compute, (weights, slots, gradients, loss), self.target)

        is_guarded = program.is_scaled or self.optimiser.config.guard_gradients
        overflowed, is_ruined = jnp.bool_(False), jnp.bool_(False)
        if is_guarded:
            overflowed, is_ruined = self._inspect(gradients, update.result, (weights, slots))
        before = {x.name: values[x] for x in program.objective.updated}
        has_bad_state = guard.any_ruined(updates, before, self.target)
        number = jnp.where(has_bad_state, STATE_NOT_FINITE, is_ruined * UPDATE_NOT_FINITE)
        # A loss scale that is too large is no failure: the update is skipped, and the scale halved.
        is_hopeless = ledger.scale <= 1 if program.is_scaled else True
        number = jnp.where(overflowed, is_hopeless * GRADIENT_NOT_FINITE, number)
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

        succeeds = runs & is_whole & ~overflowed
        finish = guard.unless_ruined if is_guarded else lambda new, old: new
        weights, slots = update.applied(succeeds, (weights, slots), finish)
        named = weights | guard.select(succeeds, updates, before)
        return ([named[x.name] for x in self.variables], slots, vector), loss, taps

    def _inspect(self, gradients: NamedArrays, new: Any, old: Any) -> tuple[jax.Array, jax.Array]:
        """Whether a gradient is not finite, and whether the update from `old` to `new` is not."""
        optimiser, config = self.optimiser, self.optimiser.config
        names = guard.to_inspect([rule.names for rule in optimiser.rules], gradients)
        is_seen = [slot.variable is None or slot.variable.name in names for slot in optimiser.slots]

        def seen(weights: NamedArrays, slots: Any) -> Any:
            return [weights[name] for name in sorted(names)], [*itertools.compress(slots, is_seen)]

        # A square that overflows would ruin a moment that is not inspected.
        squared = len(names) < len(gradients) and not (config.clip_norm or config.clip_value)
        return guard.inspect(gradients.values(), squared, seen(*new), seen(*old), self.target)

    def _with_weights(
        self, values: dict[SDVariable, Any], weights: NamedArrays
    ) -> dict[SDVariable, Any]:
        return values | {x: weights[x.name] for x in self.program.objective.weights}

    def _values(
        self, variables: Any, fixed: Any, feeds: Any, ledger: Ledger
    ) -> dict[SDVariable, Any]:
        program, sd = self.program, self.program.objective.sd
        leaves = *self.variables, *program.fixed, *program.objective.signature.placeholders
        values = dict(zip(leaves, (*variables, *fixed, *feeds), strict=True))
        values[program.scale] = ledger.scale.astype(jnp.float32)
        values[sd._step] = ledger.steps.astype(jnp.int32)
        if sd._entropy in set(program.sources.values()):
            key = as_key(jnp.asarray(sd._entropy_for(STEP_STREAM, 0)))
            key = jax.random.fold_in(key, ledger.steps.astype(jnp.int64).astype(jnp.uint32))
            values[sd._entropy] = jax.random.key_data(key)
        return values

    def _loss_at(self, values: dict[SDVariable, Any], weights: NamedArrays) -> jax.Array:
        """The batch's loss at other weights, whose gradient for JAX is the graph's own."""

        def forward(weights: NamedArrays) -> tuple[jax.Array, NamedArrays]:
            with jax.enable_x64(True):
                return self.program(self._with_weights(values, weights))[:2]

        def backward(gradients: NamedArrays, seed: jax.Array) -> tuple[NamedArrays]:
            return ({name: (seed * g).astype(g.dtype) for name, g in gradients.items()},)

        loss = jax.custom_vjp(lambda weights: forward(weights)[0])
        loss.defvjp(forward, backward)
        result: jax.Array = loss(weights)
        return result
