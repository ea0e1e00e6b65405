"""Promoting ops to a dtype for which LiteRT has a kernel. The model's interface is unchanged."""

from batchconv.builder import Builder
from batchconv.builder.integer_bounds import is_in_int32_range
from batchconv.ir import DType, Node, Op
from batchconv.ir.types import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, RESULTS, U8, U16, U32, U64
from batchconv.ops import elementwise as ops
from batchconv.ops.convolution import MaxPool2D
from batchconv.ops.indexing import ScatterNd, Unique
from batchconv.ops.linear import BatchMatMul
from batchconv.ops.narrowing import Restore
from batchconv.ops.reduce import REDUCE_MAX, REDUCE_MIN, REDUCE_PROD, SUM, ArgMax, ArgMin, TopK
from batchconv.ops.segments import SEGMENT_MAX, SEGMENT_MIN, SEGMENT_PROD, SEGMENT_SUM
from batchconv.ops.sequence import Cumsum
from batchconv.ops.shape import Bitcast
from batchconv.passes.analysis.nonfinite_tests import has_nonfinite_test_in_signature
from batchconv.passes.patterns import emit_like, skip_cast
from batchconv.passes.rewriter import rewrite_rule

_OTHER_FLOATS = frozenset({F16, BF16, F64})
_SMALL_INTEGERS = frozenset({BOOL, I8, U8, I16, U16})
_SIGNED_DTYPES = {U32: I32, U64: I64}
# These give the same bits for signed and unsigned operands.
_SIGN_AGNOSTIC_OPS = {
    op.name
    for op in (
        *(ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.SQUARE, ops.EQUAL, ops.NOT_EQUAL, ops.BITWISE_XOR),
        *(SUM, REDUCE_PROD, SEGMENT_SUM, SEGMENT_PROD, Cumsum, ScatterNd, Unique),
    )
}
# These depend only on the order of their operands, which shifting uint64 into the range of int64 keeps.
_ORDER_BASED_OPS = {
    op.name
    for op in (
        *(ops.MAXIMUM, ops.MINIMUM, ops.LESS, ops.LESS_EQUAL, ops.GREATER, ops.GREATER_EQUAL),
        *(REDUCE_MAX, REDUCE_MIN, SEGMENT_MAX, SEGMENT_MIN, ArgMax, ArgMin, TopK),
    )
}
# The results of these stay within the range of their operands.
_RANGE_PRESERVING_OPS = {op.name for op in (ops.BITWISE_XOR, ArgMax, ArgMin)}


def _is_promotable(node: Node) -> bool:
    """Return whether the kernel table alone determines which dtypes `node` supports."""
    op = node.op
    if not op.pure or op.subgraphs or isinstance(op, ops.Cast | Bitcast) or not node.inputs[op.data_operands]:
        return False
    return not node.type.quant and not any(x.type.quant for x in node.inputs)


def _needs_rounding(b: Builder, dtype: DType) -> bool:
    """Whether to round between ops, so that a test for infinity sees each float16 overflow."""
    return dtype == F16 and has_nonfinite_test_in_signature(b)


@rewrite_rule()
def compute_in_float32(b: Builder, node: Node) -> Node | None:
    producer = node.producer
    for operand in producer.inputs:
        if operand.dtype in _OTHER_FLOATS:
            break
    else:
        return None
    op, dtype = producer.op, operand.dtype
    if isinstance(op, ops.Cast):
        # To an integer, the rounding matters: 2.9999 becomes 3.
        skip = isinstance(operand.op, Restore) and op.dtype == F32 and not _needs_rounding(b, dtype)
        return skip_cast(b, operand) if skip else None
    if node.dtype is RESULTS or not _is_promotable(producer):
        return None
    if dtype == F64:
        from batchconv.passes.float64.lowering import lower_node

        return None if b.context.options.output_format == "graphdef" else lower_node(b, node)
    dtypes = b.target.get_dtypes(op)
    if not (F32 in dtypes or (op.elementwise and not dtypes)):
        return None
    if dtype in dtypes and not any(isinstance(x.op, Restore) for x in producer.inputs):
        return None
    source_casts = {x for x in producer.inputs if type(x.op) is ops.Cast and x.inputs[0].dtype == F32}

    def widen_operand(x: Node) -> Node:
        if x.dtype != dtype:
            return x
        # Rounding can change the result of a discontinuous op, so its operands are rounded as in the source.
        skip = (isinstance(x.op, Restore) or x in source_casts) and not (op.discontinuous or _needs_rounding(b, dtype))
        return skip_cast(b, x) if skip else b.cast(x, F32)

    result = emit_like(b, node, [widen_operand(x) for x in producer.inputs])
    if node.dtype != dtype:
        return result
    # Data movement commutes with a cast in the source, so that cast is kept until an arithmetic op.
    return b.cast(result, dtype) if op.moves_data and source_casts else b.emit(Restore(dtype), result)


