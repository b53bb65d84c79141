"""The compiled training step: forward, backward and update in one executable."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from samediff.compiler import CompilerOptions
from samediff.compiler.lowering import Lowering
from samediff.compiler.passes import BEFORE_GRADIENTS, optimise
from samediff.compiler.specialise import Program, Signature, simplify
from samediff.compiler.xla import compile_function
from samediff.errors import SameDiffError
from samediff.graph import SDVariable, VariableType
from samediff.graph.autodiff import gradients
from samediff.graph.body import merge_siblings_everywhere
from samediff.graph.context import deriving
from samediff.graph.traversal import nested_ops
from samediff.ops.array import zeros_like
from samediff.ops.training_mode import TrackAverage
from samediff.training.config import TrainingConfig


class State(NamedTuple):
    """What a step changes. Its buffers are donated, so the step works in place."""

    weights: dict[str, jax.Array]
    statistics: dict[str, jax.Array]
    optimizer: Any


class Objective:
    """The losses in training mode, and the variables that a step changes."""

    def __init__(self, losses: Sequence[SDVariable]) -> None:
        sd = losses[0].sd
        self.signature = Signature(program := Program.of(losses, training=True))
        candidates = {leaf: x for leaf, x in program.leaves().items() if x.trainable}
        found = gradients(program.outputs, list(candidates))
        self.weights = {
            x.name: x for x, g in zip(candidates.values(), found, strict=True) if g is not None
        }
        tracked = (
            sd[op.state] for op in nested_ops(program.outputs) if isinstance(op, TrackAverage)
        )
        self.statistics = {
            x.name: x for x in tracked if x.kind is VariableType.VARIABLE and not x._frozen
        }
        if not self.weights:
            raise SameDiffError(
                "No gradient reaches a trainable variable. Ask sd.explain_gradient(loss, w) why."
            )
        if unreached := [
            x.name for x in sd.variables() if x.trainable and x.name not in self.weights
        ]:
            warnings.warn(
                f"No gradient reaches {', '.join(unreached)}, so training leaves them as they are.",
                stacklevel=5,
            )


class Step:
    """One update, compiled for one signature of feeds."""

    def __init__(
        self,
        objective: Objective,
        config: TrainingConfig,
        options: CompilerOptions,
        state: State,
        arrays: Sequence[Any],
    ) -> None:
        program = objective.signature.specialise(arrays)
        losses = optimise(program.outputs, options.disabled_passes, BEFORE_GRADIENTS)
        by_name = {x.name: leaf for leaf, x in program.sources.items()}
        trained = [by_name[name] for name in objective.weights]
        with deriving(losses[0].sd, "grad"):
            found = [
                zeros_like(x) if g is None else g
                for g, x in zip(gradients(losses, trained), trained, strict=True)
            ]
        outputs = simplify(merge_siblings_everywhere([*losses, *found]))
        program = program.with_outputs(optimise(outputs, options.disabled_passes))
        sources, lowering = program.leaves(), Lowering(program.outputs)
        changed = {*objective.weights.values(), *objective.statistics.values()}
        self.fixed = [
            x
            for x in sources.values()
            if x.kind is not VariableType.PLACEHOLDER and x not in changed
        ]
        self.messages = lowering.messages

        def step(
            state: State, fixed: Sequence[Any], feeds: Sequence[Any], entropy: jax.Array
        ) -> Any:
            values = dict(
                zip((*self.fixed, *objective.signature.placeholders), (*fixed, *feeds), strict=True)
            )
            values |= {x: state.weights[name] for name, x in objective.weights.items()}
            values |= {x: state.statistics[name] for name, x in objective.statistics.items()}
            values[losses[0].sd._entropy] = entropy
            results = lowering({leaf: values[x] for leaf, x in sources.items()}, state.statistics)
            loss = sum(jnp.sum(each) for each in results.outputs[: len(losses)])
            found = dict(zip(objective.weights, results.outputs[len(losses) :], strict=True))
            updates, optimizer = config.optimizer.update(found, state.optimizer, state.weights)
            weights = {
                name: (w + updates[name]).astype(w.dtype) for name, w in state.weights.items()
            }
            optimizer = jax.tree.map(
                lambda new, old: new.astype(old.dtype), optimizer, state.optimizer
            )
            return State(weights, results.state, optimizer), loss, results.fault

        example = (
            state,
            [x._on_device() for x in self.fixed],
            list(arrays),
            losses[0].sd._entropy_for(0, 0),
        )
        self.compiled = compile_function(step, example, options, donate_argnums=0)
