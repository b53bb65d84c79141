"""Ops on boxes, each given as (y1, x1, y2, x2)."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from samediff.errors import SameDiffError
from samediff.graph import (
    DType,
    DynamicCustomOp,
    Operand,
    SDVariable,
    Shape,
    as_float,
    cast,
    widened,
)
from samediff.graph.operands import as_integers
from samediff.graph.rules import (
    AxisRule,
    axis_rule,
    unrelated,
)
from samediff.graph.types import INT64, HostArray, at_least_float32, may_equal
from samediff.ops import array
from samediff.ops.array.sizes import Size, as_size, data_size, declared_shape
from samediff.ops.cnn.windows import PerAxis, per_axis
from samediff.ops.math import clip, floor, minimum

__all__ = ["crop_and_resize", "non_max_suppression"]

V = SDVariable

# A sample this little outside the image is on its edge, but for rounding.
_SLACK = 1e-6


def _samples(start: V, stop: V, count: int, length: V) -> tuple[list[tuple[V, V]], V]:
    """For [boxes, count] places on an axis: two pixels with weights, and whether it is inside."""
    share = array.linspace(start, stop, count).T if count > 1 else ((start + stop) / 2)[:, None]
    place = clip(share, 0, 1) * cast(length - 1, share.dtype)
    before, fraction = cast(floor(place), INT64), place - floor(place)
    neighbours = [(before, 1 - fraction), (minimum(before + 1, length - 1), fraction)]
    return neighbours, (share >= -_SLACK) & (share <= 1 + _SLACK)


def crop_and_resize(
    images: Operand, boxes: Operand, box_indices: Operand, size: PerAxis, fill_value: float = 0.0
) -> V:
    """Boxes [B, 4] from images [N, C, H, W], sampled bilinearly, as [B, C, *size].

    `box_indices` [B] say from which image. Coordinates 0 and 1 are the centres of the first and
    last pixel, and samples beyond are `fill_value`. The boxes have gradients too.
    """
    images, boxes = as_float(images), as_float(boxes)
    chosen = as_integers(box_indices, "Box indices")
    if images.ndim != 4 or chosen.ndim != 1 or not may_equal(boxes.shape, (*chosen.shape, 4)):
        raise SameDiffError(
            f"Expected [N, C, H, W], [B, 4] and [B], but got {images}, {boxes} and {chosen}."
        )
    y1, x1, y2, x2 = array.unstack(widened(boxes), 1, 4)
    height, width = per_axis(size, 2, "size")
    rows, row_inside = _samples(y1, y2, height, array.size(images, 2))
    columns, column_inside = _samples(x1, x2, width, array.size(images, 3))
    first, *others = (
        images[chosen[:, None, None], :, y[:, :, None], x[:, None]]
        * (up[:, :, None] * across[:, None])[..., None]
        for y, up in rows
        for x, across in columns
    )
    crops = cast(array.moveaxis(sum(others, first), -1, 1), images.dtype)
    return array.where(
        row_inside[:, None, :, None] & column_inside[:, None, None], crops, fill_value
    )


class NonMaxSuppression(DynamicCustomOp):
    """Picks boxes greedily by score, passing over those that overlap an earlier pick.

    A fourth input takes the place of `iou_threshold`.
    """

    op_name, tensorflow_name = "non_max_suppression", "NonMaxSuppressionV3"
    iou_threshold: float = 0.5
    score_threshold: float | None = None

    def lower(
        self, boxes: jax.Array, scores: jax.Array, size: HostArray, limit: Any = None
    ) -> jax.Array:
        none = jnp.full(size.item(), -1)
        if not scores.size or not none.size:
            return none
        order = jnp.argsort(scores, descending=True)
        corners = boxes.astype(at_least_float32(boxes.dtype))[order].reshape(-1, 2, 2)
        low, high = corners.min(1), corners.max(1)
        areas, limit = (high - low).prod(1), self.iou_threshold if limit is None else limit

        def pick(state: Any) -> Any:
            count, picks, is_open = state
            best = is_open.argmax()
            sides = jnp.minimum(high, high[best]) - jnp.maximum(low, low[best])
            shared = jnp.maximum(sides, 0).prod(1)
            overlaps = shared / (areas + areas[best] - shared) > limit
            is_open = (is_open & ~overlaps).at[best].set(False)
            return count + 1, picks.at[count].set(order[best]), is_open

        floor = -jnp.inf if self.score_threshold is None else self.score_threshold
        start = 0, none, scores[order] > floor
        return jax.lax.while_loop(lambda s: (s[0] < none.size) & s[2].any(), pick, start)[1]

    def static_inputs(self) -> Collection[int]:
        return (2,)

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [INT64]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        boxes, scores = input_shapes[:2]
        if len(scores) != 1 or not may_equal(boxes, (*scores, 4)):
            raise SameDiffError("it takes boxes [N, 4] and scores [N]")
        return [declared_shape(self.args[2])]


@axis_rule.register
def _suppression_axes(op: NonMaxSuppression) -> AxisRule:
    return AxisRule(unrelated(op.args), unrelated(op.outputs, "output"))


def non_max_suppression(
    boxes: Operand,
    scores: Operand,
    size: Size = None,
    iou_threshold: float = 0.5,
    score_threshold: float | None = None,
) -> V:
    """The indices [size] of the best of boxes [N, 4] by scores [N].

    A box is dropped if its intersection over union with a better one is above `iou_threshold`,
    or if its score is not above `score_threshold`. Given a `size`, the rest is filled with -1.
    """
    scores = as_float(scores)
    most = array.size(scores) if size is None else as_size(size)
    picks = NonMaxSuppression.of(
        as_float(boxes),
        scores,
        most,
        iou_threshold=float(iou_threshold),
        score_threshold=None if score_threshold is None else float(score_threshold),
    )
    return picks[: data_size((picks >= 0).sum(), most)] if size is None else picks
