"""Exact float64 data movement and ordering, computed on the values' int64 bit patterns."""

from collections.abc import Callable

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import Node, Op
from batchconv.ir.types import BOOL, F64, I64
from batchconv.ops import elementwise as ops
from batchconv.ops.indexing import ScatterNd, SparseToDense, Unique, Where
from batchconv.ops.reduce import REDUCE_MAX, REDUCE_MIN, ArgMax, ArgMin, TopK
from batchconv.ops.shape import Bitcast
from batchconv.passes.patterns import emit_like

_SIGN_BIT = -(2**63)
_INFINITY = 0x7FF << 52  # larger magnitudes are NaN
_NAN = 2**63 - 1
_FIRST_WITHOUT_FRACTION = int(np.float64(2**52).view(I64))


def is_data_movement(node: Node) -> bool:
    """Whether each element of the result is an element of an operand, or zero."""
    op = node.producer.op
    if isinstance(op, ScatterNd) and (indices := node.inputs[0].value) is not None and indices.size:
        rows = indices.reshape(-1, indices.shape[-1])
        return len(np.unique(rows, axis=0)) == len(rows)  # updates at equal indices are added
    return op.moves_data or isinstance(op, SparseToDense)


def emit_exact(b: Builder, node: Node) -> Node | None:
    """The node computed without rounding, or None if its op has no form on bit patterns."""
    if is_data_movement(node):
        result = emit_like(b, node, [_to_bits(b, x) if x.dtype == F64 else x for x in node.producer.inputs])
        return _from_bits(b, result)
    emit = _EMITTERS.get(node.producer.op.name)
    return emit(b, node) if emit else None


def has_exact_form(node: Node) -> bool:
    return is_data_movement(node) or node.producer.op.name in _EMITTERS


def _to_bits(b: Builder, x: Node) -> Node:
    if isinstance(x.op, Bitcast) and x.inputs[0].dtype == I64:
        return x.inputs[0]
    return b.emit(Bitcast(I64), x)


def _from_bits(b: Builder, bits: Node) -> Node:
    return b.emit(Bitcast(F64), bits)


def _negate_negative_magnitudes(b: Builder, bits: Node) -> Node:
    """Converts between sign-and-magnitude and two's complement, in either direction."""
    return b.select(b.binary(ops.LESS, bits, 0), b.sub(_SIGN_BIT, b.minimum(bits, 0)), bits)


def _to_key(b: Builder, x: Node) -> Node:
    """An int64 that sorts as `x` does. Both zeros have the key 0."""
    return _negate_negative_magnitudes(b, _to_bits(b, x))


def _from_key(b: Builder, key: Node) -> Node:
    return _from_bits(b, _negate_negative_magnitudes(b, key))


def _emit_magnitude(b: Builder, x: Node) -> Node:
    key = _to_key(b, x)
    return b.maximum(key, b.emit(ops.NEG, key))


def _emit_is_nan(b: Builder, x: Node) -> Node:
    return b.binary(ops.GREATER, _emit_magnitude(b, x), _INFINITY)


def _compare(b: Builder, op: Op, x: Node, y: Node) -> Node:
    result = b.emit(op, _to_key(b, x), _to_key(b, y))
    for operand in dict.fromkeys((x, y)):
        is_nan = _emit_is_nan(b, operand)
        if is_nan.value is not None and not is_nan.value.any():
            continue
        if op == ops.NOT_EQUAL:
            result = b.emit(ops.LOGICAL_OR, result, is_nan)
        else:
            result = b.emit(ops.LOGICAL_AND, result, b.emit(ops.LOGICAL_NOT, is_nan))
    return result


def _emit_comparison(b: Builder, node: Node) -> Node:
    return _compare(b, node.op, *node.inputs)


def _select_extreme(b: Builder, comparison: Op, x: Node, y: Node) -> Node:
    """`x` where `comparison(x, y)` holds, and otherwise `y`. NaN propagates."""
    selects_x = b.emit(ops.LOGICAL_OR, _compare(b, comparison, x, y), _emit_is_nan(b, x))
    return _from_bits(b, b.select(selects_x, _to_bits(b, x), _to_bits(b, y)))


def _emit_extreme(b: Builder, node: Node) -> Node:
    return _select_extreme(b, ops.GREATER if node.op == ops.MAXIMUM else ops.LESS, *node.inputs)


