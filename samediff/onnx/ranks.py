"""Tensors whose rank depends on an If. A node that reads one is built once for each rank."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from samediff.errors import SameDiffError
from samediff.graph import SDVariable, Shape, literal
from samediff.graph.context import in_branches
from samediff.graph.types import INT64
from samediff.importing.values import UnknownValue
from samediff.ops import array
from samediff.ops.checks import checked
from samediff.ops.control.cond import Cond, shared_dims

V = SDVariable
Build = Callable[[], Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Unranked:
    """`value` has leading axes of size 1 up to the highest rank. `shapes` has one for each rank."""

    value: V
    rank: V
    shapes: Mapping[int, Shape]

    def at(self, rank: int) -> V:
        """The tensor, where it has this rank."""
        dims = enumerate(self.shapes[rank], self.value.ndim - rank)
        sizes = [dim if isinstance(dim, int) else array.size(self.value, a) for a, dim in dims]
        return array.reshape(self.value, sizes)


def branching(condition: V, if_true: Build, if_false: Build) -> list[V | Unranked]:
    """As `sd.cond`, for branches that may differ in their dims and ranks."""
    with in_branches() as since:
        pairs = list(zip(map(_unranked, if_true()), map(_unranked, if_false()), strict=True))

    def raised(x: Unranked, other: Unranked) -> V:
        missing = other.value.ndim - x.value.ndim
        return array.expand_dims(x.value, range(missing)) if missing > 0 else x.value

    sides = [raised(a, b) for a, b in pairs], [raised(b, a) for a, b in pairs]
    node = Cond.around(since, condition, *sides, condition.sd._new_family(), ragged=True)
    results: list[V | Unranked] = []
    for y, (a, b) in zip(node.outputs, pairs, strict=True):
        shapes = {**a.shapes, **b.shapes}
        for n in a.shapes.keys() & b.shapes.keys():
            shapes[n] = shared_dims(a.shapes[n], b.shapes[n])
        results.append(
            Unranked(y, array.where(condition, a.rank, b.rank), shapes) if len(shapes) > 1 else y
        )
    return results


def for_each_rank(convert: Callable[[Sequence[Any]], Sequence[Any]], inputs: Sequence[Any]) -> Any:
    """`convert` on plain inputs. A rank that it cannot take is an error only if a run has it."""
    if not (unranked := [each for each in inputs if isinstance(each, Unranked)]):
        return convert(inputs)
    x = unranked[0]

    def at(rank: int) -> Sequence[Any]:
        viewed = [each.at(rank) if each is x else each for each in inputs]
        return list(itertools.takewhile(lambda y: y is not None, for_each_rank(convert, viewed)))

    fitting, failure = [], None
    for rank in x.shapes:
        try:
            x.value.sd._build(_tried, functools.partial(at, rank))
        except _Fits:
            fitting.append(rank)
        except UnknownValue:
            raise
        except SameDiffError as error:
            failure = error
    if failure and not fitting:
        raise failure

    def among(rank: int, *others: int) -> Sequence[Any]:
        if not others:
            return at(rank)
        return branching(x.rank == rank, lambda: at(rank), lambda: among(*others))

    if failure:
        message = "an If gave the rank {}, which a later node cannot take"
        is_unfit = functools.reduce(operator.and_, (x.rank != rank for rank in fitting))
        old, x = x, Unranked(checked(x.value, is_unfit, message, x.rank), x.rank, x.shapes)
        inputs = [x if each is old else each for each in inputs]
    return among(*fitting)


class _Fits(Exception):
    """Ends a trial that went well, so that its nodes are forgotten."""


def _tried(build: Build) -> None:
    build()
    raise _Fits


def _unranked(x: Any) -> Unranked:
    if not isinstance(x, V | Unranked):
        raise SameDiffError("a sequence cannot be made from a tensor whose rank an If decides")
    return x if isinstance(x, Unranked) else Unranked(x, literal(x.ndim, INT64), {x.ndim: x.shape})
