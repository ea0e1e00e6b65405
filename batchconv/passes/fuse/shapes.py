"""Merging reshapes, transposes, pads, slices and concatenations with their producers."""

from dataclasses import replace

from batchconv.builder import Builder
from batchconv.ir import Node, Shape
from batchconv.ir.dims import is_static
from batchconv.ir.node import GetResult
from batchconv.ir.types import F32
from batchconv.ops.concatenation import Concat, Pack, Pad
from batchconv.ops.reduce import Reduce
from batchconv.ops.shape import Reshape, ReshapeLike, Transpose
from batchconv.ops.slicing import Gather, Slice, Split, SplitV, StridedSlice, Unpack
from batchconv.passes.patterns import REDUCTIONS, get_constant_shape, reshape_like
from batchconv.passes.rewriter import rewrite_rule
from batchconv.targets import xnnpack

_MAX_SEARCHED_OPERANDS = 64


def _list_non_unit_axes(shape: Shape) -> list[int]:
    return [axis for axis, dim in enumerate(shape) if dim != 1]


def _map_non_unit_axes(before: Shape, after: Shape) -> dict[int, int] | None:
    """Map each non-unit axis of `after` to its axis in `before`, if the shapes differ only in unit axes."""
    old, new = _list_non_unit_axes(before), _list_non_unit_axes(after)
    return dict(zip(new, old)) if [before[axis] for axis in old] == [after[axis] for axis in new] else None


def _build_permutation(x: Node, sources: dict[int, int]) -> list[int]:
    """Completes `sources` with the axes of `x` that it leaves out."""
    unused_axes = (axis for axis in range(x.rank) if axis not in sources.values())
    return [sources[axis] if axis in sources else next(unused_axes) for axis in range(x.rank)]


@rewrite_rule(Reshape)
def merge_reshape_into_preceding_transpose(b: Builder, node: Node) -> Node | None:
    match node.inputs[0]:
        case Node(Transpose(), [x, Node(ints=tuple(order))]) as inner if (
            x.rank == node.rank and b.use_counts[inner] <= 1
        ):
            if (axis_map := _map_non_unit_axes(inner.shape, node.shape)) is not None:
                return b.transpose(x, _build_permutation(x, {new: order[old] for new, old in axis_map.items()}))
    return None


@rewrite_rule(Transpose)
def reorder_reshape_transpose(b: Builder, node: Node) -> Node | None:
    """Transposing before a reshape of unit axes eliminates the reshape, or makes two transposes adjacent."""
    match node:
        case Node(_, [Node(ReshapeLike(), [x, *_]) as inner, Node(ints=tuple(order))]) if b.use_counts[inner] <= 1:
            if (axis_map := _map_non_unit_axes(x.shape, inner.shape)) is None:
                return None
            sources = {new: axis_map[old] for new, old in enumerate(order) if old in axis_map}
            if x.rank == node.rank:
                return b.transpose(x, _build_permutation(x, sources))
            if isinstance(x.op, Transpose) and get_constant_shape(node.shape) is not None:
                moved = b.transpose(x, _build_permutation(x, dict(enumerate(sources.values()))))
                return reshape_like(b, moved, node)
    return None


@rewrite_rule(Reshape)
def fuse_reshape_into_reduction(b: Builder, node: Node) -> Node | None:
    match node.inputs[0]:
        case Node(Reduce() as op, [x, Node(ints=tuple(axes)) as operand]) as inner if (
            b.use_counts[inner] <= 1 and x.rank
        ):
            reduced = {axis % x.rank for axis in axes}
            toggled_dims = [
                1 if a in reduced else dim for a, dim in enumerate(x.shape) if not (op.keep_dims and a in reduced)
            ]
            if tuple(toggled_dims) == node.shape:
                return b.emit(replace(op, keep_dims=not op.keep_dims), x, operand)
    return None


@rewrite_rule(*REDUCTIONS)
def remove_trivial_reduction(b: Builder, node: Node) -> Node | None:
    x, axes = node.inputs
    if x.rank and axes.ints is not None and all(x.shape[axis] == 1 for axis in axes.ints):
        return reshape_like(b, x, node)
    return None


@rewrite_rule(Pad)
def merge_pads(b: Builder, node: Node) -> Node | None:
    inner, paddings = node.inputs
    if inner.op == node.op and paddings.is_constant and inner.inputs[1].is_constant:
        return b.emit(node.op, inner.inputs[0], b.add(b.to_int32(paddings), b.to_int32(inner.inputs[1])))
    return None


