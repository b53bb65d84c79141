"""Non-maximum suppression, of boxes that are given by two opposite corners."""

from collections.abc import Callable

import numpy as np

from samediff.graph import SDVariable, cast, known_value, literal, widened
from samediff.graph.types import FLOAT32, INT32, INT64
from samediff.importing.values import scalar
from samediff.ops import array, math
from samediff.ops.array.indexing import positions
from samediff.ops.array.sizes import data_size, dims_of
from samediff.ops.control.vectorising import vmap
from samediff.ops.image.boxes import NonMaxSuppression
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable


def _open(scores: V, threshold: V | None) -> V:
    """The scores, with -inf for the boxes that cannot be picked."""
    if threshold is None:
        return scores
    return array.where(scores > cast(scalar(threshold), scores.dtype), scores, -np.inf)


def _most(limit: V, scores: V) -> V:
    """How many picks to make room for."""
    count = array.size(scores, -1)
    return math.minimum(cast(scalar(limit), INT64), count) if limit._static else count


def _fitted(x: V, length: V, axis: int = 0) -> V:
    """Cut or filled up with zeros."""
    missing = math.maximum(length - array.size(x, axis), 0)
    padded = array.pad(x, [(0, missing if a == axis else 0) for a in range(x.ndim)])
    return array.take(padded, array.arange(length), axis)


def _results(picks: V, limit: V, is_padded: bool, *others: V) -> list[V]:
    """From picks that end in -1: the indices, the `others` that go with them, and the count."""
    limit = cast(scalar(limit), INT64)
    count = math.minimum(cast((picks >= 0).sum(), INT64), limit)
    columns = [cast(picks, INT32), *others]
    if is_padded:
        columns = [_fitted(array.where(picks >= 0, each, 0), limit) for each in columns]
    else:
        length = data_size(count, array.size(picks))
        columns = [each[:length] for each in columns]
    return [*columns, cast(count, INT32)]


@converter("NonMaxSuppressionV2", "NonMaxSuppressionV3", "NonMaxSuppressionV4")
def suppress(
    node: Node, boxes: V, scores: V, limit: V, overlap: V, threshold: V | None = None,
    *, pad_to_max_output_size: bool = False,
) -> V | dict[str, V]:  # fmt: skip
    picks = NonMaxSuppression.of(boxes, _open(scores, threshold), _most(limit, scores), overlap)
    indices, count = _results(picks, limit, pad_to_max_output_size)
    return (
        {"selected_indices": indices, "valid_outputs": count} if "V4" in node.op_type else indices
    )


@converter("NonMaxSuppression")
def suppress_by_attribute(
    node: Node, boxes: V, scores: V, limit: V, *, iou_threshold: float = 0.5
) -> V | dict[str, V]:
    return suppress(node, boxes, scores, limit, literal(iou_threshold, FLOAT32))


def _greedy(scores: V, count: V, threshold: V, lowered: Callable[[V, V], V]) -> tuple[V, V]:
    """The picks and their scores, where each pick changes the scores to `lowered(scores, pick)`.

    That gets a spare last score, so that there is always one to pick.
    """
    scores = array.concatenate([scores, array.full([1], -np.inf, scores.dtype)])
    numbers = array.arange(array.size(scores))

    def pick(left: V, _: None) -> tuple[V, tuple[V, V]]:
        best, score = math.argmax(left), left.max()
        following = array.where((numbers == best) | (left == -np.inf), -np.inf, lowered(left, best))
        return _open(following, threshold), (array.where(score > -np.inf, best, -1), score)

    found: tuple[V, V] = scores.sd.scan(pick, _open(scores, threshold), length=count)[1]
    return found


def _overlaps(boxes: V, chosen: V) -> V:
    """The intersection over union of each box with one of them."""
    low, high = math.minimum(boxes[:, :2], boxes[:, 2:]), math.maximum(boxes[:, :2], boxes[:, 2:])
    sides = math.minimum(high, high[chosen]) - math.maximum(low, low[chosen])
    shared, areas = math.prod(math.maximum(sides, 0), 1), math.prod(high - low, 1)
    return math.divide_no_nan(shared, areas + areas[chosen] - shared)


@converter("NonMaxSuppressionV5")
def suppress_softly(
    node: Node, boxes: V, scores: V, limit: V, overlap: V, threshold: V, sigma: V,
    *, pad_to_max_output_size: bool = False,
) -> dict[str, V]:  # fmt: skip
    """With a `sigma` above 0, an overlap lowers a box's score and never drops it."""

    def lowered(left: V, best: V) -> V:
        shares = _overlaps(array.pad(widened(boxes), [(0, 1), (0, 0)]), best)
        faded = left * cast(math.exp(-0.5 / widened(sigma) * shares * shares), left.dtype)
        return array.where(sigma > 0, faded, array.where(shares > overlap, -np.inf, left))

    if known_value(sigma) == 0:
        picks = NonMaxSuppression.of(boxes, _open(scores, threshold), _most(limit, scores), overlap)
        kept = scores[picks]
    else:
        picks, kept = _greedy(scores, _most(limit, scores), threshold, lowered)
    indices, kept, count = _results(picks, limit, pad_to_max_output_size, kept)
    return {"selected_indices": indices, "selected_scores": kept, "valid_outputs": count}


@converter("NonMaxSuppressionWithOverlaps")
def suppress_by_table(node: Node, table: V, scores: V, limit: V, overlap: V, threshold: V) -> V:
    def lowered(left: V, best: V) -> V:
        return array.where(array.pad(table, [(0, 1)] * 2)[:, best] > overlap, -np.inf, left)

    return _results(_greedy(scores, _most(limit, scores), threshold, lowered)[0], limit, False)[0]


@converter("CombinedNonMaxSuppression")
def suppress_by_class(
    node: Node, boxes: V, scores: V, class_limit: V, limit: V, overlap: V, threshold: V,
    *, pad_per_class: bool = False, clip_boxes: bool = True,
) -> dict[str, V]:  # fmt: skip
    """From boxes [B, N, 1 or classes, 4] and scores [B, N, classes], the best of all classes."""
    batch, _, classes = dims_of(scores)
    boxes = array.swapaxes(array.broadcast_to(boxes, [*dims_of(scores), 4]), 1, 2)
    scores = _open(array.swapaxes(scores, 1, 2), threshold)
    each = math.minimum(cast(scalar(class_limit), INT64), array.size(scores, 2))
    of_image = vmap(node.sd, lambda b, s: NonMaxSuppression.of(b, s, each, overlap), 0, 0)
    picks = vmap(node.sd, of_image, 0, 0)(boxes, scores)
    found = array.where(picks >= 0, array.take_along_axis(scores, picks), -np.inf)
    length = cast(scalar(limit), INT64)
    length = math.minimum(length, scalar(class_limit) * classes) if pad_per_class else length
    flat = [batch, classes * each]
    best, order = array.top_k(array.reshape(found, flat), math.minimum(length, classes * each))
    kinds, is_valid = order // each, best > -np.inf
    numbers = array.take_along_axis(array.reshape(picks, flat), order)
    corners = boxes[positions(order, 0), kinds, numbers]
    corners = math.clip(corners, 0, 1) if clip_boxes else corners
    return {
        "nmsed_boxes": _fitted(array.where(is_valid[..., None], corners, 0), length, 1),
        "nmsed_scores": _fitted(array.where(is_valid, best, 0), length, 1),
        "nmsed_classes": _fitted(array.where(is_valid, cast(kinds, FLOAT32), 0), length, 1),
        "valid_detections": cast(is_valid.sum(1), INT32),
    }
