"""Making, reshaping, indexing and scattering arrays."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.graph import SDVariable, as_variable, cast, known_dims, literal
from samediff.graph.types import INT64, concrete
from samediff.onnx.tensors import TYPE_CODES
from samediff.onnx.writer import Value, Writer, exporter
from samediff.ops import array, math
from samediff.ops.array.indexing import positions
from samediff.ops.array.sizes import as_sizes, dims_of

V = SDVariable

_LARGEST = np.iinfo("int64").max
_REDUCTIONS = {"update": "none", "add": "add", "multiply": "mul", "min": "min", "max": "max"}


@exporter("reshape")
def reshape(w: Writer, op: Any, x: V, shape: V) -> Value:
    return w.add("Reshape", x, shape, allowzero=1)


@exporter("sum_to")
def sum_to(w: Writer, op: Any, x: V, shape: V) -> Value:
    """An unknown dim may turn out to be 1, so then the run picks the axes."""
    spare = x.ndim - op.outputs[0].ndim
    dims = [1] * spare + [*op.outputs[0].shape]
    pairs = zip(dims, x.shape, strict=True)
    if all(isinstance(n, int) or (n is not None and n == m) for n, m in pairs):
        axes = w.integers([axis for axis, dim in enumerate(dims) if dim == 1])
    else:
        is_one = array.pad(shape, (spare, 0), constant_values=1) == 1
        axes = w.add("Reshape", w.add("NonZero", is_one), w.integers([-1]))
    return w.add("Reshape", w.add("ReduceSum", x, axes, noop_with_empty_axes=1), shape, allowzero=1)


@exporter("transpose")
def transpose(w: Writer, op: Any, x: V) -> Value:
    return w.add("Transpose", x, perm=op.axes) if op.axes else x


@exporter("split")
def split(w: Writer, op: Any, x: V, lengths: V) -> Sequence[Value]:
    count = len(op.outputs)
    if set(known_dims(lengths)) == {-1}:
        lengths = as_sizes([array.size(x, op.axis) // count] * count)
    return w.add_many("Split", [x, lengths], count, axis=op.axis)


@exporter("arange")
def arange(w: Writer, op: Any, *bounds: V) -> Value:
    dtype = bounds[0].dtype
    if dtype in ("float32", "float64", "int32", "int64"):
        return w.add("Range", *bounds)
    start, stop, step = (x.astype("int64" if dtype.kind in "iu" else "float32") for x in bounds)
    return cast(array.arange(start, stop, step), dtype)


@exporter("one_hot")
def one_hot(w: Writer, op: Any, indices: V, depth: V) -> Value:
    return cast(indices, INT64)[..., None] == array.arange(depth)


@exporter("pad")
def pad(w: Writer, op: Any, x: V, widths: V) -> Value:
    if op.mode == "constant":
        return w.add("Pad", x, array.concatenate([widths[::2], widths[1::2]]))
    # As indices, since runtimes lack a mode and limit the others to the axis's own length.
    for axis in range(x.ndim):
        if known_dims(widths)[2 * axis : 2 * axis + 2] != (0, 0):
            n = array.size(x, axis)
            i = array.arange(-widths[2 * axis], n + widths[2 * axis + 1])
            if op.mode in ("reflect", "symmetric"):
                repeats_edge = int(op.mode == "symmetric")
                period = x.sd.math.maximum(2 * (n - 1 + repeats_edge), 1)
                i = x.sd.math.minimum(i % period, period - repeats_edge - i % period)
            x = array.take(x, i % n if op.mode == "wrap" else x.sd.math.clip(i, 0, n - 1), axis)
    return x


@exporter("take")
def take(w: Writer, op: Any, x: V, indices: V) -> Value:
    return w.add("Gather", x, cast(indices, INT64), axis=op.axis)


@exporter("index")
def index(w: Writer, op: Any, x: V, *inputs: V) -> Value:
    pattern = op._filled(inputs)
    entries = [entry for entry in pattern if entry is not ...]
    y = _sliced(w, x, [entry for entry in entries if entry is not None])
    if new_axes := [axis for axis, entry in enumerate(entries) if entry is None]:
        y = w.add("Unsqueeze", y, w.integers(new_axes))
    picks = {
        axis: cast(as_variable(entry), INT64)
        for axis, entry in enumerate(entries)
        if isinstance(entry, int | V)
    }
    if len(picks) == 1 or not any(indices.ndim for indices in picks.values()):
        for axis, indices in reversed(picks.items()):
            y = w.add("Gather", y, indices, axis=axis)
        return y
    # Several index arrays broadcast, and their axes go first unless they are neighbours.
    rest = [axis for axis in range(len(entries)) if axis not in picks]
    shape = array.shape(functools.reduce(operator.add, picks.values()))
    tuples = array.stack([array.broadcast_to(each, shape) for each in picks.values()], -1)
    y = w.add("GatherND", w.add("Transpose", y, perm=[*picks, *rest]), tuples)
    places = [place for place, entry in enumerate(pattern) if isinstance(entry, int | V)]
    order, rank = list(range(op.outputs[0].ndim)), tuples.ndim - 1
    if places[-1] - places[0] == len(places) - 1:
        order[: rank + min(picks)] = [*range(rank, rank + min(picks)), *range(rank)]
    return w.add("Transpose", y, perm=order)


def _sliced(w: Writer, x: V, entries: Sequence[Any]) -> Value:
    def bounds(axis: int, part: slice) -> tuple[Any, Any, Any]:
        step = 1 if part.step is None else part.step
        first, last = array.where(step > 0, 0, -1), array.where(step > 0, _LARGEST, -_LARGEST)
        start, stop = (
            (first if part.start is None else part.start),
            (last if part.stop is None else part.stop),
        )
        if part.start is None or (isinstance(step, int) and step > 0):
            return start, stop, step
        # Going backwards from before the first element gives nothing, where ONNX would give that.
        is_empty = math.logical_and(step < 0, start + array.size(x, axis) < 0)
        return array.where(is_empty, 0, start), array.where(is_empty, 0, stop), step

    parts = {
        axis: bounds(axis, entry)
        for axis, entry in enumerate(entries)
        if isinstance(entry, slice)
        and any(b is not None for b in (entry.start, entry.stop, entry.step))
    }
    if not parts:
        return x
    starts, ends, steps = map(as_sizes, zip(*parts.values(), strict=True))
    return w.add("Slice", x, starts, ends, w.integers(parts), steps)


@exporter("scatter")
def scatter(w: Writer, op: Any, x: V, indices: V, updates: V) -> Value:
    shape = [*dims_of(indices)[:-1], *dims_of(x)[concrete(indices.shape[-1:])[0] :]]
    filled = array.broadcast_to(updates, shape)
    return w.add("ScatterND", x, cast(indices, INT64), filled, reduction=_REDUCTIONS[op.reduction])


@exporter("dynamic_slice")
def dynamic_slice(w: Writer, op: Any, x: V, starts: V, sizes: V) -> Value:
    for axis, size in enumerate(known_dims(sizes)):
        if size is None or size != x.shape[axis]:
            x = array.take(x, starts[axis] + array.arange(sizes[axis]), axis)
    return x


@exporter("dynamic_update_slice")
def dynamic_update_slice(w: Writer, op: Any, x: V, starts: V, block: V) -> Value:
    places = [
        array.broadcast_to(positions(block, a) + starts[a], array.shape(block))
        for a in range(x.ndim)
    ]
    return array.scatter_nd(x, array.stack(places, -1), block) if places else block


@exporter("set_row")
def set_row(w: Writer, op: Any, buffer: V, row: V, value: V) -> Value:
    return array.where(positions(buffer, 0) == row, value, buffer)


@exporter("sort", "top_k")
def ordering(w: Writer, op: Any, x: V, k: V | None = None) -> Sequence[Value]:
    count = array.size(x, op.axis) if k is None else k
    if op.outputs[0].shape[op.axis] == 0:  # ONNX asks for at least one
        nothing = x[(slice(None),) * op.axis + (slice(0),)]
        return nothing, cast(nothing, INT64)
    return w.add_many("TopK", [x, count[None]], 2, axis=op.axis, largest=int(op.descending))


@exporter("fold_in")
def fold_in(w: Writer, op: Any, key: V, number: V) -> Value:
    return key


@exporter("random_normal", "random_uniform")
def draw(w: Writer, op: Any, key: V, shape: V) -> Value:
    like = array.broadcast_to(literal(0, op.dtype), shape)
    return w.add(f"{op.onnx_name}Like", like, dtype=TYPE_CODES[op.dtype])


@exporter("true_places")
def true_places(w: Writer, op: Any, mask: V, size: V) -> Value:
    found = w.add("Squeeze", w.add("NonZero", mask), w.integers([0]))
    filled = w.add("Concat", found, array.broadcast_to(array.size(mask), [size]), axis=0)
    return w.add("Slice", filled, w.integers([0]), size[None])
