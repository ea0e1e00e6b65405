"""Sinking transposes and reshapes toward the outputs, until they cancel or enable a fusion."""

import math
from collections.abc import Sequence
from dataclasses import replace

from batchconv.builder import Builder
from batchconv.ir import GetResult, Node, Shape
from batchconv.ir.dims import is_static, multiply_dims
from batchconv.ir.types import BOOL, F32, I32, I64
from batchconv.ops.concatenation import Concat, MirrorPad, Pad, PadWith
from batchconv.ops.elementwise import SQUARE, Select
from batchconv.ops.linear import BatchMatMul
from batchconv.ops.reduce import ArgMax, ArgMin, Reduce
from batchconv.ops.shape import Reshape, ReshapeLike, Transpose
from batchconv.ops.slicing import Slice, Split, SplitV, StridedSlice
from batchconv.passes.patterns import (
    BROADCASTING_OPS,
    REDUCTIONS,
    UNARY_OPS,
    get_constant_shape,
)
from batchconv.passes.rewriter import rewrite_rule
from batchconv.targets.litert.kernels import PORTABLE_BROADCAST_RANK

Order = tuple[int, ...]

_LAYOUT_OPS = (Transpose, ReshapeLike)
_MAX_LAYOUT_CHAIN_LENGTH = 3  # avoids quadratic time on a chain of layout ops that never merge
_NATIVE_DTYPES = {F32, I32, I64, BOOL}  # others are computed between casts, which must not move


def _is_long_layout_chain(layout_node: Node) -> bool:
    for _ in range(_MAX_LAYOUT_CHAIN_LENGTH):
        layout_node = layout_node.inputs[0]
        if not isinstance(layout_node.op, _LAYOUT_OPS):
            return False
    return True


def _get_permutation(node: Node) -> Order | None:
    return node.inputs[1].ints if isinstance(node.op, Transpose) else None


def _invert_permutation(order: Order) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _is_to_channels_first(node: Node, order: Order) -> bool:
    """Such a transpose follows each layer of a channels-first network, and its inverse precedes the next layer."""
    return len(order) > 3 and order == (0, len(order) - 1, *range(1, len(order) - 1)) and bool(node.inputs[0].inputs)


def _get_sinkable_permutation(b: Builder, node: Node) -> Order | None:
    """Return the permutation of `node`, if it is a transpose that is profitable to sink past its user."""
    if (order := _get_permutation(node)) is None or _is_long_layout_chain(node):
        return None
    return order if b.use_counts[node] <= 1 or _is_to_channels_first(node, order) else None


def _skip_layout_op(b: Builder, layout_node: Node) -> Node:
    """Return the operand of the bypassed `layout_node`, and increment its use count if `layout_node` has other
    users.
    """
    x = layout_node.inputs[0]
    b.use_counts[x] += b.use_counts[layout_node] > 1
    return x


def _invert_operand_layouts(b: Builder, operands: Sequence[Node], order: Order) -> list[Node] | None:
    """Return `operands` in the layout before the permutation `order`, if that needs no additional op."""
    inverse, rank = _invert_permutation(order), len(order)
    for x in operands:
        if x.rank and not x.is_constant and _get_permutation(x) != order:
            non_unit_axes = [axis for axis in inverse if axis >= rank - x.rank and x.shape[axis - rank] != 1]
            if (
                not isinstance(x.op, Reshape)
                or non_unit_axes != sorted(non_unit_axes)
                or get_constant_shape(x.shape) is None
            ):
                return None

    def invert_layout(x: Node) -> Node:
        return b.transpose(b.expand_dims(x, *range(rank - x.rank)), inverse) if x.rank else x

    return [_skip_layout_op(b, x) if _get_permutation(x) == order else invert_layout(x) for x in operands]


def _reshape_constant(b: Builder, constant: Node, before: Shape, after: Shape) -> Node | None:
    """Return `constant` reshaped to broadcast against shape `before` as it does against shape `after`."""
    varying = [axis - constant.rank for axis, dim in enumerate(constant.shape) if dim != 1]
    if not varying:
        return b.reshape(constant, [])
    inner, outer = multiply_dims(after[len(after) + varying[-1] + 1 :]), multiply_dims(after[varying[0] :])
    assert is_static(constant.shape)
    if not isinstance(inner, int) or outer != inner * math.prod(constant.shape):
        return None
    sizes = [multiply_dims(before[axis:]) for axis in range(len(before) + 1)]
    if inner not in sizes or outer not in sizes or not outer:
        return None
    first, stop = max(axis for axis, size in enumerate(sizes) if size == outer), sizes.index(inner)
    dims = (*before[first:stop], *[1] * (len(before) - stop))
    return b.reshape(constant, dims) if is_static(dims) else None


def _sink_reshape(b: Builder, node: Node, layout_node: Node) -> Node | None:
    x = layout_node.inputs[0]
    # a square may begin an L2 pool
    if b.use_counts[layout_node] > 1 or _is_long_layout_chain(layout_node) or node.op is SQUARE:
        return None
    if len(node.inputs) > 1 and x.rank > PORTABLE_BROADCAST_RANK:
        return None
    operands = []
    for operand in node.inputs:
        if (
            isinstance(operand.op, ReshapeLike)
            and operand.shape == layout_node.shape
            and operand.inputs[0].shape == x.shape
        ):
            operands.append(_skip_layout_op(b, operand))
        elif operand.is_constant and (constant := _reshape_constant(b, operand, x.shape, layout_node.shape)):
            operands.append(constant)
        else:
            return None
    return b.emit(layout_node.op, b.emit(node.op, *operands), *layout_node.inputs[1:])


