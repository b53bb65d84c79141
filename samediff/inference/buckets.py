"""The few ranges of sizes that an engine compiles for its padded dims."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from samediff.compiler.phases import Formula, OpenDims, OpenProgram
from samediff.errors import SameDiffError, suggest
from samediff.inference.derived_dims import NamedFormula, forced_sums
from samediff.inference.plan import Plan
from samediff.inference.profiles import Extent, InputSizes, at_bound

MOST_BUCKETS = 256
# Whether one dim is a sum of others shows at this many of the smallest sizes of each.
_PROBED_SIZES, _MOST_PROBED_DIMS = 12, 5


class Bucket(NamedTuple):
    """What one executable serves.

    Attributes:
        sizes: Those of each dynamic input, with a padded dim's name in its place.
        ranges: The sizes that each padded dim may have.
        derived: The padded dims that follow from those.
        limits: For each input that is state, its position and its largest shape.
    """

    sizes: tuple[tuple[str, Extent], ...]
    ranges: tuple[tuple[str, range], ...] = ()
    derived: tuple[tuple[str, Formula], ...] = ()
    limits: tuple[tuple[int, Extent], ...] = ()

    def open(self, plan: Plan) -> OpenProgram:
        """The plan's program at these sizes."""
        dims = OpenDims(dict(self.ranges), dict(self.derived))
        examples = plan.inputs.examples(dict(self.sizes))
        return OpenProgram(plan.signature, examples, dims, dict(self.limits))

    def __str__(self) -> str:
        ranges = (f"{name} {each[0]}..{each[-1]}" for name, each in self.ranges)
        return ", ".join(ranges) or str(dict(self.sizes))


class Buckets:
    """Those of one profile."""

    def __init__(self, plan: Plan, profile: int) -> None:
        self._plan, self._profile = plan, plan.profiles[profile]
        inputs = plan.inputs
        self._shapes = {
            x.name: x.shape for x in inputs.placeholders if x.name not in inputs.shape_inputs
        }
        largest = at_bound(self._profile, "max")
        self._limits = tuple(
            (i, largest.get(x.name, x.shape))
            for i, x in enumerate(inputs.placeholders)
            if x.name in plan.states
        )
        self.least, self._usual, self.most = (
            inputs.dims_of(at_bound(self._profile, bound)) for bound in ("min", "opt", "max")
        )
        fed = (shape for name, shape in self._shapes.items() if name not in plan.states)
        self._growing = self.most.keys() - {dim for shape in fed for dim in shape}
        self._check(plan.padded_dims)
        self._derived = self._find_derived(list(plan.padded_dims))
        self._ranges = {
            name: self._ranges_of(name, sizes)
            for name, sizes in plan.padded_dims.items()
            if name not in self._derived
        }

    def __len__(self) -> int:
        return math.prod(map(len, self._ranges.values()))

    def planned(self) -> Iterator[Bucket]:
        """Those to compile ahead: every range of each padded dim, with the other dims at `opt`."""
        if self._profile.keys() == {*self._plan.inputs.dynamic}:
            for ranges in itertools.product(*self._ranges.values()):
                yield self._bucket(at_bound(self._profile, "opt"), ranges)

    def exact(self, input_sizes: InputSizes) -> Bucket:
        """The one that serves these sizes alone."""
        sizes = tuple((name, input_sizes[name]) for name in self._plan.inputs.dynamic)
        return Bucket(sizes, limits=self._limits)

    def holding(self, input_sizes: InputSizes) -> list[Bucket]:
        """The padded ones that these sizes fit into, smallest first."""
        dims = self._plan.inputs.dims_of(input_sizes)
        if not self._ranges or any(f(dims) != dims[name] for name, f in self._derived.items()):
            return []
        fitting = ([r for r in ranges if dims[name] in r] for name, ranges in self._ranges.items())
        return [self._bucket(input_sizes, ranges) for ranges in itertools.product(*fitting)]

    def _bucket(self, input_sizes: InputSizes, ranges: Sequence[range]) -> Bucket:
        named = tuple(zip(self._ranges, ranges, strict=True))
        sizes = self._opened(input_sizes, [*self._ranges, *self._derived])
        return Bucket(sizes, named, tuple(self._derived.items()), self._limits)

    def _opened(self, given: InputSizes, names: Sequence[str]) -> tuple[tuple[str, Extent], ...]:
        def opened(name: str) -> Extent:
            pairs = zip(self._shapes.get(name, given[name]), given[name], strict=True)
            return tuple(str(dim) if dim in names else size for dim, size in pairs)

        return tuple((name, opened(name)) for name in self._plan.inputs.dynamic)

    def _check(self, padded: Mapping[str, object]) -> None:
        names = sorted({d for shape in self._shapes.values() for d in shape if isinstance(d, str)})
        for name in padded:
            if name not in names:
                raise SameDiffError(
                    f"No input has a dim named {name!r}. {suggest(str(name), names)}"
                )
        if padded and not self._profile:
            option = "padded_dims" if self._plan.settings.batch_dim is None else "batch_dim"
            raise SameDiffError(f"{option} needs profiles, which give the range of sizes.")

    def _ranges_of(self, name: str, given: Sequence[int] | None) -> list[range]:
        least, most = self.least[name], self.most[name]
        if given is not None:
            sizes = set(given)
        elif name in self._growing:  # a cache that moved to a larger room would be copied
            sizes = set()
        else:
            sizes = {self._usual[name], *(1 << n for n in range(most.bit_length()))}
        ends = sorted({most, *(size for size in sizes if least <= size < most)})
        # State that is about to outgrow a room moves to the next while it is still small.
        starts = [least if name in self._growing else end + 1 for end in ends]
        return [range(start, end + 1) for start, end in zip([least, *starts], ends, strict=False)]

    def _find_derived(self, padded: Sequence[str]) -> dict[str, Formula]:
        varying = sorted(name for name in self.most if self.least[name] < self.most[name])
        others = [name for name in varying if name not in padded]
        found: dict[str, Formula] = {
            name: formula for name in others if (formula := NamedFormula(name)).reads_only(padded)
        }
        listed = [name for name in padded if name in varying]
        if not listed or not (len(listed) > 1 or found or self._limits):
            return found
        for names in dict.fromkeys([(*listed, *others), (*listed, *found)]):
            if 1 < len(names) <= _MOST_PROBED_DIMS:
                with contextlib.suppress(SameDiffError):
                    return self._forced(names, padded, found)
        return found

    def _forced(
        self, names: Sequence[str], padded: Sequence[str], named: Mapping[str, Formula]
    ) -> dict[str, Formula]:
        """What the graph needs comes before what a name says: "past + 1" may have more tokens."""
        ranges = {k: range(self.least[k], self.most[k] + 1)[:_PROBED_SIZES] for k in names}
        probe = Bucket(self._opened(at_bound(self._profile, "opt"), names), tuple(ranges.items()))
        candidates = [name for name in reversed(names) if name not in self._growing]
        sums = forced_sums(probe.open(self._plan), ranges, candidates)
        usable = {k: f for k, f in sums.items() if all(term in padded for term, _ in f.terms)}
        return {**usable, **{k: f for k, f in named.items() if k not in usable}}
