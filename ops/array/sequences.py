"""Rearranging along one axis, and sequences of unequal length in one padded array."""

from samediff.errors import SameDiffError
from samediff.graph import DTypeLike, Operand, SDVariable, as_variable, cast, known_value, literal
from samediff.graph.operands import as_integers
from samediff.graph.types import INT64, as_axes, as_axis, as_dtype, may_equal
from samediff.ops.array import sizes
from samediff.ops.array.creation import arange, zeros
from samediff.ops.array.indexing import positions, take, take_along_axis
from samediff.ops.array.joining import concatenate, split
from samediff.ops.array.scattering import Scatter
from samediff.ops.array.selection import where
from samediff.ops.array.shapes import expand_dims, flatten, reshape
from samediff.ops.array.sizes import Size, as_size, broadcast_to, data_size, dims_of, size_for
from samediff.ops.checks import checked

__all__ = ["repeat", "reverse_sequence", "roll", "sequence_mask"]

V = SDVariable


def repeat(x: Operand, repeats: Operand, axis: int | None = None, size: Size = None) -> V:
    """Each slice along `axis` (or each element) repeated: all equally often, or by one count each.

    Given a `size` for that axis, the result is cut short to fit, or filled up with the last slice.
    """
    x = as_variable(x) if axis is not None else flatten(x)
    axis, counts = as_axis(axis or 0, x.ndim), cast(as_integers(repeats, "Repeats"), INT64)
    counts = checked(counts, counts < 0, "a count of repeats is {}, which is negative")
    length, counts = dims_of(x)[axis], counts[0] if counts.shape == (1,) else counts
    if not counts.shape and size is None:
        before, after = dims_of(x)[:axis], dims_of(x)[axis + 1 :]
        spread = broadcast_to(expand_dims(x, axis + 1), [*before, length, counts, *after])
        return reshape(spread, [*before, length * counts, *after])
    if counts.shape and not may_equal(counts.shape, x.shape[axis : axis + 1]):
        raise SameDiffError(f"The repeats {counts} must be one per slice along axis {axis} of {x}.")
    known, counts = known_value(counts), broadcast_to(counts, [length])
    if size is not None:
        total = as_size(size)
    else:
        total = data_size(counts.sum()) if known is None or not known.ndim else literal(known.sum())
    # Each slice but the last marks where the next one starts.
    ends = x.sd.math.minimum(x.sd.math.cumsum(counts)[:-1], total)
    marks = Scatter.of(zeros([total + 1], INT64), ends[:, None], 1, reduction="add")
    return take(x, reshape(x.sd.math.cumsum(marks)[:-1], [total]), axis)


def roll(x: Operand, shift: int | V, axis: int | None = None) -> V:
    """`x` moved on by `shift` along `axis` (or when flattened); what falls off comes back in."""
    x = as_variable(x)
    if axis is None:
        return reshape(roll(flatten(x), shift, 0), dims_of(x))
    count = x.shape[as_axis(axis, x.ndim)]
    if isinstance(count, int) and isinstance(shift, int) and count:
        cuts = [-shift % count] if shift % count else []
        return concatenate(split(x, cuts, axis)[::-1], axis)  # slices need no checks
    length = sizes.size(x, axis)
    return take(x, (arange(length) - as_size(shift)) % length, axis)


def sequence_mask(lengths: Operand, size: Size = None, dtype: DTypeLike = bool) -> V:
    """Lengths [...] as a mask [..., size] that is true at the first so many steps."""
    lengths = cast(as_integers(lengths, "Lengths"), INT64)
    steps = arange(size_for(lengths - 1) if size is None else as_size(size))
    return cast(steps < lengths[..., None], as_dtype(dtype))


def reverse_sequence(x: Operand, lengths: Operand, axis: int = 1, batch_axis: int = 0) -> V:
    """`x` with the first `lengths[b]` steps along `axis` of each example `b` reversed."""
    x, lengths = as_variable(x), cast(as_integers(lengths, "Lengths"), INT64)
    axis, batch_axis = as_axes((axis, batch_axis), x.ndim)
    if not may_equal(lengths.shape, (x.shape[batch_axis],)):
        raise SameDiffError(f"The lengths {lengths} must be one per example of {x}.")
    is_bad = (lengths < 0) | (lengths > sizes.size(x, axis))
    lengths = checked(lengths, is_bad, "a length is {}, which does not fit the sequence axis")
    ends = expand_dims(lengths, [a for a in range(x.ndim) if a != batch_axis])
    steps = positions(x, axis)
    return take_along_axis(x, where(steps < ends, ends - 1 - steps, steps), axis)
