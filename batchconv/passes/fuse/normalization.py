"""Fusing decomposed softmax, L2 normalization, L2 pooling and layer normalization."""

import math

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.types import F32
from batchconv.ops.convolution import AveragePool2D, L2Pool2D
from batchconv.ops.elementwise import ADD, DIV, EXP, MAXIMUM, MUL, RSQRT, SQRT, SQUARE, SUB
from batchconv.ops.linear import L2Normalization, LogSoftmax, Softmax
from batchconv.ops.reduce import MEAN, REDUCE_MAX, SUM, Reduce
from batchconv.passes.patterns import apply_fused_activation, iterate_operand_orders, match_scalar_operand
from batchconv.passes.rewriter import rewrite_rule

# A larger shift, such as a mask's, changes a softmax by rounding its operand.
_MAX_REMOVABLE_SHIFT = 16


def _match_last_axis_reduction(node: Node, op: Reduce) -> Node | None:
    """Return `x` if `node` reduces the last axis of `x` with `op`, and its result broadcasts along that axis."""
    if not isinstance(node.op, Reduce) or node.op.name != op.name:
        return None
    x, axes = node.inputs
    return x if axes.ints in ((-1,), (x.rank - 1,)) and (node.op.keep_dims or x.rank == 1) else None


def _match_square(node: Node | None) -> Node | None:
    if node and (node.op is SQUARE or (node.op == MUL and node.inputs[0] is node.inputs[1])):
        return node.inputs[0]
    return None


def _match_lower_bound(node: Node, lower_bound: float) -> Node | None:
    matched = match_scalar_operand(node, MAXIMUM)
    return matched[0] if matched and math.isclose(matched[1], lower_bound, rel_tol=1e-6) else None


def _emit_l2_normalization(b: Builder, node: Node, x: Node, total: Node | None) -> Node | None:
    if (
        total
        and _match_square(_match_last_axis_reduction(total, SUM)) is x
        and x.dtype == F32
        and x.rank <= b.target.get_kernel(L2Normalization).max_rank
    ):
        return apply_fused_activation(b, b.emit(L2Normalization(), x), node)
    return None


@rewrite_rule(MUL)
def identify_l2_normalization(b: Builder, node: Node) -> Node | None:
    """Requires the kernel's built-in epsilon: any other gives different results for vectors of small norm."""
    x, scale = node.inputs
    if x.op is RSQRT:
        x, scale = scale, x
    if scale.op is not RSQRT:
        return None
    return _emit_l2_normalization(b, node, x, _match_lower_bound(scale.inputs[0], L2Normalization.epsilon))


@rewrite_rule(DIV)
def identify_l2_division(b: Builder, node: Node) -> Node | None:
    x, norm = node.inputs
    if norm.op is SQRT:
        return _emit_l2_normalization(b, node, x, _match_lower_bound(norm.inputs[0], L2Normalization.epsilon))
    root = _match_lower_bound(norm, math.sqrt(L2Normalization.epsilon))
    return _emit_l2_normalization(b, node, x, root.inputs[0]) if root and root.op is SQRT else None


@rewrite_rule(SQRT)
def identify_l2_pool(b: Builder, node: Node) -> Node | None:
    match node.inputs[0]:
        case Node(AveragePool2D(activation=None) as op, [squares]) as pool if (
            b.use_counts[pool] <= 1 and node.dtype == F32
        ):
            if x := _match_square(squares):
                return b.emit(L2Pool2D(op.size, op.strides, op.padding), x)
    return None


@rewrite_rule(DIV)
def identify_softmax(b: Builder, node: Node) -> Node | None:
    exponentials, total = node.inputs
    if exponentials.op is EXP and node.dtype == F32 and _match_last_axis_reduction(total, SUM) is exponentials:
        return apply_fused_activation(b, b.emit(Softmax(), *exponentials.inputs), node)
    return None


@rewrite_rule(Softmax, LogSoftmax)
def remove_shift_before_softmax(b: Builder, node: Node) -> Node | None:
    (shifted,) = node.inputs
    if node.dtype != F32 or shifted.op not in (ADD, SUB):
        return None
    if matched := match_scalar_operand(shifted, ADD) or match_scalar_operand(shifted, SUB):
        return b.emit(node.op, matched[0]) if np.abs(matched[1]) <= _MAX_REMOVABLE_SHIFT else None
    x, shift = shifted.inputs
    return b.emit(node.op, x) if shifted.op == SUB and _match_last_axis_reduction(shift, REDUCE_MAX) is x else None


@rewrite_rule(SUB)
def remove_variance_correction(b: Builder, node: Node) -> Node | None:
    """`tf.nn.moments` subtracts the squared mean of the centered values, which is zero up to rounding."""
    variance, correction = node.inputs
    if correction.op is not SQUARE or variance.op.name != MEAN.name or node.dtype != F32:
        return None
    (squares, axes), (residue,) = variance.inputs, correction.inputs
    if not (centred := _match_square(squares)) or residue.op != variance.op or residue.inputs != (centred, axes):
        return None
    match centred:
        case Node(op, [x, Node(Reduce(MEAN.name, keep_dims=True)) as mean]) if op == SUB and mean.inputs == (x, axes):
            return apply_fused_activation(b, variance, node)
    return None


@rewrite_rule(ADD)
def subtract_mean_before_scaling(b: Builder, node: Node) -> Node | None:
    """`x * gain + (offset - mean * gain)` is cheaper only if `gain` has fewer elements than `x`, unlike in a layer
    norm.
    """
    scaled, shift = node.inputs
    if shift.op.name != SUB.name or shift.op != SUB or scaled.op != MUL or node.dtype != F32:
        return None
    offset, scaled_mean = shift.inputs
    if scaled_mean.op != MUL or max(b.use_counts[part] for part in (scaled, shift, scaled_mean)) > 1:
        return None
    for x, gain in iterate_operand_orders(scaled):
        for mean, same in iterate_operand_orders(scaled_mean):
            if same is gain and gain.shape == x.shape and mean.op.name == MEAN.name:
                return b.emit(node.op, b.mul(b.sub(x, mean), gain), offset)
    return None
