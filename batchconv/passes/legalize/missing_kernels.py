"""Decompositions of ops that the release named by `target_runtime` does not support."""

import math
from dataclasses import replace

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.dims import can_equal, is_static
from batchconv.ir.types import BOOL, F32, I32, I64
from batchconv.ops.concatenation import Tile
from batchconv.ops.convolution import Conv2D
from batchconv.ops.elementwise import (
    ABS,
    ADD,
    ERFC,
    GREATER,
    LESS,
    LOGICAL_NOT,
    NEG,
    RELU6,
    RELU_0_TO_1,
    SIGN,
    SUB,
    TANH,
    Gelu,
)
from batchconv.ops.reduce import REDUCE_ALL, REDUCE_ANY, Reduce
from batchconv.ops.shape import BroadcastTo, Range
from batchconv.ops.slicing import Slice, StridedSlice
from batchconv.ops.transposed import TransposeConv
from batchconv.passes.rewriter import rewrite_rule
from batchconv.targets import LITERT


def _is_too_new(b: Builder, node: Node) -> bool:
    return b.target is not LITERT and not b.target.is_legal(node) and LITERT.is_legal(node)


@rewrite_rule(Gelu)
def decompose_gelu(b: Builder, node: Node) -> Node | None:
    assert isinstance(node.op, Gelu)
    if not _is_too_new(b, node):
        return None
    (x,) = node.inputs
    if node.op.approximate:
        factor = b.add(b.mul(b.mul(x, x), 0.044715 * math.sqrt(2 / math.pi)), math.sqrt(2 / math.pi))
        return b.mul(b.mul(x, 0.5), b.add(b.emit(TANH, b.mul(x, factor)), 1))
    return b.mul(b.mul(x, 0.5), b.emit(ERFC, b.mul(x, -math.sqrt(0.5))))


@rewrite_rule(RELU_0_TO_1)
def decompose_relu_0_to_1(b: Builder, node: Node) -> Node | None:
    """Use a scaled RELU6, because canonicalization would merge two consecutive clamps into RELU_0_TO_1 again."""
    if not _is_too_new(b, node):
        return None
    return b.mul(b.emit(RELU6, b.mul(node.inputs[0], 6)), 1 / 6)


@rewrite_rule(SIGN)
def decompose_sign(b: Builder, node: Node) -> Node | None:
    if node.dtype not in (F32, I32) or not _is_too_new(b, node):
        return None
    (x,) = node.inputs
    return b.sub(b.cast(b.binary(GREATER, x, 0), x.dtype), b.cast(b.binary(LESS, x, 0), x.dtype))


@rewrite_rule(ABS)
def decompose_abs(b: Builder, node: Node) -> Node | None:
    (x,) = node.inputs
    return b.maximum(x, b.emit(NEG, x)) if node.dtype == I32 and _is_too_new(b, node) else None


@rewrite_rule(REDUCE_ALL)
def decompose_reduce_all(b: Builder, node: Node) -> Node | None:
    assert isinstance(node.op, Reduce)
    if not _is_too_new(b, node):
        return None
    x, axes = node.inputs
    return b.emit(LOGICAL_NOT, b.emit(replace(REDUCE_ANY, keep_dims=node.op.keep_dims), b.emit(LOGICAL_NOT, x), axes))


@rewrite_rule(Range)
def compute_range_in_int32(b: Builder, node: Node) -> Node | None:
    """Counts the steps in int32, which holds the length of any tensor."""
    if node.dtype != I64 or not _is_too_new(b, node):
        return None
    start, limit, delta = node.inputs
    if delta.scalar not in (1, -1):
        return None
    steps = b.arange(b.cast(b.sub(limit, start) if delta.scalar == 1 else b.sub(start, limit), I32))
    return b.binary(ADD if delta.scalar == 1 else SUB, start, b.cast(steps, I64))


@rewrite_rule(BroadcastTo)
def broadcast_by_tiling(b: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    if not _is_too_new(b, node) or node.dtype not in (F32, I32, I64, BOOL) or not b.target.get_dtypes(Tile):
        return None
    x = b.expand_dims(x, *range(node.rank - x.rank))
    return b.emit(Tile(), x, b.div(b.to_int32(node.inputs[1]), b.maximum(b.shape_of(x), 1)))


@rewrite_rule(Slice, StridedSlice)
def slice_each_axis(b: Builder, node: Node) -> Node | None:
    """Slice one axis at a time, on a rank-3 view of shape [outer, axis, inner]."""
    op, (x, *bounds) = node.op, node.inputs
    if x.rank <= b.target.get_max_rank(node) or not _is_too_new(b, node):
        return None
    shrunk, sizes = [], b.get_dims(x)
    for axis in range(x.rank):
        axis_bounds = [b.index(b.to_int32(bound), 0, axis) for bound in bounds]
        x = b.reshape(x, [b.multiply_sizes(sizes[:axis]), sizes[axis], b.multiply_sizes(sizes[axis + 1 :])])
        if isinstance(op, StridedSlice):
            begin, end, shrink = (mask >> axis & 1 for mask in (op.begin_mask, op.end_mask, op.shrink_mask))
            vectors = [b.to_vector([other, value, other]) for value, other in zip(axis_bounds, (0, 0, 1))]
            x = b.emit(StridedSlice(0b101 | begin << 1, 0b101 | end << 1, shrink << 1), x, *vectors)
            shrunk += [axis] * shrink
        else:
            x = b.slice(x, [0, axis_bounds[0], 0], [-1, axis_bounds[1], -1])
        sizes[axis] = 1 if axis in shrunk else b.get_dim(x, 1)
    return b.reshape(x, [size for axis, size in enumerate(sizes) if axis not in shrunk])


@rewrite_rule(Conv2D)
def decompose_grouped_convolution(b: Builder, node: Node) -> Node | None:
    x, weights, bias = node.inputs
    if can_equal(x.shape[3], weights.shape[3]) or not is_static(shape := weights.shape) or not _is_too_new(b, node):
        return None
    channels = x.shape[3]
    assert isinstance(channels, int)
    input_count, output_count = shape[3], shape[0] * shape[3] // channels
    parts = []
    for group in range(channels // input_count):
        group_operands = [
            b.narrow(operand, 0, group * output_count, (group + 1) * output_count) for operand in (weights, bias)
        ]
        parts.append(b.emit(node.op, b.narrow(x, 3, group * input_count, (group + 1) * input_count), *group_operands))
    return b.concat(parts, 3)


@rewrite_rule(TransposeConv)
def unfuse_activation(b: Builder, node: Node) -> Node | None:
    assert isinstance(node.op, TransposeConv)
    if node.op.activation is None or not _is_too_new(b, node):
        return None
    return b.emit(node.op.activation, b.emit(replace(node.op, activation=None), *node.inputs))
