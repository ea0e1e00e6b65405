"""Non-maximum suppression, and the post-processing custom op of SSD detectors."""

import math

from batchconv.builder import Builder
from batchconv.decompositions import non_max_suppression
from batchconv.decompositions.control_flow import cond, scan
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.dims import are_compatible, can_equal
from batchconv.ir.types import F32, I32
from batchconv.ops import elementwise as ops
from batchconv.ops.common import require_rank
from batchconv.ops.detection import DetectionPostProcess
from batchconv.ops.reduce import SUM, TopK
from batchconv.readers.tensorflow.registry import importer

_MIN_FLOAT32 = -3.4028234663852886e38  # the score threshold of op versions without that operand


def _clamp_limit(b: Builder, scores: Node, limit: Node, padded: bool) -> Node:
    """Clamp `limit` to the box count: callers pass huge values for no limit, and the runtime would allocate that
    size.
    """
    require_rank(scores, 1, "scores")
    limit = b.reshape(limit, [])
    if padded or (limit.is_constant and not isinstance(scores.shape[0], int) and limit.scalar <= 1 << 16):
        return limit
    return b.minimum(limit, b.to_scalar(b.get_dim(scores, 0)))


def _cast_operands(b: Builder, boxes: Node, scores: Node, *thresholds: Node) -> list[Node]:
    if scores.rank != 1 or not are_compatible(boxes.shape, (scores.shape[0], 4)):
        raise DiagnosticError(
            f"boxes must have shape [n, 4] and scores [n]; got boxes {boxes.type} and scores {scores.type}"
        )
    return [b.cast(x, F32) for x in (boxes, scores, *thresholds)]


def _trim_results(b: Builder, results: list[Node], padded: bool) -> list[Node]:
    *vectors, count = results
    return results if padded else [*(b.slice(vector, [0], [count]) for vector in vectors), count]


@importer("NonMaxSuppressionV4", outputs=("selected_indices", "valid_outputs"))
def suppress(
    b: Builder,
    boxes: Node,
    scores: Node,
    limit: Node,
    max_overlap: Node,
    min_score: Node,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Node]:
    boxes, scores, max_overlap, min_score = _cast_operands(b, boxes, scores, max_overlap, min_score)
    limit = _clamp_limit(b, scores, limit, pad_to_max_output_size)
    return _trim_results(
        b, non_max_suppression.emit_hard_nms(b, boxes, scores, limit, max_overlap, min_score), pad_to_max_output_size
    )


@importer("NonMaxSuppressionV2", "NonMaxSuppressionV3")
def suppress_v3(
    b: Builder, boxes: Node, scores: Node, limit: Node, max_overlap: Node, min_score: Node | None = None
) -> Node:
    return suppress(b, boxes, scores, limit, max_overlap, min_score or b.const(_MIN_FLOAT32, F32))[0]


@importer("NonMaxSuppression")
def suppress_v1(b: Builder, boxes: Node, scores: Node, limit: Node, *, iou_threshold: float = 0.5) -> Node:
    return suppress_v3(b, boxes, scores, limit, b.const(iou_threshold, F32))


@importer("NonMaxSuppressionV5", outputs=("selected_indices", "selected_scores", "valid_outputs"))
def suppress_softly(
    b: Builder,
    boxes: Node,
    scores: Node,
    limit: Node,
    max_overlap: Node,
    min_score: Node,
    sigma: Node,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Node]:
    dtype = scores.dtype
    boxes, scores, max_overlap, min_score, sigma = _cast_operands(b, boxes, scores, max_overlap, min_score, sigma)
    limit = _clamp_limit(b, scores, limit, pad_to_max_output_size)

    def run_soft_nms() -> list[Node]:
        overlaps, decay = non_max_suppression.create_iou_function(b, boxes), b.div(-0.5, sigma)

        def apply_score_decay(scores: Node, index: Node) -> Node:
            return b.mul(scores, b.emit(ops.EXP, b.mul(b.emit(ops.SQUARE, overlaps(index)), decay)))

        return non_max_suppression.emit_greedy_nms(b, scores, limit, min_score, apply_score_decay)

    def run_hard_nms() -> list[Node]:
        indices, count = non_max_suppression.emit_hard_nms(b, boxes, scores, limit, max_overlap, min_score)
        selected_scores = b.gather(b.pad(scores, [(0, 1)]), indices)
        return [indices, b.select(non_max_suppression.emit_valid_mask(b, limit, count), selected_scores, 0), count]

    indices, selected_scores, count = cond(b, b.binary(ops.GREATER, sigma, 0), run_soft_nms, run_hard_nms)
    return _trim_results(b, [indices, b.cast(selected_scores, dtype), count], pad_to_max_output_size)


