"""Non-maximum suppression."""

import numpy as np

from tests.tensorflow_.cases import case, floats

BOXES, SCORES = floats(30, 4, low=0, high=1), floats(30, low=0, high=1).round(1)


def all_versions(tf, boxes, scores, most):
    ops, given = tf.raw_ops, {"boxes": boxes, "scores": scores, "max_output_size": most}
    found = [ops.NonMaxSuppression(**given), ops.NonMaxSuppressionV2(**given, iou_threshold=0.1)]
    given |= {"iou_threshold": 0.2, "score_threshold": 0.3}
    for is_padded in (False, True):
        padding = {"pad_to_max_output_size": is_padded}
        found += ops.NonMaxSuppressionV4(**given, **padding)
        found += [ops.NonMaxSuppressionV5(**given, **padding, soft_nms_sigma=s) for s in (0.0, 0.4)]
    return found, ops.NonMaxSuppressionV3(**given)


for most in (0, 5, 40):
    case(
        f"at_most_{most}",
        lambda tf, b, s, most=most: all_versions(tf, b, s, most),
        BOXES,
        SCORES,
        gradients=False,
        any_batch=most == 40,
    )
case("fed_limit", all_versions, BOXES, SCORES, np.int32(7), gradients=False)
case("no_boxes", lambda tf, b, s: all_versions(tf, b, s, 3), BOXES[:0], SCORES[:0], gradients=False)
case(
    "no_boxes_this_time",
    lambda tf, b, s: all_versions(tf, b, s, 3),
    BOXES[:0],
    SCORES[:0],
    gradients=False,
    any_batch=True,
)
case(
    "computed_limit",
    lambda tf, b, s: all_versions(tf, b, s, tf.math.count_nonzero(s > 0.8, dtype=tf.int32)),
    BOXES,
    SCORES,
    gradients=False,
)
case(
    "after_a_mask",
    lambda tf, b, s: all_versions(tf, b[s > 0.2], s[s > 0.2], 9),
    BOXES,
    SCORES,
    gradients=False,
)
case(
    "table",
    lambda tf, t, s: tf.image.non_max_suppression_overlaps(t, s, 20, 0.8, 0.1),
    floats(30, 30, low=0, high=1),
    SCORES,
)
for shared in (1, 3):
    case(
        f"by_class_{shared}",
        lambda tf, b, s: [
            tf.image.combined_non_max_suppression(b, s, 4, 7),
            tf.image.combined_non_max_suppression(b, s, 3, 50, 0.1, 0.7, True, False),
            tf.image.combined_non_max_suppression(b, s, 20, 50, 0.2, 0.4),
        ],
        floats(2, 12, shared, 4, low=-0.2, high=1.2),
        floats(2, 12, 3, low=0, high=1),
        gradients=False,
        any_batch=True,
    )
