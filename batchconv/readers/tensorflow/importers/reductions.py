"""Reductions, and the losses and metrics that decompose into them."""

from dataclasses import replace

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.dims import is_static
from batchconv.ir.types import BOOL, I8, I16, I32
from batchconv.ops import reduce as ops
from batchconv.ops.common import require_floats, require_rank
from batchconv.ops.concatenation import OneHot
from batchconv.ops.elementwise import EXP, GREATER, LESS, LOGICAL_AND, NEG, SQRT, SQUARE
from batchconv.ops.linear import LogSoftmax
from batchconv.readers.tensorflow.importers.arithmetic import is_finite
from batchconv.readers.tensorflow.importers.shapes import rank
from batchconv.readers.tensorflow.registry import importer


def _reduce(b: Builder, op: ops.Reduce, x: Node, axes: Node) -> Node:
    if 0 in axes.shape or (x.type.ranked and not x.rank):
        return x
    if not x.type.ranked and not op.keep_dims and axes is b.arange(rank(b, x)):
        return b.reduce(op, b.flatten(x), [0])
    if x.dtype in (I8, I16) and op.function in ("min", "max") and (0 in x.shape or not is_static(x.shape)):
        limits = np.iinfo(x.dtype)  # the result for an empty axis, even though the kernel computes in int32
        return b.cast(b.clamp(b.emit(op, b.cast(x, I32), b.cast_lengths(axes)), limits.min, limits.max), x.dtype)
    return b.emit(op, x, b.cast_lengths(axes))


def _register_reduction(name: str, op: ops.Reduce) -> None:
    keep_dims_op = replace(op, keep_dims=True)

    @importer(name, any_rank=True)
    def reduce(b: Builder, x: Node, axes: Node, *, keep_dims: bool = False) -> Node:
        return _reduce(b, keep_dims_op if keep_dims else op, x, axes)


_register_reduction("Sum", ops.SUM)
_register_reduction("Mean", ops.MEAN)
_register_reduction("Prod", ops.REDUCE_PROD)
_register_reduction("Max", ops.REDUCE_MAX)
_register_reduction("Min", ops.REDUCE_MIN)
_register_reduction("Any", ops.REDUCE_ANY)
_register_reduction("All", ops.REDUCE_ALL)


def _encode_one_hot(b: Builder, labels: Node, scores: Node) -> Node:
    require_rank(scores, 2, "scores")
    return b.emit(OneHot(), labels, b.to_scalar(b.get_dim(scores, 1)), b.const(True, BOOL), b.const(False, BOOL))


@importer("InTopKV2")
def in_top_k(b: Builder, scores: Node, targets: Node, k: Node) -> Node:
    """Return False for an out-of-range target, and for a row with a non-finite score."""
    label_mask = _encode_one_hot(b, targets, scores)
    target_score = b.reduce(ops.SUM, b.select(label_mask, scores, 0), [1], keep_dims=True)
    higher_count = b.reduce(ops.SUM, b.cast(b.emit(GREATER, scores, target_score), k.dtype), [1])
    finite = b.reduce(ops.REDUCE_ALL, is_finite(b, scores), [1])
    return b.emit(
        LOGICAL_AND,
        b.emit(LESS, higher_count, k),
        b.emit(LOGICAL_AND, finite, b.reduce(ops.REDUCE_ANY, label_mask, [1])),
    )


@importer("InTopK")
def in_top_k_v1(b: Builder, scores: Node, targets: Node, *, k: int) -> Node:
    return in_top_k(b, scores, targets, b.ints(k))


@importer("L2Loss", any_rank=True)
def l2_loss(b: Builder, x: Node) -> Node:
    return b.mul(b.reduce(ops.SUM, b.flatten(b.emit(SQUARE, x)), [0]), 0.5)


@importer("EuclideanNorm")
def euclidean_norm(b: Builder, x: Node, axes: Node, *, keep_dims: bool = False) -> Node:
    require_floats(x)
    return b.emit(SQRT, _reduce(b, replace(ops.SUM, keep_dims=keep_dims), b.emit(SQUARE, x), axes))


@importer("SoftmaxCrossEntropyWithLogits", outputs=("loss", "backprop"))
def cross_entropy(b: Builder, logits: Node, labels: Node) -> list[Node]:
    if not (logits.rank == 2 and isinstance(classes := logits.shape[1], int) and classes > 1):
        logits, labels = b.broadcast_together(logits, labels)  # a single logit broadcasts over all classes
    log_probabilities = b.emit(LogSoftmax(), logits)
    return [
        b.emit(NEG, b.reduce(ops.SUM, b.mul(labels, log_probabilities), [1])),
        b.sub(b.emit(EXP, log_probabilities), labels),
    ]


@importer("SparseSoftmaxCrossEntropyWithLogits", outputs=("loss", "backprop"))
def sparse_cross_entropy(b: Builder, logits: Node, labels: Node) -> list[Node]:
    label_mask, log_probabilities = _encode_one_hot(b, labels, logits), b.emit(LogSoftmax(), logits)
    loss = b.emit(NEG, b.reduce(ops.SUM, b.select(label_mask, log_probabilities, 0), [1]))
    return [loss, b.sub(b.emit(EXP, log_probabilities), b.cast(label_mask, logits.dtype))]