@rewrite_rule(Concat)
def merge_concatenations(b: Builder, node: Node) -> Node | None:
    parts: list[Node] = []
    for part in node.inputs:
        parts += part.inputs if part.op == node.op and b.use_counts[part] <= 1 else [part]
    return b.emit(node.op, *parts) if len(node.inputs) < len(parts) <= xnnpack.MAX_CONCATENATION_INPUTS else None


@rewrite_rule(SplitV)
def split_evenly(b: Builder, node: Node) -> Node | None:
    """XNNPACK runs SPLIT, and not SPLIT_V."""
    (x, _, axis), (first, *rest) = node.inputs, node.type.results
    if x.dtype == F32 and is_static(first.shape) and all(other == first for other in rest):
        return b.emit(Split(1 + len(rest)), b.ints(axis.require_int("axis")), x)
    return None


def _match_split(node: Node) -> tuple[Node, int] | None:
    """Return the data operand and the axis of `node`, if it is a SPLIT, SPLIT_V or UNPACK."""
    match node:
        case Node(Split(), [Node(ints=(axis,)), x]) | Node(SplitV(), [x, _, Node(ints=(axis,))]):
            return x, axis % x.rank
        case Node(Unpack(axis=axis), [x]):
            return x, axis
    return None


@rewrite_rule(Concat, Pack)
def cancel_concat_of_split(b: Builder, node: Node) -> Node | None:
    assert isinstance(node.op, Concat | Pack)
    if not isinstance((first := node.inputs[0]).op, GetResult) or not (
        split := _match_split(results := first.inputs[0])
    ):
        return None
    if split[1] != node.op.axis or split[0].rank != node.rank or len(node.inputs) != len(results.type.results):
        return None
    in_order = all(part.op == GetResult(index) and part.inputs[0] is results for index, part in enumerate(node.inputs))
    return split[0] if in_order else None


def _find_operand_at(b: Builder, concatenation: Node, start: int, node: Node) -> Node | None:
    """Return the operand of `concatenation` that equals `node`, a slice from index `start` on the concatenation
    axis.
    """
    op = concatenation.op
    assert isinstance(op, Concat | Pack)
    if isinstance(op, Pack):
        part = concatenation.inputs[start]
        if part.shape == node.shape:
            return part
        return (
            b.expand_dims(part, op.axis) if (*part.shape[: op.axis], 1, *part.shape[op.axis :]) == node.shape else None
        )
    for part in concatenation.inputs[:_MAX_SEARCHED_OPERANDS]:
        if start <= 0 or not isinstance(length := part.shape[op.axis], int):
            return part if start == 0 and part.shape == node.shape else None
        start -= length
    return None


@rewrite_rule(GetResult)
def forward_split_of_concat(b: Builder, node: Node) -> Node | None:
    assert isinstance(node.op, GetResult)
    (results,), index = node.inputs, node.op.index
    if not (split := _match_split(results)) or not isinstance(op := split[0].op, Concat | Pack) or op.axis != split[1]:
        return None
    if isinstance(results.op, Unpack):
        return _find_operand_at(b, split[0], index, node)
    lengths = [result.shape[op.axis] for result in results.type.results[: min(index, _MAX_SEARCHED_OPERANDS) + 1]]
    if index < len(lengths) and is_static(lengths) and lengths[-1]:
        return _find_operand_at(b, split[0], sum(lengths[:-1]), node)
    return None


@rewrite_rule(Slice, StridedSlice, Gather)
def forward_slice_of_concat(b: Builder, node: Node) -> Node | None:
    concatenation, *bounds = node.inputs
    if not isinstance(concatenation.op, Concat | Pack) or (starts := bounds[0].ints) is None:
        return None
    axis, op = concatenation.op.axis, node.op
    if not isinstance(length := concatenation.shape[axis], int):
        return None
    if isinstance(op, Gather):
        if op.axis != axis or op.batch_dims or len(starts) != 1 or starts[0] < 0:
            return None
        start = starts[0]
    elif isinstance(op, StridedSlice):
        if bounds[2].ints != (1,) * concatenation.rank or op.shrink_mask & ~(1 << axis):
            return None
        start = 0 if op.begin_mask >> axis & 1 else starts[axis] + length * (starts[axis] < 0)
    else:
        start = starts[axis]
    return _find_operand_at(b, concatenation, start, node) if 0 <= start < length else None
