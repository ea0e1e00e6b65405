"""Matching clamps, and rewriting them as activation ops."""

import math
from typing import NamedTuple

from batchconv.builder import Builder
from batchconv.ir import Node, Op
from batchconv.ir.types import F32
from batchconv.ops.elementwise import (
    ABS,
    EXP,
    LOGISTIC,
    MAXIMUM,
    MINIMUM,
    RELU,
    RELU6,
    RELU_0_TO_1,
    RELU_N1_TO_1,
    SQUARE,
    SQUARED_DIFFERENCE,
    Activated,
    Unary,
)
from batchconv.ops.reduce import MEAN, SUM
from batchconv.passes.patterns import (
    match_scalar_operand,
)
from batchconv.passes.rewriter import rewrite_rule

ACTIVATION_BOUNDS: dict[Op, tuple[float, float]] = {
    RELU: (0, math.inf),
    RELU6: (0, 6),
    RELU_N1_TO_1: (-1, 1),
    RELU_0_TO_1: (0, 1),
}
ACTIVATIONS_BY_BOUNDS = {bounds: op for op, bounds in ACTIVATION_BOUNDS.items()}
_NONNEGATIVE_OPS = {op.name for op in (ABS, EXP, LOGISTIC, SQUARE, SQUARED_DIFFERENCE)}
CLAMPING = {op.name for op in (*ACTIVATION_BOUNDS, MAXIMUM, MINIMUM)}


class Clamp(NamedTuple):
    x: Node
    low: float
    high: float
    fused: bool = False  # if set, the clamp is the fused activation of `x`


def match_single_clamp(node: Node) -> Clamp | None:
    op = node.op
    if op.name in CLAMPING:
        if isinstance(op, Unary):
            return Clamp(node.inputs[0], *ACTIVATION_BOUNDS[op])
        if matched := match_scalar_operand(node, MAXIMUM):
            return Clamp(matched[0], matched[1], math.inf)
        if matched := match_scalar_operand(node, MINIMUM):
            return Clamp(matched[0], -math.inf, matched[1])
    elif isinstance(op, Activated) and op.activation in ACTIVATION_BOUNDS:
        return Clamp(node, *ACTIVATION_BOUNDS[op.activation], fused=True)
    return None


def match_clamp(node: Node) -> Clamp | None:
    """Match `node` as a clamp, merging two consecutive clamps into one."""
    outer = match_single_clamp(node)
    if outer is None or outer.fused or (inner := match_single_clamp(outer.x)) is None:
        return outer
    if inner.low <= outer.high and outer.low <= inner.high:
        return Clamp(inner.x, max(inner.low, outer.low), min(inner.high, outer.high), inner.fused)
    return outer


@rewrite_rule(MAXIMUM, MINIMUM, *ACTIVATION_BOUNDS)
def clamp_as_activation(b: Builder, node: Node) -> Node | None:
    if node.dtype != F32 or not (outer := match_single_clamp(node)):
        return None
    if inner := match_single_clamp(outer.x):
        if outer.low <= inner.low <= inner.high <= outer.high:
            return outer.x
        merged = match_clamp(node)
        if (
            merged
            and not merged.fused
            and merged.x is not outer.x
            and (op := ACTIVATIONS_BY_BOUNDS.get((merged.low, merged.high)))
        ):
            return b.emit(op, merged.x)
    if (outer.low, outer.high) != ACTIVATION_BOUNDS[RELU]:
        return None
    squares = outer.x.inputs[0] if outer.x.op.name in (MEAN.name, SUM.name) else outer.x
    if squares.op.name in _NONNEGATIVE_OPS:
        return outer.x
    return None if node.op is RELU else b.emit(RELU, outer.x)
