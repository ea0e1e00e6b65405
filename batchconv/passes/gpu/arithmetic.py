"""Arithmetic that the accelerator does not accept, or accepts and computes incorrectly."""

import math

from batchconv.builder import Builder
from batchconv.ir import GetResult, Node
from batchconv.ir.dims import normalize_axis
from batchconv.ir.types import F32
from batchconv.ops import elementwise as ops
from batchconv.ops.linear import BatchMatMul, LogSoftmax, Softmax
from batchconv.ops.reduce import REDUCE_MAX, SUM, ArgMax, ArgMin, TopK
from batchconv.ops.sequence import Cumsum
from batchconv.passes.gpu.ranks import has_high_rank, has_static_shapes
from batchconv.passes.legalize.missing_ops import get_static_shape
from batchconv.passes.legalize.ranks import reshape_around_axis
from batchconv.passes.rewriter import rewrite_rule
from batchconv.targets.gpu import MAX_RANK, VECTOR_WIDTH


@rewrite_rule(ArgMax, ArgMin)
def normalize_arg_max(b: Builder, node: Node) -> Node | None:
    """ARG_MIN has no kernel, and ARG_MAX can be wrong on a last axis that is not a multiple of `VECTOR_WIDTH`."""
    x, axes = node.inputs
    if axes.ints is None or not has_static_shapes(node):
        return None
    if isinstance(node.op, ArgMin):
        return b.emit(ArgMax(node.dtype), b.emit(ops.NEG, x), axes) if x.dtype == F32 else None
    axis = normalize_axis(axes.ints[0], x.rank)
    if x.rank <= MAX_RANK and (axis < x.rank - 1 or get_static_shape(x)[-1] % VECTOR_WIDTH == 0):
        return None
    return b.reshape(b.emit(node.op, reshape_around_axis(b, x, axis), b.ints(1)), get_static_shape(node))


@rewrite_rule(GetResult)
def pad_top_k_input(b: Builder, node: Node) -> Node | None:
    """TOPK_V2 is wrong unless the last axis is a multiple of `VECTOR_WIDTH`. Ties never select the padding."""
    match node.producer:
        case Node(TopK() as op, [x, k]) if x.dtype == F32 and has_static_shapes(node):
            *outer_shape, length = get_static_shape(x)
            if pad_count := -length % VECTOR_WIDTH:
                padding = b.full([*outer_shape, pad_count], -math.inf, F32)
                return b.emit(node.op, b.emit(op, b.concat([x, padding], x.rank - 1), k))
    return None


@rewrite_rule(Cumsum)
def normalize_cumsum(b: Builder, node: Node) -> Node | None:
    """The accelerator accepts `exclusive` and `reverse`, and is then wrong."""
    op, (x, axes) = node.op, node.inputs
    assert isinstance(op, Cumsum)
    if axes.ints is None or not has_static_shapes(node) or (op == Cumsum() and x.rank <= MAX_RANK):
        return None
    x = reshape_around_axis(b, x, normalize_axis(axes.ints[0], x.rank))
    x = b.emit(Cumsum(), b.reverse(x, 1) if op.reverse else x, b.ints(1))
    if op.exclusive:
        x = b.narrow(b.pad(x, [(0, 0), (1, 0), (0, 0)]), 1, 0, -1)
    return b.reshape(b.reverse(x, 1) if op.reverse else x, get_static_shape(node))


@rewrite_rule(BatchMatMul)
def normalize_matmul(b: Builder, node: Node) -> Node | None:
    """The first operand must not be constant, and the batch dimensions do not broadcast."""
    op, (x, y) = node.op, node.inputs
    assert isinstance(op, BatchMatMul)
    if node.dtype != F32 or not has_static_shapes(node):
        return None
    if x.is_constant and not y.is_constant:
        return b.move_axis(
            b.emit(BatchMatMul(not op.transpose_y, not op.transpose_x), y, x), node.rank - 1, node.rank - 2
        )
    if not has_high_rank(node) and (y.rank == 2 or x.shape[:-2] == y.shape[:-2]):
        return None
    shape = get_static_shape(node)
    operands = [b.broadcast_to(each, [*shape[:-2], *get_static_shape(each)[-2:]]) for each in (x, y)]
    return b.reshape(b.emit(op, *(b.flatten(each, node.rank - 2) for each in operands)), shape)


@rewrite_rule(LogSoftmax)
def decompose_log_softmax(b: Builder, node: Node) -> Node | None:
    (x,) = node.inputs
    if node.dtype != F32 or not has_static_shapes(node):
        return None
    shifted = b.sub(x, b.reduce(REDUCE_MAX, x, [x.rank - 1], keep_dims=True))
    return b.sub(shifted, b.emit(ops.LOG, b.reduce(SUM, b.emit(ops.EXP, shifted), [x.rank - 1], keep_dims=True)))


@rewrite_rule(Softmax)
def unfuse_softmax_beta(b: Builder, node: Node) -> Node | None:
    assert isinstance(node.op, Softmax)
    return None if node.op.beta == 1 else b.emit(Softmax(), b.mul(node.inputs[0], node.op.beta))
