"""`scan`, `while_loop` and `cond`: control flow from Python functions, on nested values."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from samediff.errors import SameDiffError
from samediff.graph import Operand, SDVariable, as_variable, promote
from samediff.graph.context import in_branches, next_serial
from samediff.graph.operands import graph_of
from samediff.graph.rewrite import Variables
from samediff.graph.subgraph import parameter
from samediff.ops.array import size
from samediff.ops.array.sizes import Size, as_size
from samediff.ops.control.cond import Cond
from samediff.ops.control.loop import Loop, as_predicate, drawing_scan
from samediff.ops.control.scan import Carry

Tree = Any  # a variable or data, or tuples, lists and dicts of them
T = TypeVar("T")


def _leaves_like(tree: Tree, structure: Any, what: str) -> list[Any]:
    leaves, found = jax.tree.flatten(tree)
    if found != structure:
        raise SameDiffError(f"{what}: expected {structure}, but got {found}.")
    return leaves


def _with_settled_dtypes(
    init: Tree, trace: Callable[[Variables, Any], tuple[list[Any], T]]
) -> tuple[Variables, T]:
    """Traces a body from the initial carries; gives the next carries, and what else it made.

    A Python scalar has no dtype of its own, so if the body gives it another, the body runs again.
    """
    leaves, structure = jax.tree.flatten(init)
    sd, initials = graph_of(), [as_variable(leaf) for leaf in leaves]
    mark = sd._names.mark()
    following, extra = trace(initials, structure)
    settled = [
        new.dtype if isinstance(leaf, int | float) and isinstance(new, SDVariable) else old.dtype
        for leaf, old, new in zip(leaves, initials, following, strict=True)
    ]
    if settled != [initial.dtype for initial in initials]:
        sd._names.roll_back(mark)
        initials = list(map(as_variable, leaves, settled))
        following, extra = trace(initials, structure)
    return list(map(as_variable, following, settled)), extra


def scan(
    body: Callable[[Tree, Tree], tuple[Tree, Tree]],
    init: Tree,
    xs: Tree,
    length: Size,
    reverse: bool,
    checkpoint: bool,
) -> tuple[Tree, Tree]:
    """See `SameDiff.scan`."""
    leaves, xs_structure = jax.tree.flatten(xs)
    sequences = [as_variable(leaf) for leaf in leaves]
    if any(not sequence.shape for sequence in sequences) or (not sequences and length is None):
        raise SameDiffError(
            "scan needs sequences with a first axis to loop over, or a length. A list in xs is "
            "several sequences; wrap data in np.array."
        )
    trips = size(sequences[0], 0) if length is None else as_size(length)

    def trace(initials: Variables, structure: Any) -> tuple[list[Any], Any]:
        since = next_serial()
        current = [parameter(initial) for initial in initials]
        slices = [parameter(sequence, sequence.shape[1:]) for sequence in sequences]
        result = body(
            jax.tree.unflatten(structure, current), jax.tree.unflatten(xs_structure, slices)
        )
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise SameDiffError(
                f"scan's body must return (carry, output), but returned {result!r}."
            )
        following = _leaves_like(result[0], structure, "The body's carry must be shaped like init")
        return following, (since, initials, current, slices, result[1])

    following, (since, initials, current, slices, outputs) = _with_settled_dtypes(init, trace)
    stacked, structure = jax.tree.flatten(outputs)
    if not following and not stacked:
        return init, outputs
    carries = list(map(Carry, initials, current, following))
    sliced = list(zip(sequences, slices, strict=True))
    results = drawing_scan(
        since,
        trips,
        carries,
        sliced,
        list(map(as_variable, stacked)),
        reverse=reverse,
        checkpoint=checkpoint,
    )
    finals = jax.tree.unflatten(jax.tree.structure(init), results[: len(carries)])
    return finals, jax.tree.unflatten(structure, results[len(carries) :])


def while_loop(
    cond: Callable[[Tree], Operand],
    body: Callable[[Tree], Tree],
    init: Tree,
    max_iterations: Operand | None,
) -> Tree:
    """See `SameDiff.while_loop`."""

    def trace(initials: Variables, structure: Any) -> tuple[list[Any], Any]:
        loop = Loop(graph_of())
        recurrences = [loop.add_recurrence(initial) for initial in initials]
        current = [recurrence.output for recurrence in recurrences]
        loop.add_trip_limit(cond(jax.tree.unflatten(structure, current)), "while")
        following = body(jax.tree.unflatten(structure, current))
        leaves = _leaves_like(following, structure, "The body's result must be shaped like init")
        return leaves, (loop, recurrences)

    following, (loop, recurrences) = _with_settled_dtypes(init, trace)
    if max_iterations is not None:
        loop.add_trip_limit(max_iterations, "count")
    for recurrence, value in zip(recurrences, following, strict=True):
        recurrence.set_next(value)
    return jax.tree.unflatten(
        jax.tree.structure(init), [loop.add_loop_output(each.output) for each in recurrences]
    )


def cond(predicate: Operand, if_true: Callable[[], Tree], if_false: Callable[[], Tree]) -> Tree:
    """See `SameDiff.cond`."""
    if not callable(if_true) or not callable(if_false):
        raise SameDiffError("cond takes two functions: sd.cond(p, lambda: a, lambda: b).")
    predicate = as_predicate(predicate)
    with in_branches() as since:
        first, structure = jax.tree.flatten(if_true())
        second = _leaves_like(if_false(), structure, "Both branches must return the same structure")
    if not first:
        return jax.tree.unflatten(structure, [])
    a, b = zip(*map(_agreeing, first, second), strict=True)
    return jax.tree.unflatten(
        structure, Cond.around(since, predicate, a, b, predicate.sd._new_family()).outputs
    )


def _agreeing(a: Operand, b: Operand) -> Sequence[SDVariable]:
    """Data takes the dtype of the other branch's value; two variables must agree by themselves."""
    if isinstance(a, SDVariable):
        return a, as_variable(b, a.dtype)
    return (as_variable(a, b.dtype), b) if isinstance(b, SDVariable) else promote(a, b)
