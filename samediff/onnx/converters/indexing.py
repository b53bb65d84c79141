"""Slicing, gathering, scattering and ranking."""

from collections.abc import Sequence

from samediff.errors import choice
from samediff.graph import SDVariable, cast, known_dims, known_value
from samediff.graph.types import (
    FLOATS,
    INT64,
    as_axes,
    as_axis,
    at_least_float32,
    element_count,
)
from samediff.importing.values import Count, Integers, counts, fixed_integers, is_number
from samediff.onnx.converters.control import MOST_UNROLLED_TRIPS
from samediff.onnx.registry import Node, converter
from samediff.ops import array
from samediff.ops.array.indexing import Take, positions
from samediff.ops.array.scattering import index_tuples
from samediff.ops.checks import Check

V = SDVariable

# Exporters write an open end as the largest or the smallest integer.
_OPEN = 2**31 - 1
_REDUCTIONS = {"none": "update", "add": "add", "mul": "multiply", "min": "min", "max": "max"}
_KEEP_ONE_ELEMENT = ("cast", "concatenate", "identity", "index", "reshape")


@converter("Slice")
def slice_of(
    node: Node,
    x: V,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: V | None = None,
) -> V:
    firsts, lasts = counts(starts), counts(ends)
    chosen = range(len(firsts)) if axes is None else fixed_integers(axes, "its axes")
    strides = [1] * len(firsts) if steps is None else counts(steps)
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(as_axes(chosen, x.ndim), firsts, lasts, strides, strict=True):
        length = _moving_window(start, end) if is_number(step, 1) else None
        if length is None:
            key[axis] = _python_slice(x, axis, start, end, step)
        else:
            x = _window(x, axis, start, length)
    return x[tuple(key)]


def _window(x: V, axis: int, start: Count, length: int) -> V:
    """A loop's shapes are fixed, so a slice that an end of the axis would cut short is an error."""
    size = array.size(x, axis)
    first = array.where(start < 0, start + size, start)
    is_cut = (first < 0) | (first + length > size) | ((start < 0) & (start + length >= 0))
    message = (
        f"the slice from {{}} is shorter than {length}, but a loop's shapes cannot change. Export "
        f"the loop with a constant count of at most {MOST_UNROLLED_TRIPS} trips, or pad the axis"
    )
    first = Check.of(first, is_cut & (length > 0), start, message=message)
    return Take.of(x, first + array.arange(length), axis=axis, wrap=False)


def _python_slice(x: V, axis: int, start: Count, end: Count, step: Count) -> slice:
    """The slice in the form that tells most about its length."""
    dim = x.shape[axis]
    if not isinstance(step, int):
        return slice(start, end, step)
    if step > 0:
        is_whole = end >= _OPEN if isinstance(end, int) else known_dims(end) == (dim,) != (None,)
        return slice(
            None if is_number(start, 0) else start,
            None if is_whole else end,
            None if step == 1 else step,
        )
    is_from_last = isinstance(start, int) and (start == -1 or start >= _OPEN)
    # Where Python would give nothing, ONNX starts at the first element.
    if isinstance(start, int) and isinstance(dim, int):
        start = max(start, -dim)
    elif not isinstance(start, int) or start < -1:
        start = x.sd.math.maximum(start, -array.size(x, axis))
    return slice(
        None if is_from_last else start,
        None if isinstance(end, int) and end <= -_OPEN else end,
        step,
    )


def _moving_window(start: Count, end: Count) -> int | None:
    """The length of a slice like [i, i + 1) that moves with a loop; its place may stay unknown."""
    if not isinstance(start, V) or not isinstance(end, V) or not start._inner:
        return None
    (origin, low), (other, high) = _offset_from(start), _offset_from(end)
    return max(high - low, 0) if origin is other else None


def _offset_from(x: V) -> tuple[V, int]:
    """`x` as another integer plus a known number."""
    offset = 0
    while (op := x.op) is not None and all(element_count(arg.shape) in (0, 1) for arg in op.args):
        known = [known_value(arg) for arg in op.args]
        if (
            op.op_name in _KEEP_ONE_ELEMENT
            and op.args[0].dtype.kind == "i"
            and op.args[0].shape != (0,)
        ):
            x = op.args[0]
        elif op.op_name in ("add", "subtract") and known[1] is not None:
            x, offset = op.args[0], offset + known[1].item() * (1 if op.op_name == "add" else -1)
        elif op.op_name == "add" and known[0] is not None:
            x, offset = op.args[1], offset + known[0].item()
        else:
            break
    return x, offset


@converter("Gather")
def gather(node: Node, x: V, indices: V, *, axis: int = 0) -> V:
    return array.take(x, indices, axis)


@converter("GatherElements")
def gather_elements(node: Node, x: V, indices: V, *, axis: int = 0) -> V:
    # Unlike NumPy's, the indices may be shorter than `x` along any axis.
    axis = as_axis(axis, x.ndim)
    return x[tuple(indices if a == axis else positions(indices, a) for a in range(x.ndim))]


@converter("GatherND")
def gather_nd(node: Node, x: V, indices: V, *, batch_dims: int = 0) -> V:
    return array.gather_nd(x, indices, batch_dims)


@converter("ScatterND")
def scatter_nd(node: Node, x: V, indices: V, updates: V, *, reduction: str = "none") -> V:
    if choice("reduction", reduction, (*_REDUCTIONS, "mean")) != "mean":
        return array.scatter_nd(x, indices, updates, _REDUCTIONS[reduction.lower()])
    wide = at_least_float32(x.dtype) if x.dtype in FLOATS else INT64
    total = array.scatter_nd(cast(x, wide), indices, cast(updates, wide), "add")
    count = array.scatter_nd(array.ones_like(total), indices, 1, "add")
    return cast(total / count if x.dtype in FLOATS else total // count, x.dtype)


@converter("Scatter", "ScatterElements")
def scatter_elements(
    node: Node, x: V, indices: V, updates: V, *, axis: int = 0, reduction: str = "none"
) -> V:
    return scatter_nd(
        node, x, index_tuples(indices, as_axis(axis, x.ndim)), updates, reduction=reduction
    )


@converter("TensorScatter")
def write_to_cache(
    node: Node,
    cache: V,
    update: V,
    starts: V | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> V:
    axis = as_axis(axis, cache.ndim)
    places = positions(update, axis)
    if starts is not None:
        places = places + array.expand_dims(starts, range(1, cache.ndim))
    if choice("mode", mode, ("linear", "circular")) == "circular":
        places = places % array.size(cache, axis)
    return array.put_along_axis(cache, places, update, axis)


@converter("ReverseSequence")
def reverse_sequence(node: Node, x: V, lengths: V, *, batch_axis: int = 1, time_axis: int = 0) -> V:
    return array.reverse_sequence(x, lengths, time_axis, batch_axis)


@converter("TopK")
def top_k(
    node: Node, x: V, k: V | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Sequence[V]:
    return array.top_k(x, k, axis, bool(largest))  # sorted=0 allows any order, this one too
