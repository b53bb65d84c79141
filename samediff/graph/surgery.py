"""Edits a graph that is built already.

Nodes are immutable, so an edit makes the nodes downstream again, and gives them the old names.
"""

import fnmatch
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeAlias

from samediff.errors import SameDiffError, suggest
from samediff.graph.context import deriving, next_serial
from samediff.graph.derivatives import among, warn_of_outdated
from samediff.graph.graph import Graph
from samediff.graph.names import GENERATED
from samediff.graph.registry import call
from samediff.graph.rewrite import Translation, Variables, translate, with_args
from samediff.graph.traversal import sorted_variables
from samediff.graph.types import may_equal
from samediff.graph.variable import SDVariable, VariableType

Match: TypeAlias = str | SDVariable | Callable[[SDVariable], bool]
Build: TypeAlias = Callable[[SDVariable], SDVariable]
# For each variable that the graph keeps, the one that now has its name.
Successors: TypeAlias = dict[SDVariable, SDVariable]


def replace(sd: Graph, match: Match, build: Build) -> Successors:
    """See `SameDiff.replace`."""
    if not callable(build):
        raise SameDiffError(
            "replace takes a function of the old value: sd.replace(x, lambda x: 2 * x)."
        )
    targets = _matching(sd, match)

    def stand_in(old: SDVariable) -> SDVariable:
        new = build(old)
        if not isinstance(new, SDVariable):
            raise SameDiffError(f"The function must return a variable for {old}, not {new!r}.")
        if sd[new].dtype != old.dtype or not may_equal(new.shape, old.shape):
            raise SameDiffError(
                f"{old} cannot be replaced by {new}. Give it the same dtype and shape; to end the "
                "graph in another way, use sd.cut."
            )
        with deriving(new.sd, old.name):
            return call("identity", new)

    return _adopt(sd, _rebuilt(sd.variables(), targets, stand_in), targets)


def rebuild(sd: Graph, translation: Translation, changed: Collection[SDVariable]) -> Successors:
    """Makes the graph again from `translation`, which gives the `changed` values anew."""
    return _adopt(sd, translate(sd.variables(), translation), changed)


def _adopt(sd: Graph, new: Successors, targets: Collection[SDVariable]) -> Successors:
    listed = among(sd._derivatives, {v: v for v in sd.variables()})
    warn_of_outdated(listed, {x: new[x] for x in targets})
    # A weight keeps its name, so that it can still be read, frozen and saved.
    successors = {v: new.get(v, v) if v.op else v for v in sd.variables()}
    _relist(sd, successors)
    return successors


def cut(sd: Graph, outputs: Variables, inputs: Variables) -> Successors:
    """See `SameDiff.cut`."""
    check_current(sd, [*outputs, *inputs])
    new = _rebuilt(
        outputs, set(inputs), lambda x: sd._leaf(x.name, VariableType.PLACEHOLDER, x.dtype, x.shape)
    )
    needed = set(sorted_variables(new[output] for output in outputs))
    if unused := [x.name for x in inputs if new.get(x) not in needed]:
        raise SameDiffError(f"The outputs do not need {unused[0]!r}. Leave it out of the inputs.")
    successors = {v: new[v] for v in sd.variables() if new.get(v) in needed}
    _relist(sd, successors)
    return successors


def check_current(sd: Graph, variables: Variables) -> None:
    """Raises unless the graph lists each of them."""
    for variable in variables:
        if not sd._names.lists(sd[variable]):
            raise SameDiffError(f"{variable} is from before an edit. Use sd[{variable.name!r}].")


def latest(sd: Graph, key: str | SDVariable) -> SDVariable:
    """The variable that has this name now, or else the one given."""
    variable = sd[key]
    return sd._names.by_name.get(variable.name, variable)


def _matching(sd: Graph, match: Match) -> set[SDVariable]:
    if isinstance(match, SDVariable):
        check_current(sd, [match])
        found = [match]
    elif isinstance(match, str):
        named = [v for v in sd.variables() if GENERATED not in v.name]
        found = (
            [sd[match]] if match in sd else [v for v in named if fnmatch.fnmatchcase(v.name, match)]
        )
        if not found:
            raise SameDiffError(
                f"No name matches {match!r}. {suggest(match, (v.name for v in named))}"
            )
    elif not callable(match):
        raise SameDiffError(f"Expected a variable, a name, a pattern or a test, but got {match!r}.")
    elif not (found := list(filter(match, sd.variables()))):
        raise SameDiffError("No variable passes the test. sd.summary() lists them.")
    if inner := [v for v in found if v._inner]:
        raise SameDiffError(f"{inner[0]} is inside a loop. Replace a value that the loop reads.")
    return set(found)


def _rebuilt(
    roots: Iterable[SDVariable], targets: Collection[SDVariable], stand_in: Build
) -> dict[SDVariable, SDVariable]:
    """What stands for `roots`, and for all behind them, once each target has its stand-in."""
    new: dict[SDVariable, SDVariable] = {}
    for variable in sorted_variables(roots):
        if variable.op is None:
            new[variable] = variable
        elif variable not in new:
            op = with_args(variable.op, [new[arg] for arg in variable.op.args])
            new.update(zip(variable.op.outputs, op.outputs, strict=True))
        if variable in targets:
            since = next_serial()
            new[variable] = _brought_up_to_date(stand_in(new[variable]), since, new)
    return new


def _brought_up_to_date(
    result: SDVariable, since: int, new: dict[SDVariable, SDVariable]
) -> SDVariable:
    """`result`, whose own nodes may have looked up by name values that have stand-ins by now."""
    reached = sorted_variables([result], stop=lambda v: v._serial < since)
    earlier = {v: new.get(v, v) for v in reached if v._serial < since}
    made = translate([result], lambda op, args: with_args(op, args).outputs, earlier)
    new.update({old: each for old, each in made.items() if old not in earlier})
    return made[result]


def _relist(sd: Graph, successors: Mapping[SDVariable, SDVariable]) -> None:
    sd._derivatives = among(sd._derivatives, successors)
    table, names = sd._names, {old: old.name for old in sd._names}
    table.roll_back(table.mark()._replace(length=0))
    for old, name in names.items():
        old._name = name
        if old in successors:
            table.add_unscoped(successors[old], name)
