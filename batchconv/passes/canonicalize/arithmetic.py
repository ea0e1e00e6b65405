"""Removing elementwise identities, and rewriting powers as dedicated ops."""

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.types import F32
from batchconv.ops.elementwise import ADD, DIV, LOGICAL_NOT, MUL, NEG, POW, RSQRT, SQRT, SQUARE, SUB
from batchconv.passes.patterns import (
    apply_fused_activation,
    get_splat_value,
    is_broadcastable_to,
    match_constant_operand,
    match_scalar_operand,
)
from batchconv.passes.rewriter import rewrite_rule

_IDENTITY_ELEMENTS = {ADD.name: 0, SUB.name: 0, MUL.name: 1, DIV.name: 1, POW.name: 1}


@rewrite_rule(ADD, SUB, MUL, DIV, POW)
def remove_neutral_operand(b: Builder, node: Node) -> Node | None:
    if (matched := match_constant_operand(node)) and get_splat_value(matched[1]) == _IDENTITY_ELEMENTS[node.op.name]:
        return apply_fused_activation(b, matched[0], node) if is_broadcastable_to(matched[1], matched[0]) else None
    return None


@rewrite_rule(POW)
def specialize_power(b: Builder, node: Node) -> Node | None:
    if node.dtype != F32 or not (matched := match_scalar_operand(node, POW)):
        return None
    x, exponent = matched
    if exponent == -1:
        return b.div(1, x)
    op = {2: SQUARE, 0.5: SQRT, -0.5: RSQRT}.get(exponent)
    return b.emit(op, x) if op else None


@rewrite_rule(NEG, LOGICAL_NOT)
def cancel_negations(b: Builder, node: Node) -> Node | None:
    (inner,) = node.inputs
    return inner.inputs[0] if inner.op is node.op else None
