"""Checks that the rows of a batch do not influence each other, so that padding is harmless.

The graph is typed for two batch sizes. A value is batched if one axis grows with the size; that
axis may hold more per row, as after a reshape to [batch · time, features]. Ops that plainly work
row by row are trusted, and any other op is run on both sizes to see whether its first rows agree.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from samediff.compiler.specialise import stand_in
from samediff.errors import SameDiffError
from samediff.graph import DynamicCustomOp, SDVariable, known_value, literal
from samediff.graph.body import BodyOp
from samediff.graph.context import deriving
from samediff.graph.known import compute
from samediff.graph.rewrite import Variables, rewrite
from samediff.graph.traversal import sorted_ops
from samediff.graph.types import FLOATS, HostArray, concrete
from samediff.inference.plan import Plan
from samediff.inference.profiles import Setting
from samediff.ops.array.shapes import Reshape, Transpose
from samediff.ops.cnn.windows import Windowed
from samediff.ops.control.scan import Scan
from samediff.ops.elementwise import Elementwise
from samediff.ops.linalg.products import Product

_FEW, _MORE = 2, 5


class _Rows(NamedTuple):
    axis: int
    run: int  # how many entries along the axis belong to one row before the next row's begin


def output_batch_axes(
    plan: Plan, input_axes: Mapping[str, int], setting_for: Callable[[int], Setting]
) -> list[int | None]:
    """The batch axis of each output, or None. Raises where rows influence each other."""
    (few, fed), (more, _) = (_typed(plan, setting_for(size)) for size in (_FEW, _MORE))
    rows = {leaf: _Rows(input_axes[leaf.name], 1) for leaf in fed if leaf.name in input_axes}
    _follow(few, more, rows)
    for name, y, larger in zip(plan.settings.outputs, few, more, strict=True):
        if (y in rows and y.shape[rows[y].axis] != _FEW * rows[y].run) or _is_size(y, larger):
            _refuse(f"the output {name!r} does not have one row for each row of the batch")
        if y in rows and rows[y].run != 1:
            _refuse(f"the output {name!r} merges the batch with another dim")
    return [rows[y].axis if y in rows else None for y in few]


def _typed(plan: Plan, setting: Setting) -> tuple[Variables, Variables]:
    """The outputs for these sizes, node for node as they were; and their inputs."""
    replace = {}
    for x, example in zip(plan.signature.placeholders, plan.inputs.examples(setting), strict=True):
        with deriving(x.sd, x.name, x.location):
            replace[x] = (
                literal(example) if isinstance(example, np.ndarray) else stand_in(x, example.shape)
            )
    try:
        return rewrite(plan.outputs, replace=replace), list(replace.values())
    except SameDiffError as error:
        _refuse(f"the graph does not work for every batch size. {error}".rstrip("."))


def _refuse(reason: str) -> NoReturn:
    raise SameDiffError(
        f"Padding the batch would change the results: {reason}. Build without batch_dim, and list "
        "the sizes to compile in shapes=."
    )


def _is_size(few: SDVariable, more: SDVariable) -> bool:
    """Whether it is a number that follows from the batch size."""
    return (
        few._static
        and few.shape == more.shape
        and not np.array_equal(known_value(few), known_value(more))
    )  # type: ignore[arg-type]


def _follow(few: Variables, more: Variables, rows: dict[SDVariable, _Rows]) -> None:
    ops, larger_ops = sorted_ops(few), sorted_ops(more)
    if list(map(type, ops)) != list(map(type, larger_ops)):
        _refuse("the batch size decides which branch of the graph runs")
    for op, larger in zip(ops, larger_ops, strict=True):
        grown = [
            [a for a in range(y.ndim) if y.shape[a] != z.shape[a]]
            for y, z in zip(op.outputs, larger.outputs, strict=True)
        ]
        if op.reads_only_shapes or (op.outputs[0]._static and not any(grown)):
            continue
        deciders = op.shape_deciding_inputs()
        if any(
            i not in deciders and _is_size(*pair)
            for i, pair in enumerate(zip(op.args, larger.args, strict=True))
        ):
            _refuse(f"the {op} uses the batch size as a number")
        batched = [arg for arg in op.args if arg in rows]
        if isinstance(op, BodyOp):
            _follow_bodies(op, larger, rows)
        for y, z, axes in zip(op.outputs, larger.outputs, grown, strict=True):
            is_even = (
                len(axes) == 1
                and concrete(y.shape)[axes[0]] * _MORE == concrete(z.shape)[axes[0]] * _FEW
            )
            if is_even:
                rows[y] = _Rows(axes[0], _run_length(op, y, axes[0], batched, rows))
            elif axes or (batched and not op.bodies):
                _refuse(f"the {op} combines the rows of the batch")
        if (
            batched
            and not op.bodies
            and not _is_row_wise(op, batched, rows)
            and not _agrees(op, larger, rows)
        ):
            _refuse(f"the {op} lets the rows of the batch influence each other")


def _follow_bodies(op: BodyOp, larger: DynamicCustomOp, rows: dict[SDVariable, _Rows]) -> None:
    for name, body in op.bodies.items():
        for inner, outer in zip(body.inputs, op.operands, strict=True):
            if outer in rows:
                axis = rows[outer].axis - (outer.ndim - inner.ndim)
                if axis >= 0:
                    rows[inner] = rows[outer]._replace(axis=axis)
                elif isinstance(op, Scan) and op.carries:
                    _refuse(f"the {op} carries values from one row of the batch to the next")
        _follow(body.outputs, larger.bodies[name].outputs, rows)


def _run_length(
    op: DynamicCustomOp,
    y: SDVariable,
    axis: int,
    batched: Variables,
    rows: Mapping[SDVariable, _Rows],
) -> int:
    shape = concrete(y.shape)
    if isinstance(op, Reshape):
        source, layout = concrete(op.args[0].shape), rows[op.args[0]]
        run, rest = divmod(
            layout.run * math.prod(source[layout.axis + 1 :]), max(math.prod(shape[axis + 1 :]), 1)
        )
        if rest or not run or shape[axis] % (run * _FEW):
            _refuse(f"the {op} moves values between the rows of the batch")
        return run
    runs = {rows[x].run for x in batched if x.shape[rows[x].axis] == shape[axis]}
    if len(runs) > 1:
        _refuse(f"the {op} pairs values of different rows")
    return runs.pop() if runs else shape[axis] // _FEW


def _is_row_wise(op: DynamicCustomOp, batched: Variables, rows: Mapping[SDVariable, _Rows]) -> bool:
    if isinstance(op, Product):
        letters = (
            s[rows[x].axis] for s, x in zip(op.subscripts, op.args, strict=False) if x in rows
        )
        return all(letter in op.subscripts.out for letter in letters)
    if isinstance(op, Windowed):
        return len(batched) == 1 and op.args[0] in rows and rows[op.args[0]].axis == 0
    return isinstance(op, Elementwise | Reshape | Transpose)


def _agrees(op: DynamicCustomOp, larger: DynamicCustomOp, rows: Mapping[SDVariable, _Rows]) -> bool:
    rng = np.random.default_rng(0)

    def first_rows(array: HostArray, x: SDVariable) -> HostArray:
        if x not in rows:
            return array
        axis, run = rows[x]
        keep = np.arange(array.shape[axis]) // run % _MORE < _FEW
        return np.compress(keep, array, axis)

    def sample(x: SDVariable) -> HostArray:
        shape = concrete(x.shape)
        data = rng.uniform(0.5, 2, shape) if x.dtype in FLOATS else rng.integers(-1, 2, shape)
        return np.asarray(data).astype(x.dtype)

    def given(args: Sequence[SDVariable], otherwise: Sequence[HostArray]) -> list[HostArray]:
        return [
            other if (known := known_value(x)) is None else known
            for x, other in zip(args, otherwise, strict=True)
        ]

    large = given(larger.args, [sample(x) for x in larger.args])
    small = given(op.args, [first_rows(array, x) for array, x in zip(large, op.args, strict=True)])
    results = zip(op.outputs, compute(op, small), compute(larger, large), strict=True)
    return all(
        np.allclose(
            a.astype(float),
            first_rows(b, y).astype(float),
            1e-4 if y.dtype.itemsize > 2 else 1e-2,
            1e-5,
            equal_nan=True,
        )
        for y, a, b in results
    )
