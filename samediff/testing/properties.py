"""Property tests for an op: hypothesis draws the arguments, and shrinks those that fail."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from samediff.errors import SameDiffError
from samediff.graph import DType, DTypeLike
from samediff.graph.types import FLOAT64, FLOATS, as_dtype, as_int
from samediff.testing.arguments import DIM_STYLES, OpArguments, RandomArray
from samediff.testing.trial import CheckFailed, Subject, Trial

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


def check_op(
    function: Callable[..., Any],
    *arguments: Any,
    reference: Callable[..., Any] | None = None,
    order: int = 2,
    dtypes: Sequence[DTypeLike] = ("float32", "float16", "bfloat16"),
    tolerance: float = 1e-9,
    training: bool = False,
    examples: int = 20,
    draws: int = 1,
    seed: int = 0,
) -> None:
    """Raises AssertionError unless `function(sd, *arguments)` passes the checks of a built-in op.

    They are: values against `reference(*arguments)`, declared against real dtypes and shapes
    (unknown dims too), gradients up to `order` against central differences, forward mode against
    those, vmap against each slice alone, values and gradients in `dtypes` against float64, and
    saving and loading. The error names the check and shows small arguments that fail it.

    `arguments` are one example, which is also tried cut down to smaller sizes; or hypothesis
    strategies: one for each, or one for a tuple of them or a dict of keywords. NumPy arrays and
    `RandomArray`s become placeholders, and anything else is passed as it is. Each of `examples` is
    compiled once and run on `draws` values. Float64 values may be off by `tolerance` (1 + abs).

    >>> check_op(lambda sd, x: sd.math.sin(x), np.arange(3.0), reference=np.sin, examples=2)
    """
    try:
        import hypothesis
        from hypothesis import strategies as st
    except ImportError:
        raise SameDiffError("check_op needs a package: pip install hypothesis") from None
    subject = Subject(function, reference, as_int(order, "order", 0), tolerance, training)
    narrow, draws = _narrow_dtypes(dtypes), as_int(draws, "draws", 1)
    is_example = not any(isinstance(each, st.SearchStrategy) for each in arguments)
    if is_example:
        strategy = _corners(OpArguments(arguments))
    elif len(arguments) == 1:
        strategy = arguments[0]
    else:
        parts = (
            each if isinstance(each, st.SearchStrategy) else st.just(each) for each in arguments
        )
        strategy = st.tuples(*parts)

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=as_int(examples, "examples", 1),
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(
        strategy,
        st.sampled_from(DIM_STYLES),
        st.sampled_from([narrow, *([each] for each in narrow * 3)]),
        st.integers(0, 2**16),
    )
    def check_drawn(given: Any, dims: str, dtypes: list[DType], values: int) -> None:
        try:
            _check(subject, OpArguments(given), dims, dtypes, values, draws)
        except CheckFailed as failure:
            hypothesis.assume(not (is_example and failure.refusal))
            raise

    try:
        check_drawn()
    except hypothesis.errors.Unsatisfiable:
        if not is_example:
            raise
    if is_example:
        _check(subject, OpArguments(arguments), "known", narrow, seed, draws)


def _narrow_dtypes(dtypes: Sequence[DTypeLike]) -> list[DType]:
    given = [as_dtype(each) for each in ([dtypes] if isinstance(dtypes, str) else dtypes)]
    if not FLOATS.issuperset(given):
        raise SameDiffError(f"dtypes must be float types, but are {dtypes}.")
    return [dtype for dtype in dict.fromkeys(given) if dtype != FLOAT64]


def _check(
    subject: Subject, arguments: OpArguments, dims: str, dtypes: list[DType], seed: int, draws: int
) -> None:
    trial = Trial(subject, arguments, dims, seed)
    try:
        trial.build(dtypes)
        trial.check(draws)
    except CheckFailed as failure:
        failure.args = (f"{failure}\n{trial}",)
        raise


def _corners(example: OpArguments) -> SearchStrategy[Any]:
    """Leading blocks of an example's arrays. Equal dims stay equal, and values in their domain."""
    from hypothesis import strategies as st

    def cut(array: Any, sizes: dict[int, int]) -> Any:
        shape = [sizes[dim] for dim in array.shape]
        if isinstance(array, RandomArray):
            return dataclasses.replace(array, shape=tuple(shape))
        return array[(*map(slice, shape), ...)]

    dims = sorted({dim for array in example.arrays for dim in array.shape})
    sizes = st.fixed_dictionaries({dim: st.integers(min(dim, 1), dim) for dim in dims})
    return sizes.map(lambda sizes: example.replaced(cut(a, sizes) for a in example.arrays))
