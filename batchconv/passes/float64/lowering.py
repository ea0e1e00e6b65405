"""Lowering float64 ops: to an exact form where there is one, and otherwise to float32.

`analysis` decides beforehand whether the float32 arithmetic is acceptable.
"""

import sys

import numpy as np

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import GetResult, Node, Op
from batchconv.ir.types import BF16, F16, F32, F64, I64, RESULTS
from batchconv.ops import elementwise as ops
from batchconv.ops.narrowing import Restore
from batchconv.ops.reduce import Reduce
from batchconv.ops.segments import SEGMENT_MAX, SEGMENT_MIN
from batchconv.ops.shape import Bitcast, Range
from batchconv.passes.float64.bit_patterns import emit_exact, has_exact_form, is_data_movement
from batchconv.passes.float64.error_bounds import FLOAT32_MAX, FLOAT32_MIN
from batchconv.passes.patterns import emit_like, skip_cast
from gpu_kernels import HostArray

_FLOAT64_MAX = sys.float_info.max
_MAX_SCANNED_ELEMENTS = 1 << 20


def lower_node(b: Builder, node: Node) -> Node | None:
    """A replacement for a node that has a float64 operand, or None if LiteRT runs it as it is."""
    op = node.producer.op
    operands, dtypes = [x for x in node.producer.inputs if x.dtype == F64], b.target.get_dtypes(op)
    if has_exact_form(node) and not _should_use_float32(b, node, operands):
        is_bit_pattern = isinstance(operands[0].op, Bitcast) and operands[0].inputs[0].dtype == I64
        return emit_exact(b, node) if F64 not in dtypes or is_bit_pattern else None
    if F64 in dtypes and (op.elementwise or not isinstance(operands[0].op, Restore)):
        return None
    return _emit_in_float32(b, node) if F32 in dtypes or (op.elementwise and not dtypes) else None


def _is_widened(x: Node) -> bool:
    return isinstance(x.op, ops.Cast) and x.inputs[0].dtype in (F16, BF16, F32)


def _has_float32_values(x: Node) -> bool:
    if (value := _get_small_value(x)) is not None:
        return np.array_equal(value.astype(F32), value, equal_nan=True)
    return _is_widened(x)


def _should_use_float32(b: Builder, node: Node, operands: list[Node]) -> bool:
    """Whether an op that has an exact form runs in float32, which takes fewer operators."""
    if all(map(_has_float32_values, operands)):
        return True
    if not b.context.options.allow_float64_narrowing:
        return False
    # A rounded value has to be compared with values that are rounded in the same way.
    has_rounded_operand = any(isinstance(x.op, Restore) for x in operands)
    return has_rounded_operand and (
        not is_data_movement(node) or all(x.is_constant or _is_widened(x) for x in operands)
    )


def _emit_in_float32(b: Builder, node: Node) -> Node:
    op, operands = node.producer.op, node.producer.inputs
    if isinstance(op, Range) and (operands[2].scalar or 0.1) % 0.125:
        raise DiagnosticError(
            "LiteRT counts the steps of a float64 range in float32, so delta must be a multiple of 1/8"
        )
    if not has_exact_form(node) and F64 not in b.target.get_dtypes(op):
        b.remarks.warn("LiteRT has few float64 kernels, so float64 arithmetic is computed with float32's precision.")
    result = emit_like(b, node, [_narrow_operand(b, op, x) if x.dtype == F64 else x for x in operands])
    if node.dtype != F64:
        return result
    # Data movement commutes with a cast in the source, which thus remains until an op computes.
    has_source_cast = any(type(x.op) is ops.Cast and x.inputs[0].dtype == F32 for x in operands)
    return b.cast(result, F64) if op.moves_data and has_source_cast else b.emit(Restore(F64), result)


def _get_small_value(x: Node) -> HostArray | None:
    return x.value if x.constant_data is not None and x.constant_data.size <= _MAX_SCANNED_ELEMENTS else None


def _narrow_operand(b: Builder, op: Op, x: Node) -> Node:
    """`x` in float32. The largest float64, which masks contain, becomes the largest float32."""
    if _is_widened(x):
        return b.cast(skip_cast(b, x), F32)
    if (value := _get_small_value(x)) is None or (op.discontinuous and abs(x.scalar or 0) < _FLOAT64_MAX):
        return b.cast(x, F32)
    magnitudes = np.abs(value[np.isfinite(value)])
    overflows = ((magnitudes > FLOAT32_MAX) & (magnitudes < _FLOAT64_MAX)).any()
    if overflows or 0 < magnitudes.max(initial=0) < FLOAT32_MIN:
        raise DiagnosticError(
            f"LiteRT computes {op.name} in float32, and a float64 constant operand is beyond that range"
        )
    return b.const(np.where(np.isinf(value), value, value.clip(-FLOAT32_MAX, FLOAT32_MAX)), F32)


def restore_limits(b: Builder, x: Node) -> Node | None:
    """The float32 result `x` in float64, if it may hold float32's limits in place of float64's."""
    options = b.context.options
    is_narrowing_permitted = options.allow_float64_narrowing or options.recorded is not None
    if not (is_narrowing_permitted and _can_contain_limits(x)):
        return None
    bits = b.emit(Bitcast(I64), b.cast(x, F64))
    for sign in (1, -1):
        limit = b.const(np.float64(sign * _FLOAT64_MAX).view(I64))
        bits = b.select(b.binary(ops.EQUAL, x, sign * FLOAT32_MAX), limit, bits)
    return b.emit(Bitcast(F64), bits)


def _can_contain_limits(result: Node) -> bool:
    pending, visited = [result], {result}
    for x in pending:
        if x.op in (SEGMENT_MAX, SEGMENT_MIN) or (
            (value := _get_small_value(x)) is not None and (abs(value) == FLOAT32_MAX).any()
        ):
            return True
        if x.op.elementwise or x.op.moves_data or isinstance(x.op, GetResult | Reduce):
            unvisited = [y for y in x.inputs if y.dtype in (F32, RESULTS) and y not in visited]
            visited.update(unvisited)
            pending += unvisited
    return False
