"""Non-maximum suppression: the two builtins, and the custom op that ends an SSD detector. They evaluate on the host."""

import heapq
from typing import Any

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Builtin, Node, Op, TensorType, frozen_op
from batchconv.ir.dims import are_compatible
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import F32, I32
from batchconv.ops.common import as_length, require_dtype, require_rank, to_host
from batchconv.ops.custom import encode_flexbuffer_map
from gpu_kernels import Array, ArrayModule, HostArray


def compute_iou(box: HostArray, others: HostArray) -> HostArray:
    """Intersection over union, which is zero for a box without area. Corners may come in either order."""
    (low, high), (lows, highs) = (
        (np.minimum(x[..., :2], x[..., 2:]), np.maximum(x[..., :2], x[..., 2:])) for x in (box, others)
    )
    area, areas = (high - low).prod(-1), (highs - lows).prod(-1)
    intersection = np.maximum(np.minimum(high, highs) - np.maximum(low, lows), 0).prod(-1)
    has_area = (area > 0) & (areas > 0)
    return np.asarray(np.where(has_area, intersection, 0) / np.where(has_area, area + areas - intersection, 1))


@frozen_op
class NonMaxSuppression(Op):
    """Takes boxes, scores, a limit and the two thresholds, and gives indices, padded with zeros, and their number.

    This is LiteRT's kernel, which is not TensorFlow's: see `batchconv.decompositions.non_max_suppression`.
    """

    name = "NON_MAX_SUPPRESSION_V4"
    filters_elements = True
    scale_constraint = ScaleConstraint.UNQUANTIZED
    data_operands = slice(0, 2)
    discontinuous = True

    def infer(self, boxes: Node, scores: Node, limit: Node, *thresholds: Node) -> TensorType:
        require_rank(scores, 1, "scores")
        require_dtype(limit, [I32], "limit")
        if not are_compatible(boxes.shape, (scores.shape[0], 4)):
            raise DiagnosticError(
                f"boxes {boxes.type} must have shape [{scores.shape[0]}, 4] to match scores {scores.type}"
            )
        shape = (as_length(limit.get_elements("limit")[0]),)
        return TensorType.from_results(
            *self._select_results(TensorType(I32, shape), TensorType(F32, shape), TensorType(I32, ()))
        )

    def _select_results(self, indices: Any, scores: Any, count: Any) -> tuple[Any, ...]:
        return indices, count

    def evaluate(self, xp: ArrayModule, *operands: Array) -> Array:
        boxes, scores, limit, iou_threshold, score_threshold, *sigma = map(to_host, operands)
        decay = np.float32(-0.5) / sigma[0] if sigma and sigma[0] > 0 else np.float32(0)
        indices, selected_scores, count = np.zeros(limit, I32), np.zeros(limit, F32), 0
        queue = [(-scores[index], index, 0) for index in np.flatnonzero(scores > score_threshold)]
        max_count = min(int(limit), len(queue))
        heapq.heapify(queue)
        while queue and count < max_count:
            negated, index, compared_count = heapq.heappop(queue)
            ious = compute_iou(boxes[index], boxes[indices[compared_count:count]])
            if (ious >= iou_threshold).any():
                continue
            score, compared_count = -negated * np.exp(decay * ious * ious).prod(), count
            if score == -negated:
                indices[count], selected_scores[count] = index, score
                count += 1
            if score > score_threshold:  # even a selected box: only its overlap with itself removes it
                heapq.heappush(queue, (-score, index, compared_count))
        return [xp.asarray(result) for result in self._select_results(indices, selected_scores, np.int32(count))]


@frozen_op
class SoftNonMaxSuppression(NonMaxSuppression):
    """Also takes a sigma, and gives the selected scores as its second result."""

    name = "NON_MAX_SUPPRESSION_V5"
    scale_constraint = ScaleConstraint.UNQUANTIZED

    def _select_results(self, indices: Any, scores: Any, count: Any) -> tuple[Any, ...]:
        return indices, scores, count


