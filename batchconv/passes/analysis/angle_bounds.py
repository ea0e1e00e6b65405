"""Bounding the argument of a sine or cosine."""

import functools
import math

import numpy as np

from batchconv.ir import GetResult, Node
from batchconv.ir.types import BOOL
from batchconv.ops import elementwise as ops
from batchconv.ops.linear import BatchMatMul, FullyConnected, L2Normalization, Softmax
from batchconv.ops.reduce import MEAN, REDUCE_MAX, REDUCE_MIN
from batchconv.ops.sequence import Cumsum
from batchconv.ops.shape import Range, ShapeOf
from batchconv.targets import xnnpack

# Assumed for an unknown dimension. On a longer axis, the error is about that of rounding the argument to float32.
_MAX_AXIS_LENGTH = 2.0**16
_MAX_DEPTH = 32
_MAX_SCANNED_ELEMENTS = 1 << 20

_UNIT_OPS = (ops.SIN, ops.COS, ops.TANH, ops.LOGISTIC, ops.SIGN, ops.RELU_0_TO_1, ops.RELU_N1_TO_1)
_BOUNDS_BY_NAME = {op.name: 1.0 for op in _UNIT_OPS} | {Softmax.name: 1, L2Normalization.name: 1}
_BOUNDS_BY_NAME |= {ops.RELU6.name: 6, ops.ATAN2.name: math.pi, ShapeOf.name: _MAX_AXIS_LENGTH}
_NON_EXPANDING = {op.name for op in (ops.ABS, ops.NEG, ops.RELU, ops.Cast, MEAN, REDUCE_MAX, REDUCE_MIN)}
_ROUNDING = {op.name for op in (ops.FLOOR, ops.CEIL, ops.ROUND)}


def can_have_large_angle(node: Node) -> bool:
    """Whether `node` is a sine or cosine whose argument is not known to be small."""
    return node.op in (ops.SIN, ops.COS) and not _compute_magnitude_bound(node.inputs[0]) <= xnnpack.MAX_ACCURATE_ANGLE


def _compute_magnitude_bound(root: Node) -> float:
    """An upper bound of `abs(root)`. It is infinite or NaN where none is found."""

    @functools.cache
    def compute_node_bound(node: Node, depth: int) -> float:
        if node.type.quant or depth > _MAX_DEPTH:
            return math.inf
        if node.is_constant:
            return _scan_magnitudes(node)[1]
        if node.dtype == BOOL:
            return 1
        if node.dtype.kind in "iu" and node.dtype.itemsize <= 2:
            return 256.0**node.dtype.itemsize
        source = node.inputs[0] if isinstance(node.op, GetResult) else node
        if node.dtype.kind == "u" or not source.inputs:  # a negative number wraps around to a large one
            return math.inf
        if (bound := _BOUNDS_BY_NAME.get(source.op.name)) is not None:
            return bound
        operands = source.inputs if isinstance(source.op, Range) else source.inputs[source.op.data_operands]
        return _propagate_bounds(source, [compute_node_bound(x, depth + 1) for x in operands])

    return compute_node_bound(root, 0)


def _scan_magnitudes(node: Node) -> tuple[float, float]:
    """The minimum and maximum of a constant's absolute values, or zero and infinity for any other node."""
    value = node.value if node.constant_data is not None and node.constant_data.size <= _MAX_SCANNED_ELEMENTS else None
    if value is None or value.dtype.kind not in "biuf":
        return 0, math.inf
    magnitudes = np.abs(value.astype(np.float64))
    return float(magnitudes.min(initial=math.inf)), float(magnitudes.max(initial=0))


def _propagate_bounds(node: Node, bounds: list[float]) -> float:
    """The bound of `node`, given the `bounds` of its data operands."""
    op, name = node.op, node.op.name
    if isinstance(op, ops.Activated) and op.activation and op.activation.name in _BOUNDS_BY_NAME:
        return _BOUNDS_BY_NAME[op.activation.name]
    if op == ops.FLOOR_MOD:
        return bounds[1]
    if name in (ops.MAXIMUM.name, ops.MINIMUM.name):
        return _compute_clamp_bound(node) or float(np.max(bounds))
    if op.moves_data or name in _NON_EXPANDING or isinstance(op, Range):
        return float(np.max(bounds))
    if name in _ROUNDING:
        return bounds[0] + 1
    if name in (ops.ADD.name, ops.SUB.name):
        return sum(bounds)
    if name == ops.MUL.name:
        return math.prod(bounds)
    if name in (ops.DIV.name, ops.FLOOR_DIV.name):
        min_divisor = _scan_magnitudes(node.inputs[1])[0]
        return bounds[0] / min_divisor + 1 if min_divisor else math.inf
    if isinstance(op, FullyConnected):
        return bounds[0] * bounds[1] * _get_max_length(node.inputs[1], -1) + bounds[2]
    if isinstance(op, BatchMatMul):
        return math.prod(bounds) * _get_max_length(node.inputs[0], -2 if op.transpose_x else -1)
    if isinstance(op, Cumsum) and isinstance(axis := node.inputs[1].scalar, int):
        return bounds[0] * _get_max_length(node, axis)
    return math.inf


def _get_max_length(x: Node, axis: int) -> float:
    return length if isinstance(length := x.shape[axis], int) else _MAX_AXIS_LENGTH


def _compute_clamp_bound(node: Node) -> float | None:
    """The bound of `maximum(minimum(x, high), low)` or of its dual, if `low` and `high` are constants."""
    inner, outer_limit = node.inputs
    if {inner.op.name, node.op.name} != {ops.MAXIMUM.name, ops.MINIMUM.name}:
        return None
    limits = (outer_limit, inner.inputs[1])
    return max(_scan_magnitudes(limit)[1] for limit in limits) if all(x.is_constant for x in limits) else None
