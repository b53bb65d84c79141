"""The default dtype and shape rules: what `lower` gives when JAX traces it.

JAX needs numbers, so unknown dims are tried at several sizes. An output dim that never moves is
that number, one that follows a named dim takes its name, and any other is unknown.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from samediff.graph.attributes import attribute_key
from samediff.graph.known import known_value
from samediff.graph.types import FLOAT64, Dim, DType, Shape, is_concrete

if TYPE_CHECKING:
    from samediff.graph.op import DynamicCustomOp

Types = tuple[list[DType], list[Shape]]

# The large sizes divide by most small numbers; the small one exposes clamps such as x[:5].
_TRIAL_SIZES = (5040, 7560, 2)
_MEMO_SIZE = 4096
_memo: dict[Hashable, Types] = {}


def output_dtypes(op: DynamicCustomOp, input_types: Sequence[DType]) -> list[DType]:
    """The dtypes that `op.lower` gives."""
    input_types = [np.dtype(dtype) for dtype in input_types]
    dtypes = _infer(op, input_types, [arg.shape for arg in op.args])[0]
    if FLOAT64 in input_types:
        return list(dtypes)
    # With 64-bit types on, JAX makes new floats float64, which the op's author rarely means.
    return [op.sd.dtype if dtype == FLOAT64 else dtype for dtype in dtypes]


def output_shapes(op: DynamicCustomOp, input_shapes: Sequence[Shape]) -> list[Shape]:
    """The shapes that `op.lower` gives."""
    shapes = _infer(op, [arg.dtype for arg in op.args], [tuple(s) for s in input_shapes])[1]
    # A remembered answer has the names of the inputs that it was first asked about.
    own = {dim: dim for shape in input_shapes for dim in shape}
    return [tuple(own.get(dim, dim) for dim in shape) for shape in shapes]


def as_outputs(result: Any) -> list[Any]:
    """What `lower` returned, as a list."""
    return list(result) if isinstance(result, tuple | list) else [result]


def _infer(op: DynamicCustomOp, dtypes: Sequence[DType], shapes: Sequence[Shape]) -> Types:
    static = {i: known_value(op.args[i]) for i in op.static_inputs()}
    key = op.key, tuple(dtypes), tuple(shapes), attribute_key(tuple(static.values()))
    if (types := _memo.get(key)) is None:
        if len(_memo) >= _MEMO_SIZE:
            _memo.clear()
        types = _memo[key] = _try_sizes(op, dtypes, shapes, static)
    return types


def _try_sizes(
    op: DynamicCustomOp, dtypes: Sequence[DType], shapes: Sequence[Shape], static: dict[int, Any]
) -> Types:
    unknown: list[Dim] = list(
        dict.fromkeys(d for shape in shapes for d in shape if not isinstance(d, int))
    )
    open_values = [i for i, value in static.items() if value is None]

    def trace(sizes: dict[Dim, int], fill: int) -> list[Any]:
        specs = [
            jax.ShapeDtypeStruct(tuple(sizes.get(dim, dim) for dim in shape), dtype)
            for dtype, shape in zip(dtypes, shapes, strict=True)
        ]
        values = static | {i: np.full(specs[i].shape, fill, dtypes[i]) for i in open_values}
        with jax.enable_x64(True):
            return as_outputs(
                jax.eval_shape(
                    lambda *arrays: op.lower(*(values.get(i, a) for i, a in enumerate(arrays))),
                    *specs,
                )
            )

    if all(map(is_concrete, shapes)) and not open_values:
        results = trace({}, 0)
        return [np.dtype(r.dtype) for r in results], [r.shape for r in results]

    # First with different sizes for different dims; then, in case some must agree, with one size;
    # last with the sizes of the known dims, which an unknown one may have to match.
    numbers = dict.fromkeys(d for shape in shapes for d in shape if isinstance(d, int))
    plans = [
        [{dim: size * (i + 1) for i, dim in enumerate(unknown)} for size in _TRIAL_SIZES],
        [dict.fromkeys(unknown, size) for size in _TRIAL_SIZES],
        [dict.fromkeys(unknown, size) for size in (1, *numbers)],
    ]
    failures = []
    for plan in plans:
        trials = []
        for fill, sizes in enumerate(plan, start=1):
            try:
                trials.append((sizes, trace(sizes, fill)))
            except Exception as error:
                failures.append(error)
        if trials:
            return [np.dtype(r.dtype) for r in trials[0][1]], _generalise(trials)
    raise failures[0]


def _generalise(trials: list[tuple[dict[Dim, int], list[Any]]]) -> list[Shape]:
    def dim(output: int, axis: int) -> Dim:
        seen = [results[output].shape[axis] for _, results in trials]
        followed = [d for d in trials[0][0] if [sizes[d] for sizes, _ in trials] == seen]
        if followed:
            return followed[0] if len(followed) == 1 else None
        return seen[0] if len(set(seen)) == 1 and len(seen) > 1 else None

    return [tuple(dim(i, axis) for axis in range(r.ndim)) for i, r in enumerate(trials[0][1])]
