"""State that a run replaces in place must still be there if one of the run's checks fails."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from samediff.compiler.padding.joining import UncheckedSlice
from samediff.graph import DType, DynamicCustomOp, SDVariable, Shape, literal
from samediff.graph.context import deriving
from samediff.graph.effects import current_effects
from samediff.graph.rewrite import Variables, redirected
from samediff.graph.types import BOOL, INT64, concrete
from samediff.ops import array
from samediff.ops.array.scattering import Scatter
from samediff.ops.array.slicing import DynamicUpdateSlice
from samediff.ops.gradient.recompute import Fence


class _Failed(DynamicCustomOp, _registered=False):
    """Whether a check has failed on the way to its inputs."""

    op_name = "failed"
    pinned = True

    def lower(self, *arrays: jax.Array) -> jax.Array:
        effects = current_effects()
        return jnp.array(False) if effects.fault is None else effects.fault[0] != 0

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [BOOL]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [()]


def kept_on_failure(outputs: Variables, old: Sequence[SDVariable | None]) -> Variables:
    """`outputs`, the last of which give their `old` values again if a check fails.

    Choosing between two whole caches would copy one. So a write into a part is undone by another.
    """
    first, fenced, parts = len(outputs) - len(old), {}, {}
    with deriving(outputs[0].sd, "state"):
        for i, (x, y) in enumerate(zip(old, outputs[first:], strict=True), first):
            if (
                x is not None
                and y.op
                and y not in fenced
                and (part := _overwritten(x, y.op)) is not None
            ):
                whole, parts[i] = Fence.node(x, part).outputs  # so that it is read first
                fenced[y] = y.op.rebuilt([whole, *y.op.args[1:]]).outputs[0]
        moved = redirected([*outputs, *parts.values()], fenced)
        results, parts = (
            list(moved[: len(outputs)]),
            dict(zip(parts, moved[len(outputs) :], strict=True)),
        )
        failed = _Failed.of(*results)
        for i, x in enumerate(old, first):
            if i in parts and (write := results[i].op):
                undone = array.where(failed, parts[i], write.args[2])
                results[i] = write.rebuilt([results[i], write.args[1], undone]).outputs[0]
            elif x is not None:
                results[i] = array.where(failed, x, results[i])
    return results


def _overwritten(x: SDVariable, write: DynamicCustomOp) -> SDVariable | None:
    """The part of `x` that a node replaces, if that is what it does."""
    if not write.args or write.args[0] is not x:
        return None
    if isinstance(write, DynamicUpdateSlice):
        return UncheckedSlice.of(x, write.args[1], literal(write.args[2].shape, INT64))
    if isinstance(write, Scatter) and write.reduction == "update":
        indices = write.args[1]
        return array.gather_nd(
            x, indices % literal(x.shape[: concrete(indices.shape)[-1]], indices.dtype)
        )
    return None
