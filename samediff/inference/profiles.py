"""Optimisation profiles: the shapes, and the values of shape inputs, that an engine accepts."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samediff.compiler.program import Described, Signature
from samediff.errors import SameDiffError, suggest
from samediff.graph import SDVariable
from samediff.graph.data import as_array
from samediff.graph.feeds import check_shapes
from samediff.graph.types import HostArray, Shape, as_int, concrete, is_concrete

# An input's shape; or, for an input whose values decide shapes, those values.
Extent: TypeAlias = tuple[Any, ...]
InputSizes: TypeAlias = dict[str, Extent]


class Range(NamedTuple):
    """The smallest, the most usual and the largest sizes of one input."""

    min: Extent
    opt: Extent
    max: Extent


Profile: TypeAlias = dict[str, Range]


def at_bound(profile: Profile, bound: str) -> InputSizes:
    """A profile's "min", "opt" or "max" sizes."""
    return {name: getattr(bounds, bound) for name, bounds in profile.items()}


def with_minus_one(shape: Shape) -> tuple[int, ...]:
    """A shape as TensorRT writes it."""
    return tuple(dim if isinstance(dim, int) else -1 for dim in shape)


def _can_hold(x: SDVariable, count: int) -> bool:
    dims = with_minus_one(x.shape)
    known = math.prod(dim for dim in dims if dim != -1)
    return count == known if -1 not in dims else dims.count(-1) == 1 and count % (known or 1) == 0


class Inputs:
    """An engine's inputs, and how to write what varies about them."""

    def __init__(self, signature: Signature, unread: Collection[str]) -> None:
        self.placeholders, self._unread = signature.placeholders, frozenset(unread)
        self.by_name = {x.name: x for x in self.placeholders}
        self.shape_inputs = {self.placeholders[i].name for i in signature.static}
        self.dynamic = [
            x.name
            for x in self.placeholders
            if x.name in self.shape_inputs or not is_concrete(x.shape)
        ]

    def named(self, given: Mapping[Any, Any]) -> dict[str, Any]:
        """`given` by input name, without the entries for the graph's unread placeholders."""
        named = {k.name if isinstance(k, SDVariable) else k: v for k, v in given.items()}
        for name in named.keys() - self.by_name.keys() - self._unread:
            raise SameDiffError(
                f"The engine has no input {name!r}. {suggest(str(name), self.by_name)}"
            )
        return {name: value for name, value in named.items() if name in self.by_name}

    def sizes(self, x: SDVariable, given: Any) -> Extent:
        """A shape for `x`, or its values if it is a shape input, from what the user wrote."""
        if x.name in self.shape_inputs:
            values = np.asarray(as_array(given, x.dtype, f"The values for {x.name!r}"))
            return tuple(self.values(x.name, tuple(values.ravel().tolist())).ravel().tolist())
        if not isinstance(given, Sequence | np.ndarray) or isinstance(given, str):
            raise SameDiffError(f"Expected a shape for {x.name!r}, but got {given!r}.")
        shape = tuple(as_int(dim, f"A dim of {x.name!r}", 0) for dim in given)
        check_shapes({x: shape})
        if math.prod(dim or 1 for dim in shape) >= 2**56:
            raise SameDiffError(f"The shape {shape} of {x.name!r} is too large for any device.")
        return shape

    def input_sizes(self, given: Mapping[Any, Any]) -> InputSizes:
        """Sizes for every dynamic input."""
        found = {
            x.name: self.sizes(x, value) for x, value in self._resolved(given, "A set of shapes")
        }
        return {name: found[name] for name in self.dynamic}

    def input_sizes_of(self, arrays: Sequence[Any]) -> InputSizes:
        """The sizes of actual feeds."""
        return {
            x.name: tuple(np.ravel(array).tolist())
            if x.name in self.shape_inputs
            else tuple(array.shape)
            for x, array in zip(self.placeholders, arrays, strict=True)
            if x.name in self.dynamic
        }

    def dims_of(self, input_sizes: InputSizes) -> dict[str, int]:
        """The size of each dim that has a name."""
        return {
            dim: size
            for name, sizes in input_sizes.items()
            if name not in self.shape_inputs
            for dim, size in zip(self.by_name[name].shape, sizes, strict=True)
            if isinstance(dim, str)
        }

    def values(self, name: str, sizes: Extent) -> HostArray:
        """The feed of a shape input."""
        x = self.by_name[name]
        if not _can_hold(x, len(sizes)):
            raise SameDiffError(f"The shape input {x} cannot take the values {list(sizes)}.")
        return np.array(sizes, x.dtype).reshape(with_minus_one(x.shape))

    def examples(self, input_sizes: InputSizes) -> list[Any]:
        """Stand-ins for feeds of these sizes, enough to specialise a program."""
        return [
            self.values(x.name, input_sizes[x.name])
            if x.name in self.shape_inputs
            else Described(input_sizes[x.name] if x.name in input_sizes else concrete(x.shape))
            for x in self.placeholders
        ]

    def profile(self, given: Mapping[Any, Any]) -> Profile:
        """A profile, from a (min, opt, max) for each dynamic input."""
        profile = {}
        for x, bounds in self._resolved(given, "A profile"):
            if not isinstance(bounds, Sequence) or len(bounds) != 3:
                raise SameDiffError(
                    f"A profile gives {x.name!r} a (min, opt, max), not {bounds!r}."
                )
            profile[x.name] = found = Range(*(self.sizes(x, bound) for bound in bounds))
            if len(set(map(len, found))) > 1 or not all(
                a <= b <= c for a, b, c in zip(*found, strict=True)
            ):
                raise SameDiffError(
                    f"The profile of {x.name!r} needs min <= opt <= max, but has {tuple(found)}."
                )
        shaped = {name: bounds for name, bounds in profile.items() if name not in self.shape_inputs}
        for bound in Range._fields:
            check_shapes({self.by_name[k]: v for k, v in at_bound(shaped, bound).items()})
        return {name: profile[name] for name in self.dynamic}

    def _resolved(self, given: Mapping[Any, Any], what: str) -> list[tuple[SDVariable, Any]]:
        if not isinstance(given, Mapping):
            raise SameDiffError(f"{what} is a dict keyed by input, but got {given!r}.")
        pairs = [(self.by_name[name], value) for name, value in self.named(given).items()]
        if missing := sorted(set(self.dynamic) - {x.name for x, _ in pairs}):
            raise SameDiffError(f"{what} must cover every dynamic input, but lacks {missing}.")
        return pairs

    def check(self, profile: Profile, number: int, input_sizes: InputSizes) -> None:
        """Raises unless the sizes are within the profile."""
        for name, sizes in input_sizes.items():
            if name not in profile:
                continue
            low, _, high = profile[name]
            if len(sizes) != len(low):
                raise SameDiffError(
                    f"The input {name!r} takes {len(low)} sizes, but got {sizes}. Its values "
                    "decide a shape, so its profile is of values. If it is data, pad a dim of it."
                )
            for axis, (least, size, most) in enumerate(zip(low, sizes, high, strict=True)):
                if not least <= size <= most:
                    place = f"Entry {axis}" if name in self.shape_inputs else f"Axis {axis}"
                    dim = None if name in self.shape_inputs else self.by_name[name].shape[axis]
                    wider = f" for the dim {dim!r}" if isinstance(dim, str) else ""
                    raise SameDiffError(
                        f"{place} of the input {name!r} is {size}, outside the range "
                        f"{least}..{most} of profile {number}. Select another profile, or build "
                        f"with a wider one{wider}."
                    )
