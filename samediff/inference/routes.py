"""Compiles an engine's buckets, and finds the one that serves a request."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax

from samediff.compiler.padding.sizes import CannotPad
from samediff.compiler.phases import OpenProgram, Phase, Point
from samediff.errors import SameDiffError
from samediff.graph import SDVariable
from samediff.graph.device import current_device
from samediff.graph.types import HostArray, concrete
from samediff.inference.buckets import MOST_BUCKETS, Bucket, Buckets
from samediff.inference.errors import EngineError, ErrorCode
from samediff.inference.plan import Plan
from samediff.inference.profiles import InputSizes, at_bound
from samediff.inference.resizing import Resizer, Shapes
from samediff.inference.variant import Variant
from samediff.inference.weights import Weights
from samediff.progress import progress_bar
from samediff.runtime.cache import BoundedCache

logger = logging.getLogger("samediff")
T = TypeVar("T")

_REMEMBERED_ROUTES = 4096
_MOST_COMPILES_AT_ONCE = 8
# Padding on a GPU takes two small programs for each size, so a wide range cannot have them all.
_MOST_DEVICE_PADDINGS = 128


class BucketCode:
    """A bucket's program, and the executables of its phases. Plain sizes need no `program`."""

    def __init__(self, plan: Plan, bucket: Bucket) -> None:
        is_open = bucket.ranges or bucket.limits or plan.signature.has_data_sizes
        self.bucket, self.program = bucket, bucket.open(plan) if is_open else None
        self.first = self.program.first if self.program else None
        self.variants: BoundedCache[Variant] = BoundedCache(plan.options.cache_size)


class Route(NamedTuple):
    """How requests of one profile and one set of sizes are served.

    Attributes:
        point: The true sizes of the padded dims; `scalars` are the feeds that say so.
        rooms: The shapes that the feeds are padded to.
        shapes: The true shapes of the results and the new state, unless the data decides any.
    """

    bucket: Bucket
    input_sizes: InputSizes
    point: Point
    scalars: dict[SDVariable, HostArray]
    rooms: Shapes = ()
    shapes: Shapes | None = None