@rewrite_rule(Restore)
def restore_float64_limits(b: Builder, node: Node) -> Node | None:
    """Masks and empty segments hold float32's limits in place of float64's."""
    if not isinstance(node.op, Restore) or node.dtype != F64:
        return None
    from batchconv.passes.float64.lowering import restore_limits

    return restore_limits(b, node.inputs[0])


def _select_promoted_dtype(b: Builder, op: Op, dtype: DType, operands: tuple[Node, ...]) -> DType | None:
    """Return a dtype in which `op` computes exactly the same values as in `dtype`, or None."""
    dtypes = b.target.get_dtypes(op)
    if dtype in _SIGNED_DTYPES and (op.moves_data or op.name in _SIGN_AGNOSTIC_OPS):
        return _SIGNED_DTYPES[dtype]
    if dtype in _SMALL_INTEGERS:
        if I32 in dtypes or op.elementwise or op.name == BatchMatMul.name:
            return I32
        selects_elements = op.moves_data or op.name == MaxPool2D.name or op.name in _ORDER_BASED_OPS
        return F32 if F32 in dtypes and selects_elements else None
    if dtype == U32 or (dtype == U64 and op.name in _ORDER_BASED_OPS):
        return I64
    if dtype == I64 and I32 in dtypes and (op.moves_data or op.name in _RANGE_PRESERVING_OPS):
        return I32 if all(map(is_in_int32_range, operands)) else None
    return None


@rewrite_rule()
def promote_integer_dtype(b: Builder, node: Node) -> Node | None:
    """Casts between integers wrap around, as the source's arithmetic does."""
    producer = node.producer
    op = producer.op
    operands = producer.inputs[op.data_operands]
    if not operands or (dtype := operands[0].dtype) == F32 or node.dtype is RESULTS or not _is_promotable(producer):
        return None
    if b.target.supports_dtype(op, dtype):
        return None
    if not b.target.get_dtypes(op) or (promoted_dtype := _select_promoted_dtype(b, op, dtype, operands)) in (
        None,
        dtype,
    ):
        return None
    assert promoted_dtype is not None
    positions = range(len(producer.inputs))[op.data_operands]

    def convert_operand(x: Node, target: DType) -> Node:
        if x.dtype == target or not dtype.itemsize == promoted_dtype.itemsize == 8:
            return b.cast(x, target)
        shift = -(2**63) if op.name in _ORDER_BASED_OPS else 0
        return b.add(b.emit(Bitcast(I64), x), shift) if target == I64 else b.emit(Bitcast(target), b.add(x, shift))

    promoted_operands = [
        convert_operand(x, promoted_dtype) if position in positions else x for position, x in enumerate(producer.inputs)
    ]
    return convert_operand(emit_like(b, node, promoted_operands), node.dtype)


@rewrite_rule(ops.Cast)
def cast_uint64(b: Builder, node: Node) -> Node | None:
    """LiteRT has no CAST to or from uint64. For integer casts, a bitcast to int64 is equivalent."""
    x = node.inputs[0]
    if x.dtype == U64 != node.dtype and node.dtype.kind in "biu":
        return b.cast(b.emit(Bitcast(I64), x), node.dtype)
    if node.dtype == U64 != x.dtype and x.dtype.kind in "biu":
        return b.emit(Bitcast(U64), b.cast(x, I64))
    return None