@rewrite_rule(*UNARY_OPS, *BROADCASTING_OPS, Select)
def sink_move_past_elementwise(b: Builder, node: Node) -> Node | None:
    for layout_node in node.inputs:
        if not isinstance(layout_node.op, _LAYOUT_OPS) or layout_node.shape != node.shape or not node.type.ranked:
            continue
        if not layout_node.inputs[0].type.ranked or not {layout_node.dtype, node.dtype} <= _NATIVE_DTYPES:
            continue
        if isinstance(layout_node.op, ReshapeLike):
            if sunk := _sink_reshape(b, node, layout_node):
                return sunk
        elif order := _get_sinkable_permutation(b, layout_node):
            operands = _invert_operand_layouts(b, node.inputs, order)
            if operands:
                return b.transpose(b.emit(node.op, *operands), order)
    return None


@rewrite_rule(Concat)
def sink_transpose_past_concatenation(b: Builder, node: Node) -> Node | None:
    assert isinstance(node.op, Concat)
    for part in node.inputs:
        if order := _get_sinkable_permutation(b, part):
            parts = _invert_operand_layouts(b, node.inputs, order)
            return b.transpose(b.concat(parts, order[node.op.axis]), order) if parts else None
    return None


@rewrite_rule(Pad, PadWith, MirrorPad)
def sink_transpose_past_pad(b: Builder, node: Node) -> Node | None:
    layout_node, paddings, *value = node.inputs
    if (order := _get_sinkable_permutation(b, layout_node)) and paddings.is_constant:
        return b.transpose(
            b.emit(node.op, _skip_layout_op(b, layout_node), b.gather(paddings, _invert_permutation(order)), *value),
            order,
        )
    return None


@rewrite_rule(Slice, StridedSlice)
def sink_transpose_past_slice(b: Builder, node: Node) -> Node | None:
    (layout_node, *bounds), op = node.inputs, node.op
    if not (order := _get_sinkable_permutation(b, layout_node)) or not all(bound.is_constant for bound in bounds):
        return None
    dropped = set()
    if isinstance(op, StridedSlice):
        dropped = {source for axis, source in enumerate(order) if op.shrink_mask >> axis & 1}
        masks = (op.begin_mask, op.end_mask, op.shrink_mask)
        op = StridedSlice(*[sum((mask >> axis & 1) << source for axis, source in enumerate(order)) for mask in masks])
    sliced = b.emit(
        op, _skip_layout_op(b, layout_node), *[b.gather(bound, _invert_permutation(order)) for bound in bounds]
    )
    return _transpose_remaining_axes(b, sliced, order, dropped)


def _transpose_remaining_axes(b: Builder, x: Node, order: Order, dropped: set[int]) -> Node:
    """Transpose `x` by `order`, omitting the axes in `dropped`, which `x` no longer has."""
    remaining_axes = [axis for axis in order if axis not in dropped]
    return (
        b.transpose(x, [sorted(remaining_axes).index(axis) for axis in remaining_axes])
        if len(remaining_axes) > 1
        else x
    )


@rewrite_rule(*REDUCTIONS, ArgMax, ArgMin)
def sink_transpose_past_reduction(b: Builder, node: Node) -> Node | None:
    layout_node, axes = node.inputs
    if not (order := _get_sinkable_permutation(b, layout_node)) or not axes.ints:
        return None
    sources = {order[axis] for axis in axes.ints}
    reduced = b.emit(node.op, _skip_layout_op(b, layout_node), b.ints(sorted(sources)))
    return _transpose_remaining_axes(
        b, reduced, order, set() if isinstance(node.op, Reduce) and node.op.keep_dims else sources
    )


@rewrite_rule(GetResult)
def sink_transpose_past_split(b: Builder, node: Node) -> Node | None:
    """Each result needs a separate transpose, so this is profitable only if those will cancel."""
    (split,) = node.inputs
    if not isinstance(split.op, Split | SplitV):
        return None
    layout_node, axis = split.inputs[::-1] if isinstance(split.op, Split) else split.inputs[::2]
    if (
        not (order := _get_sinkable_permutation(b, layout_node))
        or not _is_to_channels_first(layout_node, order)
        or not axis.ints
    ):
        return None
    x, axis = _skip_layout_op(b, layout_node), b.ints(order[axis.ints[0]])
    operands = (axis, x) if isinstance(split.op, Split) else (x, split.inputs[1], axis)
    return b.transpose(b.emit(node.op, b.emit(split.op, *operands)), order)


@rewrite_rule(BatchMatMul)
def transpose_into_matmul_flags(b: Builder, node: Node) -> Node | None:
    (x, y), op = node.inputs, node.op
    assert isinstance(op, BatchMatMul)
    if node.dtype != F32:
        return None
    if _is_matrix_transpose(y):
        return b.emit(replace(op, transpose_y=not op.transpose_y), x, _skip_layout_op(b, y))
    if _is_matrix_transpose(x) and (op.transpose_x or not y.is_constant):  # FULLY_CONNECTED has no such flag
        return b.emit(replace(op, transpose_x=not op.transpose_x), _skip_layout_op(b, x), y)
    return None


def _is_matrix_transpose(node: Node) -> bool:
    return _get_permutation(node) == (*range(node.rank - 2), node.rank - 1, node.rank - 2)
