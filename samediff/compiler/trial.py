"""Tries a user's op, which has no axis rule, on samples: does a part depend on the rest?"""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import DynamicCustomOp, SDVariable, known_value
from samediff.graph.known import compute
from samediff.graph.rules import Labels
from samediff.graph.subgraph import parameter
from samediff.graph.types import FLOATS, HostArray, concrete

# For each axis of an output: the label that it grows with, and its entries for each of that's.
Growth: TypeAlias = Sequence[tuple[Hashable, int] | None]

# Each is the size of a part, and that of the whole.
_SIZES = (2, 5), (3, 4)
# The ranges of floats in the part and in the rest, for each trial. Many ops are defined only on
# the first range, and unlike entries show up an influence that like ones would hide.
_POSITIVE, _UNIT, _WIDE = (0.5, 2), (-1, 1), (-8, 8)
_RANGES = ((_POSITIVE, _POSITIVE), (_POSITIVE, _WIDE), (_UNIT, _UNIT), (_WIDE, _UNIT))


def tried_labels(
    op: DynamicCustomOp, labels: Sequence[Labels], from_both_ends: bool = False
) -> list[Growth] | None:
    """How the outputs grow with the inputs' axes whose label is not None.

    It is None if the first entries of the results, or `from_both_ends` the last, depend on others.
    """
    names = list(dict.fromkeys(label for own in labels for label in own if label is not None))

    def at(size: int) -> tuple[DynamicCustomOp, dict[Hashable, int]]:
        sizes = {label: size + 4 * i for i, label in enumerate(names)}
        args = [
            parameter(x, tuple(map(sizes.get, own, x.shape))) if sizes.keys() & {*own} else x
            for x, own in zip(op.args, labels, strict=True)
        ]
        return op.rebuilt(args), sizes

    inputs = [[None if label is None else (label, 1) for label in own] for own in labels]
    for part, whole in _SIZES:
        try:
            (few, sizes), (more, larger) = at(part), at(whole)
        except SameDiffError:
            return None
        found = [
            _growth(y, sizes, z, larger) for y, z in zip(few.outputs, more.outputs, strict=True)
        ]
        outputs = [each for each in found if each is not None]
        if len(outputs) < len(found) or not all(
            _agrees(few, more, inputs, outputs, sizes, is_last)
            for is_last in {False, from_both_ends}
        ):
            return None
    return outputs


def _growth(
    y: SDVariable, sizes: Mapping[Hashable, int], z: SDVariable, larger: Mapping[Hashable, int]
) -> Growth | None:
    found: list[tuple[Hashable, int] | None] = []
    for m, n in zip(concrete(y.shape), concrete(z.shape), strict=True):
        fits = [k for k in sizes if m % sizes[k] == 0 and m // sizes[k] * larger[k] == n]
        if m != n and not fits:
            return None
        found.append(None if m == n else (fits[0], m // sizes[fits[0]]))
    return found


def _agrees(
    few: DynamicCustomOp,
    more: DynamicCustomOp,
    inputs: Sequence[Growth],
    outputs: Sequence[Growth],
    sizes: Mapping[Hashable, int],
    is_last: bool,
) -> bool:
    rng = np.random.default_rng(0)

    def part(array: HostArray, growth: Growth) -> HostArray:
        counts = (None if each is None else sizes[each[0]] * each[1] for each in growth)
        return array[(..., *(slice(-n, None) if n and is_last else slice(n) for n in counts))]

    def sample(x: SDVariable, low: float, high: float) -> HostArray:
        shape = concrete(x.shape)
        data = rng.uniform(low, high, shape) if x.dtype in FLOATS else rng.integers(-1, 2, shape)
        return np.asarray(data).astype(x.dtype)

    def drawn(x: SDVariable, growth: Growth, ranges: Sequence[tuple[float, float]]) -> HostArray:
        if not any(growth):
            return sample(x, *_POSITIVE)
        whole = sample(x, *ranges[1])
        part(whole, growth)[...] = part(sample(x, *ranges[0]), growth)
        return whole

    def run(op: DynamicCustomOp, samples: Sequence[HostArray]) -> list[HostArray]:
        pairs = zip(map(known_value, op.args), samples, strict=True)
        return compute(op, [other if known is None else known for known, other in pairs])

    for ranges in _RANGES:
        large = [drawn(x, growth, ranges) for x, growth in zip(more.args, inputs, strict=True)]
        expected = run(few, list(map(part, large, inputs)))
        if not all(map(_is_close, expected, map(part, run(more, large), outputs))):
            return False
    return True


def _is_close(a: HostArray, b: HostArray) -> bool:
    tolerance = 0 if a.dtype not in FLOATS else 1e-5 if a.dtype.itemsize > 2 else 1e-2
    a, b = a.astype(float), b.astype(float)
    return np.allclose(a, b, 0, tolerance * np.abs(a[np.isfinite(a)]).max(initial=0), True)