@importer("NonMaxSuppressionWithOverlaps")
def suppress_by_overlaps(
    b: Builder, overlaps: Node, scores: Node, limit: Node, max_overlap: Node, min_score: Node
) -> Node:
    def mask_overlapping_scores(scores: Node, index: Node) -> Node:
        return b.select(b.emit(ops.GREATER, b.gather(overlaps, index, 1), max_overlap), -math.inf, scores)

    return _trim_results(
        b,
        non_max_suppression.emit_greedy_nms(
            b, scores, _clamp_limit(b, scores, limit, False), min_score, mask_overlapping_scores
        ),
        False,
    )[0]


@importer("CombinedNonMaxSuppression", outputs=("nmsed_boxes", "nmsed_scores", "nmsed_classes", "valid_detections"))
def suppress_each_class(
    b: Builder,
    boxes: Node,
    scores: Node,
    class_limit: Node,
    total_limit: Node,
    max_overlap: Node,
    min_score: Node,
    *,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> list[Node]:
    """Loop over every (image, class) pair, then select each image's highest-scoring detections."""
    require_rank(boxes, 4, "boxes")
    require_rank(scores, 3, "scores")
    if boxes.shape[2] != 1 and not can_equal(boxes.shape[2], scores.shape[2]):
        raise DiagnosticError(
            f"boxes.shape[2] must be 1 or equal scores.shape[2]; got boxes {boxes.type} and scores {scores.type}"
        )
    batch, box_count, classes = b.get_dims(scores)
    box_set_count = b.to_scalar(b.get_dim(boxes, 2))  # 1 if all classes share boxes, otherwise the class count
    limit = b.minimum(b.minimum(class_limit, total_limit), b.to_scalar(box_count))
    pair_count = b.multiply_sizes([batch, classes])
    images, labels = (b.binary(op, b.arange(pair_count), b.to_scalar(classes)) for op in (ops.FLOOR_DIV, ops.FLOOR_MOD))
    box_sets = b.reshape(b.transpose(boxes, (0, 2, 1, 3)), [b.multiply_sizes([batch, box_set_count]), box_count, 4])

    def select(_: list[Node], items: list[Node]) -> tuple[list[Node], list[Node]]:
        class_boxes, class_scores = b.gather(box_sets, items[0]), items[1]
        indices, selected_count = non_max_suppression.emit_hard_nms(
            b, class_boxes, class_scores, limit, max_overlap, min_score
        )
        selected_scores = b.select(
            non_max_suppression.emit_valid_mask(b, limit, selected_count), b.gather(class_scores, indices), -math.inf
        )
        return [], [b.gather(class_boxes, indices), selected_scores]

    set_indices = b.add(b.mul(images, box_set_count), b.emit(ops.FLOOR_MOD, labels, box_set_count))
    _, (selected_boxes, selected_scores) = scan(
        b, select, [], [set_indices, b.reshape(b.transpose(scores, (0, 2, 1)), [pair_count, box_count])]
    )
    slot_count = b.mul(limit, b.to_scalar(classes))
    total = b.minimum(total_limit, b.mul(class_limit, b.to_scalar(classes))) if pad_per_class else total_limit
    padding = b.maximum(b.sub(total, slot_count), 0)
    top_scores, order = b.emit_results(
        TopK(), b.pad(b.reshape(selected_scores, [batch, slot_count]), [(0, 0), (0, padding)], -math.inf), total
    )
    is_valid = b.emit(ops.GREATER, top_scores, min_score)
    selected_boxes = b.gather(
        b.reshape(selected_boxes, [batch, slot_count, 4]), b.select(is_valid, order, 0), 1, batch_dims=1
    )
    return [
        b.select(b.expand_dims(is_valid, 2), b.clamp(selected_boxes, 0, 1) if clip_boxes else selected_boxes, 0),
        b.select(is_valid, top_scores, 0),
        b.select(is_valid, b.cast(b.emit(ops.FLOOR_DIV, order, limit), F32), 0),
        b.reduce(SUM, b.cast(is_valid, I32), [1]),
    ]


@importer(
    DetectionPostProcess.name, outputs=("detection_boxes", "detection_classes", "detection_scores", "num_detections")
)
def detection_post_process(
    b: Builder,
    encodings: Node,
    scores: Node,
    anchors: Node,
    *,
    max_detections: int,
    max_classes_per_detection: int,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> list[Node]:
    op = DetectionPostProcess(
        max_detections,
        max_classes_per_detection,
        num_classes,
        nms_score_threshold,
        nms_iou_threshold,
        y_scale,
        x_scale,
        h_scale,
        w_scale,
        detections_per_class,
        use_regular_nms,
    )
    return b.emit_results(op, encodings, scores, anchors)