def _emit_rectifier(b: Builder, node: Node) -> Node:
    low, high = _RECTIFIER_BOUNDS[node.op.name]
    result = _select_extreme(b, ops.GREATER, node.inputs[0], b.const(low, F64))
    return result if high is None else _select_extreme(b, ops.LESS, result, b.const(high, F64))


def _emit_negation(b: Builder, node: Node) -> Node:
    return _from_bits(b, b.add(_to_bits(b, node.inputs[0]), _SIGN_BIT))  # wraps around, which flips the sign bit


def _emit_absolute_value(b: Builder, node: Node) -> Node:
    return _from_bits(b, _emit_magnitude(b, node.inputs[0]))


def _emit_reduction(b: Builder, node: Node) -> Node:
    """NaN propagates, and an empty axis gives an infinity."""
    x, axes = node.inputs
    sign, bound = (1, ops.MAXIMUM) if node.op.name == REDUCE_MAX.name else (-1, ops.MINIMUM)
    keys = b.select(_emit_is_nan(b, x), sign * _NAN, _to_key(b, x))
    return _from_key(b, b.binary(bound, b.emit(node.op, keys, axes), -sign * _INFINITY))


def _emit_extreme_index(b: Builder, node: Node) -> Node:
    """As in TensorFlow, NaN is never the extreme."""
    x, axis = node.inputs
    keys = b.select(_emit_is_nan(b, x), _NAN if isinstance(node.op, ArgMin) else -_NAN, _to_key(b, x))
    return b.emit(node.op, keys, axis)


def _emit_on_keys(b: Builder, node: Node) -> Node:
    x, *others = node.producer.inputs
    result = emit_like(b, node, [_to_key(b, x), *others])
    return _from_key(b, result) if node.dtype == F64 else result


def _emit_nonzero_coordinates(b: Builder, node: Node) -> Node:
    return b.emit(node.op, b.cast(node.inputs[0], BOOL))


def _emit_floor_or_ceiling(b: Builder, node: Node) -> Node:
    """Truncates through int64, and corrects by one. Magnitudes from 2**52 on, and NaN, are unchanged."""
    (x,) = node.inputs
    bits = _to_bits(b, x)
    may_have_fraction = b.binary(ops.LESS, _emit_magnitude(b, x), _FIRST_WITHOUT_FRACTION)
    truncated = b.cast(_from_bits(b, b.select(may_have_fraction, bits, 0)), I64)
    comparison, correction = (ops.GREATER, ops.SUB) if node.op is ops.FLOOR else (ops.LESS, ops.ADD)
    needs_correction = b.emit(comparison, _to_key(b, b.cast(truncated, F64)), _to_key(b, x))
    rounded = b.cast(b.emit(correction, truncated, b.cast(needs_correction, I64)), F64)
    return _from_bits(b, b.select(may_have_fraction, _to_bits(b, rounded), bits))


_RECTIFIER_BOUNDS = {
    ops.RELU.name: (0, None),
    ops.RELU6.name: (0, 6),
    ops.RELU_0_TO_1.name: (0, 1),
    ops.RELU_N1_TO_1.name: (-1, 1),
}
_COMPARISONS = (ops.EQUAL, ops.NOT_EQUAL, ops.LESS, ops.LESS_EQUAL, ops.GREATER, ops.GREATER_EQUAL)
_EMITTERS: dict[str, Callable[[Builder, Node], Node]] = {
    **{op.name: _emit_comparison for op in _COMPARISONS},
    **dict.fromkeys(_RECTIFIER_BOUNDS, _emit_rectifier),
    **dict.fromkeys((ops.MAXIMUM.name, ops.MINIMUM.name), _emit_extreme),
    **dict.fromkeys((REDUCE_MAX.name, REDUCE_MIN.name), _emit_reduction),
    **dict.fromkeys((ArgMax.name, ArgMin.name), _emit_extreme_index),
    **dict.fromkeys((TopK.name, Unique.name), _emit_on_keys),
    **dict.fromkeys((ops.FLOOR.name, ops.CEIL.name), _emit_floor_or_ceiling),
    ops.NEG.name: _emit_negation,
    ops.ABS.name: _emit_absolute_value,
    Where.name: _emit_nonzero_coordinates,
}
