"""Non-maximum suppression with TensorFlow's results.

LiteRT's kernel differs in four ways. It suppresses at an IoU equal to the threshold, orders equal scores arbitrarily,
selects a box repeatedly if its area is zero or the threshold exceeds 1, and applies hard suppression in soft mode too.
Hard NMS therefore gets operands that avoid these cases, and soft NMS is a loop.
"""

import math
from collections.abc import Callable

from batchconv.builder.array_builder import Builder, Size
from batchconv.decompositions.control_flow import while_loop
from batchconv.decompositions.resize import emit_float_range
from batchconv.ir import Node
from batchconv.ir.types import F32, I32
from batchconv.ops import elementwise as ops
from batchconv.ops.detection import NonMaxSuppression
from batchconv.ops.indexing import DynamicUpdateSlice
from batchconv.ops.reduce import REDUCE_ANY, REDUCE_MAX, REDUCE_PROD, SUM, ArgMax, TopK

_NEXT_FLOAT_FACTOR = 0.625 * 2.0**-23  # x + x * this rounds to the next float32 after x


def _compute_corners(b: Builder, boxes: Node) -> tuple[Node, Node]:
    first, second = b.narrow(boxes, -1, None, 2), b.narrow(boxes, -1, 2)
    return b.minimum(first, second), b.maximum(first, second)


def _compute_area(b: Builder, low: Node, high: Node) -> Node:
    return b.reduce(REDUCE_PROD, b.maximum(b.sub(high, low), 0), [-1])


def emit_hard_nms(
    b: Builder, boxes: Node, scores: Node, limit: Node, iou_threshold: Node, score_threshold: Node
) -> list[Node]:
    """Return the selected indices, zero-padded to `limit`, and their count."""
    # An extra box, which is never selected, keeps the padding index valid when `boxes` is empty.
    boxes, eligible = b.pad(boxes, [(0, 1), (0, 0)]), b.emit(ops.GREATER, scores, score_threshold)
    count = b.get_dim(boxes, 0)
    _, order = b.emit_results(
        TopK(), b.pad(b.select(eligible, scores, -math.inf), [(0, 1)], -math.inf), b.to_scalar(count)
    )
    ranks, candidates = emit_float_range(b, count), b.reduce(SUM, b.cast(eligible, F32), [0])
    boxes = b.gather(boxes, order)
    # A box that can neither suppress nor be suppressed is replaced by one that is disjoint from all others.
    edge = b.add(b.minimum(b.reduce(REDUCE_MAX, b.emit(ops.ABS, boxes), [0, 1]), 1e30), 1)
    rows = b.add(b.mul(b.expand_dims(ranks, 1), b.const([1, 0, 1, 0], F32)), b.const([0, 0, 1, 0], F32))
    disjoint_boxes = b.add(rows, b.mul(edge, b.const([0, 1, 0, 2], F32)))
    has_area = b.binary(ops.GREATER, _compute_area(b, *_compute_corners(b, boxes)), 0)
    interacts = b.emit(ops.LOGICAL_AND, has_area, b.binary(ops.LESS, iou_threshold, 1))
    strict_threshold = b.clamp(b.add(iou_threshold, b.mul(iou_threshold, _NEXT_FLOAT_FACTOR)), 1e-37, 1)
    operands = (
        b.select(b.expand_dims(interacts, 1), boxes, disjoint_boxes),
        b.emit(ops.NEG, ranks),
        limit,
        strict_threshold,
    )
    selected, selected_count = b.emit_results(NonMaxSuppression(), *operands, b.emit(ops.NEG, candidates))
    return [b.select(emit_valid_mask(b, limit, selected_count), b.gather(order, selected), 0), selected_count]


def emit_valid_mask(b: Builder, length: Size, selected_count: Node) -> Node:
    """Return the mask of the first `selected_count` of `length` elements, which are the valid part of a padded
    result.
    """
    return b.emit(ops.LESS, b.arange(length), selected_count)


def create_iou_function(b: Builder, boxes: Node) -> Callable[[Node], Node]:
    """Return a function from a box index to the IoU of that box with each of `boxes`."""
    low, high = _compute_corners(b, boxes)
    areas = _compute_area(b, low, high)

    def compute_ious(index: Node) -> Node:
        intersection = _compute_area(b, b.maximum(low, b.gather(low, index)), b.minimum(high, b.gather(high, index)))
        return b.div(intersection, b.maximum(b.sub(b.add(areas, b.gather(areas, index)), intersection), 1e-37))

    return compute_ious


def emit_greedy_nms(
    b: Builder, scores: Node, limit: Node, score_threshold: Node, rescore: Callable[[Node, Node], Node]
) -> list[Node]:
    """Indices, scores and their number, padded like `emit_hard_nms`'s.

    `rescore(scores, index)` follows each selection.
    """
    box_indices, initial_scores = b.arange(b.get_dim(scores, 0)), scores

    def mask_scores(scores: Node) -> Node:
        return b.select(b.emit(ops.GREATER, scores, score_threshold), scores, -math.inf)

    def should_continue(scores: Node, _: Node, __: Node, count: Node) -> Node:
        has_candidates = b.reduce(REDUCE_ANY, b.emit(ops.GREATER, scores, score_threshold), [0])
        return b.emit(ops.LOGICAL_AND, b.emit(ops.LESS, count, limit), has_candidates)

    def select(scores: Node, indices: Node, selected_scores: Node, count: Node) -> list[Node]:
        # a negative score increases as it decays, but keeps its priority
        priorities = b.minimum(scores, initial_scores)
        padded_priorities = b.pad(priorities, [(0, 1)], -math.inf)  # the runtime checks a body that it will not run
        index, offset = b.emit(ArgMax(I32), padded_priorities, b.ints(0)), b.to_vector([count])
        indices = b.emit(DynamicUpdateSlice(), indices, b.expand_dims(index, 0), offset)
        selected_scores = b.emit(
            DynamicUpdateSlice(), selected_scores, b.expand_dims(b.gather(scores, index), 0), offset
        )
        # Outside XNNPACK, arithmetic would make the infinities of the others finite again.
        is_candidate = b.emit(
            ops.LOGICAL_AND, b.emit(ops.NOT_EQUAL, box_indices, index), b.emit(ops.GREATER, scores, score_threshold)
        )
        scores = b.select(is_candidate, mask_scores(rescore(scores, index)), -math.inf)
        return [scores, indices, selected_scores, b.add(count, 1)]

    capacity = b.maximum(limit, 1)
    start = [mask_scores(scores), b.full([capacity], 0, I32), b.full([capacity], 0, F32), b.ints(0)]
    _, *vectors, count = while_loop(b, should_continue, select, start)
    return [*(b.slice(vector, [0], [limit]) for vector in vectors), count]
