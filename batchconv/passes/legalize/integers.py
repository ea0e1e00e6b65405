"""Exact lowerings of ops that LiteRT supports for floats or int32 but not for other integer dtypes."""

from dataclasses import replace

from batchconv.builder import Builder
from batchconv.builder.integer_bounds import is_in_int32_range
from batchconv.decompositions import integer_arithmetic
from batchconv.ir import GetResult, Node
from batchconv.ir.types import I32, I64, INDEX_TYPES
from batchconv.ops import elementwise as ops
from batchconv.ops.linear import BatchMatMul
from batchconv.ops.reduce import REDUCE_MAX, REDUCE_MIN, REDUCE_PROD, SUM, ArgMax, ArgMin
from batchconv.ops.segments import SEGMENT_MAX, SEGMENT_MIN, SEGMENT_PROD, SEGMENT_SUM, UnsortedSegment
from batchconv.ops.slicing import Split, Unpack
from batchconv.passes.legalize.ranks import split_by_sizes
from batchconv.passes.rewriter import rewrite_rule

_REDUCTIONS = {SEGMENT_MAX: REDUCE_MAX, SEGMENT_MIN: REDUCE_MIN, SEGMENT_PROD: REDUCE_PROD}


def _is_kernel_missing(b: Builder, node: Node) -> bool:
    dtype = node.inputs[0].dtype
    return dtype in INDEX_TYPES and dtype not in b.target.get_dtypes(node.op)


def _is_int64_kernel_missing(b: Builder, node: Node) -> bool:
    return node.inputs[0].dtype == I64 and _is_kernel_missing(b, node)


@rewrite_rule(ops.ABS, ops.SIGN, ops.SQUARE, ops.RELU, ops.RELU6)
def decompose_integer_unary(b: Builder, node: Node) -> Node | None:
    if not _is_kernel_missing(b, node):
        return None
    x = node.inputs[0]
    if node.op is ops.ABS:
        return b.maximum(x, b.emit(ops.NEG, x))
    if node.op is ops.SQUARE:
        return b.mul(x, x)
    if node.op is ops.RELU:
        return b.maximum(x, 0)
    low, high = (-1, 1) if node.op is ops.SIGN else (0, 6)
    return b.clamp(x, low, high)


@rewrite_rule(ops.SQUARED_DIFFERENCE)
def decompose_int64_squared_difference(b: Builder, node: Node) -> Node | None:
    return b.emit(ops.SQUARE, b.sub(*node.inputs)) if _is_kernel_missing(b, node) else None


@rewrite_rule(ops.DIV, ops.FLOOR_DIV)
def divide_int64(b: Builder, node: Node) -> Node | None:
    if not _is_int64_kernel_missing(b, node):
        return None
    x, y = node.inputs
    # INT32_MIN / -1 is the only quotient that overflows int32.
    is_known = y.is_constant or y.symbolic_value is not None
    if is_known and is_in_int32_range(x) and is_in_int32_range(y) and {-1, None}.isdisjoint(y.get_elements("divisor")):
        return b.cast(b.emit(node.op, b.cast(x, I32), b.cast(y, I32)), I64)
    return integer_arithmetic.divide_int64(b, x, y, toward_zero=node.op.name == ops.DIV.name)


@rewrite_rule(ops.POW)
def decompose_integer_power(b: Builder, node: Node) -> Node | None:
    """LiteRT's int32 POW kernel computes in float64, so it does not wrap around on overflow."""
    return integer_arithmetic.power(b, *node.inputs) if node.dtype in INDEX_TYPES else None


@rewrite_rule(ops.BITWISE_XOR)
def decompose_int64_xor(b: Builder, node: Node) -> Node | None:
    return (
        integer_arithmetic.apply_to_words(b, ops.BITWISE_XOR, *node.inputs)
        if _is_int64_kernel_missing(b, node)
        else None
    )


@rewrite_rule(ops.RIGHT_SHIFT)
def shift_int64_by_division(b: Builder, node: Node) -> Node | None:
    if not _is_int64_kernel_missing(b, node) or not node.inputs[1].type.ranked:
        return None
    x, count = node.inputs
    shifted = b.emit(ops.FLOOR_DIV, x, integer_arithmetic.emit_power_of_two(b, count, 62))
    return b.select(b.binary(ops.GREATER, count, 62), b.minimum(b.maximum(shifted, -1), 0), shifted)


@rewrite_rule(ArgMax, ArgMin)
def decompose_int64_arg_extremum(b: Builder, node: Node) -> Node | None:
    if not _is_int64_kernel_missing(b, node):
        return None
    x, axis = node.inputs
    extreme = b.emit(replace(REDUCE_MIN if isinstance(node.op, ArgMin) else REDUCE_MAX, keep_dims=True), x, axis)
    return b.emit(ArgMax(node.dtype), b.cast(b.emit(ops.EQUAL, x, extreme), I32), axis)


@rewrite_rule(GetResult)
def lower_int64_split(b: Builder, node: Node) -> Node | None:
    if node.dtype != I64:
        return None
    match node:
        case Node(GetResult(index), [Node(Unpack(_, axis), [x])]):
            return b.index(x, axis, index)
        case Node(GetResult(), [Node(Split())]):
            return split_by_sizes(b, node)
    return None


@rewrite_rule(SEGMENT_SUM, SEGMENT_PROD, SEGMENT_MAX, SEGMENT_MIN)
def reduce_int64_segments(b: Builder, node: Node) -> Node | None:
    if not _is_int64_kernel_missing(b, node):
        return None
    op = node.op
    assert isinstance(op, UnsortedSegment)
    x, ids, count = node.inputs
    rows, ids, count = b.flatten(x, ids.rank), b.flatten(ids), b.reshape(count, [])
    if op == SEGMENT_SUM:  # rows with negative ids go to an extra first segment
        shifted = b.expand_dims(b.add(b.maximum(ids, -1), 1), 1)
        return b.narrow(b.scatter_nd(shifted, rows, [b.add(count, 1), *b.get_dims(rows)[1:]]), 0, 1)
    members = b.expand_dims(b.emit(ops.EQUAL, b.expand_dims(b.arange(count), 1), ids), *range(2, rows.rank + 1))
    return b.reduce(_REDUCTIONS[op], b.select(members, rows, op.get_identity(I64)), [1])


@rewrite_rule(BatchMatMul)
def multiply_integer_matrices(b: Builder, node: Node) -> Node | None:
    if not _is_kernel_missing(b, node):
        return None
    op = node.op
    assert isinstance(op, BatchMatMul)
    x, y = node.inputs
    rows = b.expand_dims(b.move_axis(x, -1, -2) if op.transpose_x else x, -2)
    columns = b.expand_dims(y if op.transpose_y else b.move_axis(y, -1, -2), -3)
    return b.reduce(SUM, b.mul(rows, columns), [node.rank])
