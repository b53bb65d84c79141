"""Runs convolutions channels last, as the hardware prefers, with few transposes between them."""

from samediff.compiler.device import on_gpu
from samediff.compiler.passes.patterns import differentiated_inputs
from samediff.graph import DynamicCustomOp, SDVariable
from samediff.graph.rewrite import Variables, rewrite
from samediff.ops.array import expand_dims, moveaxis, transpose
from samediff.ops.array.joining import Concatenate
from samediff.ops.array.shapes import Transpose, inverse_permutation
from samediff.ops.cnn.convolution import Conv
from samediff.ops.cnn.pooling import Pool
from samediff.ops.elementwise import Elementwise
from samediff.ops.math.reductions import ArgExtreme, Reduction
from samediff.ops.nn.normalization import BatchNorm, Normalize
from samediff.ops.training_mode import TrackAverage


def channels_last(outputs: Variables) -> Variables:
    """Wraps each convolution in transposes, and moves them on until they cancel."""
    restored: dict[SDVariable, SDVariable] = {}  # channels-first values, with their sources

    def last(x: SDVariable, rank: int) -> SDVariable:
        if x in restored and x.ndim == rank:
            return restored[x]
        return transpose(expand_dims(x, range(rank - x.ndim)), _to_last(rank)) if x.ndim else x

    def first(y: SDVariable) -> SDVariable:
        result = Transpose.of(y, axes=inverse_permutation(_to_last(y.ndim)))
        restored[result] = y
        return result

    def move(op: DynamicCustomOp) -> Variables | None:
        rank = max((arg.ndim for arg in op.args), default=0)
        moved = [arg in restored and arg.ndim == rank for arg in op.args]
        if not any(moved) and not isinstance(op, Conv):
            return None
        new_axis = inverse_permutation(_to_last(rank))
        all_last = (last(arg, rank) for arg in op.args)
        new: DynamicCustomOp | None
        if isinstance(op, Conv | Pool):
            new = None if op.channels_last else op.rebuilt(list(all_last), channels_last=True)
        elif isinstance(op, Elementwise):
            new = op.rebuilt(list(all_last))
        elif isinstance(op, Concatenate):
            new = op.rebuilt(list(all_last), axis=new_axis[op.axis])
        elif isinstance(op, BatchNorm):
            new = op.rebuilt([last(op.args[0], rank), *op.args[1:]], axis=new_axis[op.axis])
        elif isinstance(op, TrackAverage) and moved[0]:
            new = op.rebuilt([last(op.args[0], rank), op.args[1]])
        elif isinstance(op, Normalize | Reduction) and not isinstance(op, ArgExtreme):
            keeps_order = 1 in op.axes or set(op.axes) >= set(range(2, rank))
            drops_axes = isinstance(op, Reduction) and not op.keepdims
            if drops_axes and not keeps_order:
                return None
            new = op.rebuilt(list(all_last), axes=sorted(new_axis[axis] for axis in op.axes))
            if drops_axes:
                return new.outputs
        else:
            return None
        return None if new is None else [first(output) for output in new.outputs]

    return rewrite(outputs, move)


def kernels_last(outputs: Variables) -> Variables:
    """On a CPU, lays kernels out as XLA wants them there, which an engine then does only once."""
    differentiated = differentiated_inputs(outputs)

    def move(op: DynamicCustomOp) -> Variables | None:
        if (
            not isinstance(op, Conv)
            or not op.channels_last
            or op.maps_last
            or op.args in differentiated
        ):
            return None
        return op.rebuilt([op.args[0], moveaxis(op.args[1], 0, -1)], maps_last=True).outputs

    return outputs if on_gpu() else rewrite(outputs, move)


def _to_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)
