"""Outputs whose rank only a run knows, as after torch's squeeze of a dim that varies."""

from collections.abc import Collection, Sequence

import jax

from samediff.graph import Gradients, SDVariable, Shape, known_value
from samediff.graph.context import deriving
from samediff.graph.rules import AxisRule, axis_rule, passing_on
from samediff.graph.types import HostArray
from samediff.ops.linear import KeepsDType


class WithRank(KeepsDType):
    """Passes its first input on. As a result, that loses leading axes of size 1, down to a rank."""

    op_name = "sd_with_rank"

    def lower(self, x: jax.Array, rank: jax.Array) -> jax.Array:
        return x

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [input_shapes[0]]

    def do_diff(self, gradients: Sequence[SDVariable]) -> Gradients:
        return [gradients[0], None]


class DropAxes(KeepsDType, _registered=False):
    """Its rank changes with its inputs, so no other node may read it."""

    op_name = "drop_axes"

    def lower(self, x: jax.Array, rank: HostArray) -> jax.Array:
        return x.reshape(x.shape[x.ndim - rank.item() :])

    def static_inputs(self) -> Collection[int]:
        return (1,)

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        rank, shape = known_value(self.args[1]), input_shapes[0]
        return [shape if rank is None else shape[len(shape) - rank.item() :]]


@axis_rule.register
def _with_rank_axes(op: WithRank) -> AxisRule:
    return passing_on(op)


@axis_rule.register
def _drop_axes(op: DropAxes) -> AxisRule:
    axes = range(op.args[0].ndim)
    return AxisRule([axes, ()], [axes[len(axes) - op.outputs[0].ndim :]])


def as_result(y: SDVariable) -> SDVariable:
    """What a caller gets for `y`."""
    if not isinstance(y.op, WithRank):
        return y
    with deriving(y.sd, y.name, y.location):
        return DropAxes.of(*y.op.args)
