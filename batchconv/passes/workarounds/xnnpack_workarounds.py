"""Workarounds for XNNPACK kernels that return NaN or an incorrect shape for particular operand values."""

from dataclasses import replace

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.types import F32
from batchconv.ops.elementwise import ADD, EXP, LOG, LOGISTIC, MAXIMUM, MINIMUM, RSQRT, SQRT, TANH, Cast
from batchconv.ops.quantization import FakeQuant
from batchconv.ops.slicing import StridedSlice
from batchconv.passes.rewriter import rewrite_rule

_MIN_MASK_MAGNITUDE = 1e20  # the sigmoid fails from about 1e26
_SATURATION_BOUND = 128
_MAX_VISITED_NODES = 32
_MAX_SCANNED_ELEMENTS = 1 << 20


@rewrite_rule(RSQRT)
def decompose_rsqrt(b: Builder, node: Node) -> Node | None:
    """RSQRT gives NaN for zero, where a model may go on to replace the infinity."""
    (x,) = node.inputs
    return None if node.dtype != F32 or _is_assumed_nonzero(x) else b.div(1, b.emit(SQRT, x))


def _is_assumed_nonzero(x: Node) -> bool:
    """Return whether `x` includes an epsilon, is an exponential, or is computed from dimensions."""
    while x.op.is_view or isinstance(x.op, Cast | FakeQuant):
        x = x.inputs[0]
    if x.op.name in (ADD.name, MAXIMUM.name):
        return any(operand.is_constant for operand in x.inputs)
    return x.op is EXP or x.symbolic_value is not None


@rewrite_rule(LOGISTIC)
def clamp_masked_logits(b: Builder, node: Node) -> Node | None:
    (x,) = node.inputs
    if node.dtype != F32 or not _can_reach_mask_magnitude(x):
        return None
    return b.emit(LOGISTIC, b.clamp(x, -_SATURATION_BOUND, _SATURATION_BOUND))


def _can_reach_mask_magnitude(logits: Node) -> bool:
    """Return whether a masking constant or the logarithm of zero can reach `logits`."""
    pending = [logits]
    for x in pending:
        op = x.op
        if x.constant_data is not None:
            value = x.value if x.dtype == F32 and x.constant_data.size <= _MAX_SCANNED_ELEMENTS else None
            if value is not None and (np.abs(value) >= _MIN_MASK_MAGNITUDE).any():
                return True
        elif op is LOG:
            return True
        elif (op.elementwise or op.moves_data) and not _is_bounded(x) and len(pending) < _MAX_VISITED_NODES:
            pending += x.inputs[op.data_operands]
    return False


def _is_bounded(x: Node) -> bool:
    if x.op.name in (MAXIMUM.name, MINIMUM.name):
        return any(operand.scalar in (-_SATURATION_BOUND, _SATURATION_BOUND) for operand in x.inputs)
    return x.op in (LOGISTIC, TANH) or x.dtype != F32


@rewrite_rule(StridedSlice)
def rewrite_zero_end_slice(b: Builder, node: Node) -> Node | None:
    """XNNPACK treats `end == 0` as an open end. The slice `1:1` is also empty."""
    op, (x, begin, end, strides) = node.op, node.inputs
    assert isinstance(op, StridedSlice)
    if begin.ints is None or end.ints is None or strides.ints is None or op.shrink_mask:
        return None
    empty = [
        not op.end_mask >> axis & 1 and bounds == (0, 1) for axis, bounds in enumerate(zip(end.ints, strides.ints))
    ]
    if not any(empty):
        return None
    op = replace(op, begin_mask=op.begin_mask & ~sum(flag << axis for axis, flag in enumerate(empty)))
    return b.emit(op, x, *(b.ints(np.where(empty, 1, bounds).tolist()) for bounds in (begin.ints, end.ints)), strides)
