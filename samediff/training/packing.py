"""Keeps many small arrays in a few between steps.

JAX spends about 10 µs of the host's time on each array that a step replaces. A transformer has
hundreds of biases and their moments, so its GPU would wait for the host.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp

from samediff.graph import DType, SDVariable
from samediff.graph.data import Packed
from samediff.graph.types import concrete
from samediff.training.placement import Placement

# A step copies what is packed, and reading a packed variable takes a launch.
LARGEST_PACKED, FEWEST_PACKED = 2**13, 64
_MOST_IN_A_VECTOR = 12  # XLA takes long to compile hundreds of slices of one array


@dataclass(frozen=True)
class Packing:
    """How a list of arrays is kept: the large ones as they are, and then vectors of the small.

    Attributes:
        shapes: Those of the small arrays, with the place of each in the list, by vector.
    """

    shapes: tuple[tuple[tuple[int, tuple[int, ...]], ...], ...] = ()

    @classmethod
    def of(cls, arrays: Iterable[Any], placement: Placement) -> Self:
        """For arrays of these shapes and dtypes. On several devices each has its own layout."""
        groups: dict[DType, list[tuple[int, tuple[int, ...]]]] = {}
        for i, x in enumerate(arrays):
            if 0 < math.prod(shape := concrete(x.shape)) <= LARGEST_PACKED:
                groups.setdefault(x.dtype, []).append((i, shape))
        vectors = (
            tuple(group[start : start + _MOST_IN_A_VECTOR])
            for group in groups.values()
            if len(group) >= FEWEST_PACKED and not placement.is_spread
            for start in range(0, len(group), _MOST_IN_A_VECTOR)
        )
        return cls(tuple(vectors))

    @functools.cached_property
    def places(self) -> list[int]:
        """Where the small arrays are in the list."""
        return [i for group in self.shapes for i, _ in group]

    def large(self, items: Sequence[Any]) -> list[Any]:
        """The items at the other places."""
        small = set(self.places)
        return [x for i, x in enumerate(items) if i not in small]

    def pack(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """The arrays as they are kept."""
        return self.large(arrays) + _called(_join, self, [arrays[i] for i in self.places])

    def unpack(self, kept: Sequence[jax.Array]) -> list[jax.Array]:
        """Undoes `pack`."""
        count = len(kept) - len(self.shapes)
        large, small = (
            iter(kept[:count]),
            dict(zip(self.places, self.cut(kept[count:]), strict=True)),
        )
        return [small[i] if i in small else next(large) for i in range(count + len(small))]

    def cut(self, vectors: Sequence[jax.Array]) -> list[jax.Array]:
        """The small arrays, in the order of `places`."""
        return _called(_cut, self, vectors)


class PackedVariables:
    """Hands variables to steps, and takes them back. The small ones then share a `Packed`."""

    def __init__(self, variables: Sequence[SDVariable], placement: Placement) -> None:
        self.packing, self._placement = Packing.of(variables, placement), placement
        self._variables, self._large = variables, self.packing.large(variables)
        self._small = [variables[i] for i in self.packing.places]
        self._vectors: Sequence[jax.Array] = ()
        self._packed: Packed | None = None

    def read(self) -> list[jax.Array]:
        """Their arrays as they are kept; packed anew if a small one has been given a value."""
        if any(x._array is not self._packed for x in self._small):
            return self.packing.pack(self._placement.read(self._variables))
        return [*self._placement.read(self._large), *self._vectors]

    def write(self, kept: Sequence[jax.Array]) -> None:
        """Gives them what a step returned."""
        self._placement.write(self._large, kept[: len(self._large)])
        if small := self._small:
            vectors = self._vectors = kept[len(self._large) :]
            cut = self.packing.cut
            self._packed = Packed(
                functools.cache(lambda: dict(zip(small, cut(vectors), strict=True)))
            )
            for variable in small:
                variable._array = self._packed


def _called(
    function: Callable[..., list[jax.Array]], packing: Packing, arrays: Sequence[jax.Array]
) -> list[jax.Array]:
    """Traces `function` if the arrays are traced, and else runs it now, even under a trace."""
    if not arrays:
        return []
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return function(packing, list(arrays))


@functools.partial(jax.jit, static_argnums=0)
def _join(packing: Packing, small: list[jax.Array]) -> list[jax.Array]:
    flat = (x.ravel() for x in small)
    groups = ([*itertools.islice(flat, len(group))] for group in packing.shapes)
    # Without the barrier, XLA computes an update again for each vector, and then copies that.
    return [jnp.concatenate(jax.lax.optimization_barrier(group)) for group in groups]


@functools.partial(jax.jit, static_argnums=0)
def _cut(packing: Packing, vectors: list[jax.Array]) -> list[jax.Array]:
    small = []
    for vector, group in zip(vectors, packing.shapes, strict=True):
        pieces = jax.lax.split(vector, [math.prod(shape) for _, shape in group])
        small += [x.reshape(shape) for x, (_, shape) in zip(pieces, group, strict=True)]
    return small
