"""A function, as the converter of a call, a loop or a branch sees it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from samediff.tensorflow.graphs import Function
from samediff.tensorflow.registry import Failures
from samediff.tensorflow.schedules import Schedules


class Outcome(NamedTuple):
    """A call's results, with None for those that are not wanted, and its assertions."""

    values: list[Any]
    failures: Failures


@dataclass(frozen=True)
class Callee:
    """Calling it builds its nodes. Those of a plain call keep their names; a body's do not."""

    function: Function
    build: Callable[[Function, Sequence[Any], Collection[int], bool], Outcome]
    schedules: Schedules
    is_named: bool

    def __call__(self, inputs: Sequence[Any], wanted: Collection[int]) -> Outcome:
        return self.build(self.function, inputs, wanted, self.is_named)