class Router:
    """An engine's executables. With the `checksum` of its file, they may be in the disk cache."""

    def __init__(
        self, plan: Plan, buckets: Sequence[Buckets], weights: Weights, checksum: str | None
    ) -> None:
        self.weights, self.resizer, self.device = weights, Resizer(), current_device()
        self._plan, self._buckets, self._checksum = plan, buckets, checksum
        self._routes: BoundedCache[Route] = BoundedCache(_REMEMBERED_ROUTES)
        self._late: BoundedCache[BucketCode | SameDiffError] = BoundedCache(plan.options.cache_size)
        self._planned: dict[Bucket, BucketCode | SameDiffError] = {}
        self._sharing = self._count()
        self._compile_planned()
        if len(plan.padded_dims) == 1 and not plan.target.is_cpu and not plan.states:
            self._prepare_resizing(*plan.padded_dims)

    def route(self, profile: int, arrays: Sequence[Any], strict: bool) -> Route:
        """The route for these feeds, which must be within the profile."""
        plan = self._plan

        def find() -> Route:
            plan.signature.check(arrays)
            input_sizes = plan.inputs.input_sizes_of(arrays)
            plan.inputs.check(plan.profiles[profile], profile, input_sizes)
            return self._route_for(profile, input_sizes, strict)

        request = profile, plan.signature.key(arrays)
        return self._routes.get(request) or self._routes.fill(request, find)

    def _route_for(self, profile: int, input_sizes: InputSizes, strict: bool = False) -> Route:
        """The route for these sizes: a bucket whose conditions they meet, or else their own."""
        buckets, reason = self._buckets[profile], ""
        exact, dims = buckets.exact(input_sizes), self._plan.inputs.dims_of(input_sizes)
        for bucket in [] if exact in self._planned else buckets.holding(input_sizes):
            if isinstance(code := self._code_or_error(bucket), SameDiffError):
                reason = str(code)
                continue
            assert code.program
            route = self._open_route(code.program, bucket, input_sizes, dims)
            if not (reason := code.program.first.violation(route.point) or ""):
                return route
        if strict and reason and exact not in self._planned and not self._late.get(exact):
            raise EngineError(f"The sizes {dims} cannot run padded. {reason}")
        if program := self.code(exact).program:
            return self._open_route(program, exact, input_sizes, dims)
        return Route(exact, input_sizes, {}, {})

    def code(self, bucket: Bucket) -> BucketCode:
        """A bucket's program."""
        if isinstance(code := self._code_or_error(bucket), SameDiffError):
            raise type(code)(*code.args)
        return code

    def code_for(self, profile: int, input_sizes: InputSizes) -> BucketCode:
        """The program for these sizes, whether or not a run would overfill its state."""
        buckets = self._buckets[profile]
        if not self._plan.states:
            return self.code(self._route_for(profile, input_sizes).bucket)
        return self.code(next(iter(buckets.holding(input_sizes)), buckets.exact(input_sizes)))

    def variant(self, code: BucketCode, phase: Phase | None, strict: bool) -> tuple[Variant, bool]:
        """The executable of a phase, and whether that took a compile."""
        if (variant := code.variants.get(phase)) is not None:
            return variant, False
        if strict:
            advice = "List them in build_engine(shapes=...), or name padded_dims."
            if phase is not code.first:
                advice = "The data decides a size: run such a request first in a lenient context."
            raise EngineError(
                f"The sizes {code.bucket} are not compiled, and the context is strict. {advice}",
                ErrorCode.INVALID_CONFIG,
            )

        def make() -> Variant:
            with jax.default_device(self.device):
                return Variant(
                    self._plan, code.bucket, phase, self.weights, self._checksum, self._sharing
                )

        variant = code.variants.fill(phase, make)
        return variant, variant.was_compiled

    def variants(self) -> list[Variant]:
        """The executables so far."""
        codes = [*self._planned.values(), *self._late.values()]
        return [v for code in codes if isinstance(code, BucketCode) for v in code.variants.values()]

    def _code_or_error(self, bucket: Bucket) -> BucketCode | SameDiffError:
        found = self._planned.get(bucket) or self._late.get(bucket)
        return found or self._late.fill(bucket, functools.partial(self._opened, bucket))

    def _opened(self, bucket: Bucket) -> BucketCode | SameDiffError:
        try:
            return BucketCode(self._plan, bucket)
        except SameDiffError as error:
            return error

    def _open_route(
        self, program: OpenProgram, bucket: Bucket, input_sizes: InputSizes, dims: dict[str, int]
    ) -> Route:
        point, phase = program.point(dims), program.first
        if reason := phase.overflow(point):
            raise EngineError(reason)
        shapes = None if phase.stops or phase.counted else phase.shapes(point)
        rooms = [concrete(x.shape) for x in program.inputs]
        return Route(bucket, input_sizes, point, program.scalars(point), rooms, shapes)

    def _count(self) -> int:
        if (count := sum(map(len, self._buckets))) > MOST_BUCKETS and self._plan.padded_dims:
            dims = {name: [f"<sizes of {name}>"] for name in self._plan.padded_dims}
            raise SameDiffError(
                f"The padded dims need {count:,} executables, and the limit is {MOST_BUCKETS}. "
                f"List fewer sizes: padded_dims={dims}."
            )
        return count if self._plan.padded_dims else 1

    def _compile_planned(self) -> None:
        plan = self._plan
        wanted = [bucket for each in self._buckets for bucket in each.planned()]
        wanted += [self._buckets[profile].exact(sizes) for profile, sizes in plan.shapes_by_profile]

        def prepare(bucket: Bucket) -> None:
            self._planned[bucket] = code = self._opened(bucket)
            if isinstance(code, BucketCode):
                self.variant(code, code.first, strict=False)
            elif not bucket.ranges:
                raise code
            elif isinstance(code, CannotPad) and not self._checksum:  # a file must open
                raise SameDiffError(
                    f"{code}. Leave that dim out of padded_dims, and list its sizes in shapes=."
                )

        self._in_parallel(prepare, list(dict.fromkeys(wanted)), "Compiling")
        # A range in which no size can run is left out, but the usual sizes must.
        for number, profile in enumerate(plan.profiles if plan.padded_dims else ()):
            usual = self._buckets[number].holding(at_bound(profile, "opt"))
            if usual and not self._checksum:
                self.code(usual[-1])

    def _in_parallel(self, work: Callable[[T], None], jobs: Sequence[T], title: str) -> None:
        if len(jobs) < 2 or not self._plan.padded_dims:
            for job in jobs:
                work(job)
            return
        logger.info("%s %d executables.", title, len(jobs))
        bar = progress_bar(total=len(jobs), desc=title, unit="executable", leave=False)
        with bar, ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILES_AT_ONCE)) as pool:
            for _ in pool.map(work, jobs):
                bar.update()

    def _prepare_resizing(self, dim: str) -> None:
        """Keeps a GPU's arrays off the host, on their way to and from the planned buckets."""
        plan = self._plan

        def prepare(job: tuple[int, Bucket]) -> None:
            size, bucket = job
            sizes = {k: tuple(size if d == dim else d for d in v) for k, v in bucket.sizes}
            code, dims = self.code(bucket), plan.inputs.dims_of(sizes)
            assert code.program
            route = self._open_route(code.program, bucket, sizes, dims)
            pairs = zip(plan.inputs.examples(sizes), plan.inputs.placeholders, strict=True)
            feeds = [jax.ShapeDtypeStruct(e.shape, x.dtype) for e, x in pairs]
            with jax.default_device(self.device):
                self.resizer.prepare(feeds, route.rooms, plan.target)
                if route.shapes:
                    results = code.program.first.signature.program.outputs
                    self.resizer.prepare(results, route.shapes, plan.target)

        def jobs() -> Iterable[tuple[int, Bucket]]:
            for buckets in self._buckets:
                for bucket in buckets.planned():
                    if isinstance(self._planned[bucket], BucketCode) and not bucket.derived:
                        sizes = bucket.ranges[0][1][:-1][:_MOST_DEVICE_PADDINGS]
                        yield from ((size, bucket) for size in sizes)

        smallest = sorted(jobs(), key=lambda job: job[0])[:_MOST_DEVICE_PADDINGS]
        self._in_parallel(prepare, smallest, "Compiling the padding of")
