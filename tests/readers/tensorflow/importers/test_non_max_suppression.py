import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import floats, integers

raw = tf.raw_ops
DYNAMIC_SHAPES = [(None, 4), (None,)]

RANDOM_BOXES = [floats(40, 4, low=0, high=1), floats(40, low=0, high=1)]
# A coarse grid produces duplicate boxes, zero-area boxes, tied scores and overlaps of exactly 0.5.
COARSE = [integers(60, 4, high=4, dtype=np.float32), integers(60, high=4, dtype=np.float32) / 4]
NO_BOXES = [np.zeros((0, 4), np.float32), np.zeros(0, np.float32)]
BELOW_THRESHOLD = [RANDOM_BOXES[0], RANDOM_BOXES[1] - 5]


@pytest.mark.parametrize("overlap", [0.0, 0.5, 1.0])
def test_hard(check, overlap):
    def run_model(boxes, scores):
        common = {"boxes": boxes, "scores": scores, "iou_threshold": overlap}
        above = {**common, "score_threshold": 0.25}
        return [
            raw.NonMaxSuppression(**common, max_output_size=5),
            raw.NonMaxSuppressionV2(**common, max_output_size=2**31 - 1),
            raw.NonMaxSuppressionV3(**above, max_output_size=30),
            *raw.NonMaxSuppressionV4(**above, max_output_size=70, pad_to_max_output_size=True),
            *raw.NonMaxSuppressionV5(**above, max_output_size=50, soft_nms_sigma=0.0, pad_to_max_output_size=True),
        ]

    check(run_model, *RANDOM_BOXES, shapes=DYNAMIC_SHAPES, also=[COARSE, NO_BOXES, BELOW_THRESHOLD])


@pytest.mark.parametrize("padded", [False, True])
def test_soft(check, padded):
    def run_model(boxes, scores, sigma):
        options = {
            "max_output_size": 25,
            "iou_threshold": 0.3,
            "score_threshold": 0.2,
            "pad_to_max_output_size": padded,
        }
        return raw.NonMaxSuppressionV5(boxes=boxes, scores=scores, soft_nms_sigma=tf.abs(sigma), **options)

    half = np.float32(0.5)
    also = [[*COARSE, half], [*NO_BOXES, half], [*BELOW_THRESHOLD, half], [*COARSE, np.float32(0)]]
    check(run_model, *RANDOM_BOXES, half, shapes=[*DYNAMIC_SHAPES, ()], also=also)


def test_precomputed_overlaps(check):
    def run_model(overlaps, scores):
        return tf.image.non_max_suppression_overlaps(overlaps, scores, 6, 0.7, -1.0)

    check(run_model, floats(12, 12, low=0, high=1), floats(12))


@pytest.mark.parametrize(
    ("box_set_count", "per_class", "total", "pad", "clip"),
    [(1, 4, 7, False, True), (3, 2, 9, True, False), (3, 50, 70, False, False)],
)
@pytest.mark.parametrize("is_static", [True, False])
def test_combined(check, box_set_count, per_class, total, pad, clip, is_static):
    def run_model(boxes, scores):
        return tuple(tf.image.combined_non_max_suppression(boxes, scores, per_class, total, 0.3, 0.5, pad, clip))

    other = [floats(1, 3, box_set_count, 4), floats(1, 3, 3)]
    dynamic_options = {"shapes": [(None, None, box_set_count, 4), (None, None, 3)], "also": [other]}
    check(
        run_model,
        floats(2, 20, box_set_count, 4, low=-0.2, high=1.2),
        floats(2, 20, 3),
        **({} if is_static else dynamic_options),
    )
