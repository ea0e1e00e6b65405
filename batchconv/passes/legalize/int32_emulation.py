"""Exact lowerings of int32 ops for a target that has their kernels only for float32."""

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.types import F32, I32, RESULTS
from batchconv.ops import elementwise as ops
from batchconv.ops.reduce import REDUCE_MAX, REDUCE_MIN, ArgMax, ArgMin
from batchconv.ops.slicing import Gather
from batchconv.passes.analysis.integer_intervals import compute_bounds
from batchconv.passes.legalize.missing_ops import get_static_shape, needs_lowering
from batchconv.passes.patterns import emit_like
from batchconv.passes.rewriter import rewrite_rule

_MAX_EXACT_FLOAT32 = 1 << 24
_MAX_SLICE_COUNT = 8
_HALF_WORD = 1 << 16


def _is_int32_kernel_missing(b: Builder, node: Node) -> bool:
    op = node.producer.op
    operands = node.producer.inputs[op.data_operands]
    if not operands or operands[0].dtype != I32 or I32 in b.target.get_dtypes(op):
        return False
    return node.dtype is not RESULTS and needs_lowering(b, node)


def _is_exact_in_float32(x: Node) -> bool:
    return max(map(abs, compute_bounds(x))) <= _MAX_EXACT_FLOAT32


@rewrite_rule(ops.NEG)
def negate_by_subtraction(b: Builder, node: Node) -> Node | None:
    return b.sub(0, node.inputs[0]) if _is_int32_kernel_missing(b, node) else None


@rewrite_rule(ops.Select)
def select_by_multiplication(b: Builder, node: Node) -> Node | None:
    if not _is_int32_kernel_missing(b, node):
        return None
    condition, x, y = node.inputs
    mask = b.cast(condition, I32)
    return b.add(b.mul(mask, x), b.mul(b.sub(1, mask), y))


@rewrite_rule(ops.FLOOR_DIV, ops.FLOOR_MOD)
def floor_truncated_division(b: Builder, node: Node) -> Node | None:
    """DIV truncates, so its quotient is 1 too high where the remainder and the divisor differ in sign."""
    if not _is_int32_kernel_missing(b, node):
        return None
    x, y = node.inputs
    quotient = b.div(x, y)
    remainder = b.sub(x, b.mul(quotient, y))
    correction = b.cast(b.binary(ops.LESS, b.mul(b.clamp(remainder, -1, 1), b.clamp(y, -1, 1)), 0), I32)
    return b.sub(quotient, correction) if node.op == ops.FLOOR_DIV else b.add(remainder, b.mul(correction, y))


@rewrite_rule(ArgMax, ArgMin)
def find_extremum_in_float32(b: Builder, node: Node) -> Node | None:
    """Unless float32 holds every element, search a mask of the elements that equal the extremum."""
    assert isinstance(node.op, ArgMax)
    x, axis = node.inputs
    if axis.ints is None or not _is_int32_kernel_missing(b, node):
        return None
    if _is_exact_in_float32(x):
        return b.emit(node.op, b.cast(x, F32), axis)
    extremum = b.reduce(REDUCE_MIN if isinstance(node.op, ArgMin) else REDUCE_MAX, x, axis.ints, keep_dims=True)
    return b.emit(ArgMax(node.op.dtype), b.cast(b.emit(ops.EQUAL, x, extremum), F32), axis)


@rewrite_rule(Gather)
def gather_by_slicing(b: Builder, node: Node) -> Node | None:
    """Unlike a round trip through float32, slices keep the elements that shape inference knows."""
    assert isinstance(node.op, Gather)
    (x, indices), axis = node.inputs, node.op.axis
    if node.op.batch_dims or not _is_int32_kernel_missing(b, node):
        return None
    if not indices.ints or len(indices.ints) > _MAX_SLICE_COUNT or min(indices.ints) < 0:
        return None
    slices = [b.narrow(x, axis, index, index + 1) for index in indices.ints]
    return b.reshape(b.concat(slices, axis), get_static_shape(node))


@rewrite_rule()
def move_int32_as_float32(b: Builder, node: Node) -> Node | None:
    """Move elements that float32 may not hold as two 16-bit halves."""
    op, inputs = node.producer.op, node.producer.inputs
    if node.dtype != I32 or not op.moves_data or F32 not in b.target.get_dtypes(op):
        return None
    if not _is_int32_kernel_missing(b, node):
        return None
    operands = inputs[op.data_operands]

    def move_operands(parts: list[Node]) -> Node:
        new_inputs = list(inputs)
        new_inputs[op.data_operands] = [b.cast(x, F32) for x in parts]
        return b.cast(emit_like(b, node, new_inputs), I32)

    if all(map(_is_exact_in_float32, operands)):
        return move_operands(list(operands))
    high_halves = [b.div(x, _HALF_WORD) for x in operands]
    low_halves = [b.sub(x, b.mul(high, _HALF_WORD)) for x, high in zip(operands, high_halves)]
    return b.add(b.mul(move_operands(high_halves), _HALF_WORD), move_operands(low_halves))
