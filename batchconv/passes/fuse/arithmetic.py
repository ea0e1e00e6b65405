"""Rewriting elementwise arithmetic with fewer ops."""

from dataclasses import replace

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import GetResult, Node
from batchconv.ir.dims import is_static
from batchconv.ir.types import F32, INDEX_TYPES
from batchconv.ops.elementwise import (
    ADD,
    DIV,
    LOGICAL_NOT,
    LOGISTIC,
    MUL,
    NEG,
    RSQRT,
    SQRT,
    SQUARE,
    SQUARED_DIFFERENCE,
    SUB,
    TANH,
    Binary,
    Select,
)
from batchconv.ops.shape import Fill
from batchconv.ops.slicing import Split
from batchconv.passes.analysis.nonfinite_tests import has_nonfinite_test_in_signature
from batchconv.passes.analysis.rounding_sensitivity import is_rounding_sensitive
from batchconv.passes.patterns import (
    apply_fused_activation,
    get_small_value,
    get_splat_value,
    is_broadcastable_to,
    match_constant_operand,
)
from batchconv.passes.rewriter import rewrite_rule
from gpu_kernels import HostArray

# A larger constant may be there to round: adding and subtracting 2**23 rounds to an integer.
_MAX_REASSOCIATED_CONSTANT = 2.0**10


@rewrite_rule(ADD, SUB)
def absorb_negation(b: Builder, node: Node) -> Node | None:
    x, y = node.inputs
    if x.op is NEG and node.op.name == ADD.name:
        x, y = y, x
    if y.op is not NEG or node.dtype != F32:
        return None
    return apply_fused_activation(b, b.emit(SUB if node.op.name == ADD.name else ADD, x, y.inputs[0]), node)


@rewrite_rule(SQUARE)
def identify_squared_difference(b: Builder, node: Node) -> Node | None:
    (difference,) = node.inputs
    if difference.op == SUB and node.dtype == F32 and b.use_counts[difference] <= 1:
        return b.emit(SQUARED_DIFFERENCE, *difference.inputs)
    return None


@rewrite_rule(DIV)
def identify_reciprocal_root(b: Builder, node: Node) -> Node | None:
    one, root = node.inputs
    if root.op is SQRT and get_splat_value(one) == 1 and is_broadcastable_to(one, root):
        return apply_fused_activation(b, b.emit(RSQRT, *root.inputs), node)
    return None


def _match_affine_step(node: Node) -> tuple[Node, Binary, HostArray] | None:
    """Match `node`, ignoring its activation, as `x + constant` or `x * constant` that may be reassociated."""
    name = node.op.name
    if name not in (ADD.name, SUB.name, MUL.name, DIV.name) or not (matched := match_constant_operand(node)):
        return None
    if (value := get_small_value(matched[1])) is None:
        return None
    if node.dtype == F32:
        value = 1 / value if name == DIV.name else value
        if not np.abs(value).max() <= _MAX_REASSOCIATED_CONSTANT:
            return None
    elif node.dtype not in INDEX_TYPES or name == DIV.name:
        return None
    return matched[0], ADD if name in (ADD.name, SUB.name) else MUL, -value if name == SUB.name else value


def _match_inner_step(b: Builder, node: Node) -> tuple[Node, Binary, HostArray] | None:
    return (
        _match_affine_step(node)
        if isinstance(node.op, Binary) and not node.op.activation and b.use_counts[node] <= 1
        else None
    )


@rewrite_rule(ADD, SUB, MUL, DIV)
def merge_constants(b: Builder, node: Node) -> Node | None:
    """Merge consecutive shifts or scales, which reduces any chain of them to one of each."""
    if not (matched := match_constant_operand(node)) or not isinstance((inner := matched[0]).op, Binary):
        return None
    if inner.op.name in (MUL.name, DIV.name) and node.op.name in (ADD.name, SUB.name):
        return None
    if not (first := _match_inner_step(b, inner)) or not (second := _match_affine_step(node)):
        return None
    (x, first_op, earlier), (_, op, later) = first, second
    if np.broadcast(earlier, later).size > max(earlier.size, later.size) or (
        node.dtype == F32 and is_rounding_sensitive(b)
    ):
        return None
    merged = np.asarray(earlier + later if op is ADD else earlier * later)
    if op is MUL and not (np.abs(merged) > 1e-30).all():  # the source's order of operations may avoid this underflow
        return None
    if first_op is not op:
        if not (before := _match_inner_step(b, x)) or before[1] is not MUL:
            return None
        x = b.mul(x, b.const(later))
    assert isinstance(node.op, Binary)
    return b.emit(replace(first_op, activation=node.op.activation), x, b.const(merged))


@rewrite_rule(MUL)
def resolve_multiply_by_zero(b: Builder, node: Node) -> Node | None:
    """Zero times infinity is NaN, so the other factor has to be bounded, as the gates of a recurrent cell are."""
    if not (matched := match_constant_operand(node)):
        return None
    x, zeros = matched
    if isinstance(x.op, GetResult) and isinstance(x.inputs[0].op, Split):
        x = x.inputs[0].inputs[1]
    is_gate = x.op is LOGISTIC or x.op is TANH
    is_bounded = x.dtype in INDEX_TYPES or (is_gate and not has_nonfinite_test_in_signature(b))
    if is_bounded and get_splat_value(zeros) == 0 and node.type.ranked and is_static(node.shape):
        return zeros if zeros.shape == node.shape else b.full(node.shape, 0, node.dtype)
    return None


@rewrite_rule(Select)
def resolve_select(b: Builder, node: Node) -> Node | None:
    condition, x, y = node.inputs
    if condition.op is LOGICAL_NOT:
        return b.select(condition.inputs[0], y, x)
    condition_value = get_splat_value(condition.inputs[1] if isinstance(condition.op, Fill) else condition)
    if condition_value is None or not node.type.ranked:
        return None
    chosen = x if condition_value else y
    return chosen if chosen.shape == node.shape else None