@frozen_op
class DetectionPostProcess(Op):
    """From box encodings, class scores and anchors to boxes, classes, scores and their count.

    Unused output slots are zero here. The runtime may leave them uninitialized.
    """

    max_detections: int
    max_classes_per_detection: int
    num_classes: int
    nms_score_threshold: float
    nms_iou_threshold: float
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    detections_per_class: int = 100
    use_regular_nms: bool = False
    name = "TFLite_Detection_PostProcess"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    data_operands = slice(0, 3)
    discontinuous = has_uninitialized_outputs = True

    def infer(self, encodings: Node, scores: Node, anchors: Node) -> TensorType:
        require_rank(encodings, 3, "box encodings")
        require_rank(scores, 3, "class scores")
        count, classes = encodings.shape[1], scores.shape[2]
        shapes_match = are_compatible(encodings.shape[:1] + scores.shape[:2] + anchors.shape, (1, 1, count, count, 4))
        if not shapes_match or (isinstance(classes, int) and classes - self.num_classes not in (0, 1)):
            raise DiagnosticError(
                f"expected one image with {self.num_classes} classes and an anchor for each box; "
                f"got box encodings {encodings.type}, class scores {scores.type} and anchors {anchors.type}"
            )
        if not 0 < self.nms_iou_threshold <= 1 or min(self.max_detections, self.max_classes_per_detection) < 1:
            raise DiagnosticError(
                f"nms_iou_threshold ({self.nms_iou_threshold}) must lie in (0, 1], and max_detections "
                f"({self.max_detections}) and max_classes_per_detection ({self.max_classes_per_detection}) must be "
                "positive"
            )
        slots = self.max_detections * self.max_classes_per_detection
        return TensorType.from_results(*(TensorType(F32, s) for s in ((1, slots, 4), (1, slots), (1, slots), (1,))))

    def evaluate(self, xp: ArrayModule, *operands: Array) -> Array:
        encodings, scores, anchors = map(to_host, operands)
        offsets = encodings[0, :, :4] / np.array([self.y_scale, self.x_scale, self.h_scale, self.w_scale])
        centres = (offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(F32)
        half_sizes = (np.exp(offsets[:, 2:]) * anchors[:, 2:] / 2).astype(F32)
        boxes, scores = (
            np.concatenate([centres - half_sizes, centres + half_sizes], 1),
            scores[0, :, -self.num_classes :],
        )
        if not (half_sizes >= 0).all():
            raise DiagnosticError("an anchor has a negative size")
        if self.use_regular_nms:
            limit = min(self.detections_per_class, self.max_detections)
            pairs = [(box, c) for c in range(self.num_classes) for box in self._select(boxes, scores[:, c], limit)]
            detections = [[pair] for pair in sorted(pairs, key=lambda pair: -scores[pair])[: self.max_detections]]
            stride = 1
        else:
            stride = self.max_classes_per_detection
            best = self._select(boxes, scores.max(1), self.max_detections)
            detections = [[(box, c) for c in np.argsort(-scores[box], kind="stable")[:stride]] for box in best]
        rows = np.zeros((1, self.max_detections * self.max_classes_per_detection, 6), F32)
        for detection_index, detection in enumerate(detections):
            for slot, (box, c) in enumerate(detection, detection_index * stride):
                rows[0, slot] = (*boxes[box], c, scores[box, c])
        return [xp.asarray(result, F32) for result in (rows[..., :4], rows[..., 4], rows[..., 5], [len(detections)])]

    def _select(self, boxes: HostArray, scores: HostArray, limit: int) -> list[int]:
        candidates = np.argsort(-scores, kind="stable")
        candidates, selected = candidates[scores[candidates] >= np.float32(self.nms_score_threshold)], list[int]()
        while candidates.size and len(selected) < limit:
            selected.append(candidates[0])
            candidates = candidates[1:][
                compute_iou(boxes[candidates[0]], boxes[candidates[1:]]) <= np.float32(self.nms_iou_threshold)
            ]
        return selected

    def encode(self) -> Builtin:
        return Builtin(self.name, custom_options=encode_flexbuffer_map(vars(self)))
