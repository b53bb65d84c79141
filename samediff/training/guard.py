"""Keeps what is not finite out of the weights and the state. A step is made whole or not at all."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from samediff.compiler import cpu_fusion
from samediff.compiler.target import Target
from samediff.compiler.tuning import primitives
from samediff.graph.types import at_least_float32

# Looking at a whole update before storing it made BERT's step a quarter slower.
MOST_ELEMENTS_TO_INSPECT, MOST_VARIABLES_TO_INSPECT = 2**20, 32
# On a CPU, an update with none of these is cheaper to compute again than to keep.
_COSTLY = ("conv_general_dilated", "dot_general", "scan", "sort", "svd", "while")


def to_inspect(groups: Sequence[Sequence[str]], weights: dict[str, jax.Array]) -> set[str]:
    """The variables whose update is looked at first: all, or the smallest of each optimiser's.

    That one shows a fault of the learning rate. The gradients show most of the others.
    """
    sizes = {name: math.prod(w.shape) for name, w in weights.items()}
    if sum(sizes.values()) <= MOST_ELEMENTS_TO_INSPECT and len(sizes) <= MOST_VARIABLES_TO_INSPECT:
        return set(sizes)
    return {min(names, key=lambda name: sizes[name] or math.inf) for names in groups if names}


def inspect(
    gradients: Iterable[jax.Array], squared: bool, new: Any, old: Any, target: Target
) -> tuple[jax.Array, jax.Array]:
    """Whether a gradient, or with `squared` its square, is not finite; if none, `any_ruined`.

    One sum answers both, so that each gradient is read once.
    """
    wide = (x.astype(at_least_float32(x.dtype)) for x in gradients)
    are_finite = (jnp.isfinite(x * x if squared else x) for x in wide)
    marks = [jnp.where(each, jnp.float32(0), jnp.nan) for each in are_finite]
    total = _total(marks + _ruins(new, old), target)
    return jnp.isnan(total), total > 0


def any_ruined(new: Any, old: Any, target: Target) -> jax.Array:
    """Whether an element has ceased to be finite."""
    return _total(_ruins(new, old), target) > 0


def unless_ruined(new: Any, old: Any) -> Any:
    """`new`, with the old value of each element that has ceased to be finite."""
    return jax.tree.map(lambda a, b: jnp.where(_is_ruined(a, b), b, a), new, old)


def select(condition: jax.Array, new: Any, old: Any) -> Any:
    """One of two trees, element by element, which XLA fuses into whatever computes `new`."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


class Update:
    """`compute(*inputs)`, which gives the new weights and state, to look at and then to apply."""

    def __init__(self, compute: Callable[..., Any], inputs: Sequence[Any], target: Target) -> None:
        self._compute = jax.jit(compute) if target.is_cpu else None
        self._inputs, self.result = inputs, (self._compute or compute)(*inputs)

    def applied(
        self, condition: jax.Array, old: tuple[Any, Any], finish: Callable[[Any, Any], Any]
    ) -> Any:
        """`finish(result, old)` if `condition` holds, and else `old`: the weights and the state.

        A GPU would ask the host about a branch; a CPU would copy the moments for a select.
        """
        if (compute := self._compute) is None:
            # The barrier keeps the condition's own arithmetic out of each weight's kernel.
            return select(jax.lax.optimization_barrier(condition), finish(self.result, old), old)
        counts = primitives(compute.trace(*self._inputs).jaxpr.jaxpr)
        is_kept = any(counts[name] for name in _COSTLY)

        def stored(part: int) -> tuple[jax.Array, Any]:
            new = self.result if is_kept else compute(*self._inputs)
            return jnp.bool_(True), finish(new[part], old[part])

        # The weights read the old moments, which a later branch can then overwrite with no copy.
        done, weights = jax.lax.cond(condition, lambda: stored(0), lambda: (False, old[0]))
        return weights, jax.lax.cond(done, lambda: stored(1)[1], lambda: old[1])


def _ruins(new: Any, old: Any) -> list[jax.Array]:
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    return [_is_ruined(*pair).astype(jnp.float32) for pair in pairs]


def _is_ruined(new: jax.Array, old: jax.Array) -> jax.Array:
    """Some optimisers start a best value at infinity, and a weight may be a mask."""
    return jnp.isfinite(old) & ~jnp.isfinite(new)


def _total(arrays: Iterable[jax.Array], target: Target) -> jax.Array:
    """Adding arrays of one shape first saves kernels."""
    totals: dict[tuple[int, ...], jax.Array] = {}
    for x in arrays:
        totals[x.shape] = totals.get(x.shape, 0) + x
    return jnp.asarray(sum(cpu_fusion.total(x, target) for x in totals.values()))
