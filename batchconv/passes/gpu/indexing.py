"""Slices, gathers and broadcasts in the forms that the accelerator accepts."""

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ops.concatenation import MirrorPad, Tile
from batchconv.ops.elementwise import Binary, Select
from batchconv.ops.reduce import REDUCE_ANY, REDUCE_MAX
from batchconv.ops.shape import BroadcastTo, Reshape
from batchconv.ops.slicing import Gather, Slice, StridedSlice
from batchconv.passes.gpu.ranks import has_high_rank, has_static_shapes, restore_axes
from batchconv.passes.legalize.missing_ops import get_static_shape
from batchconv.passes.legalize.ranks import reshape_around_axis
from batchconv.passes.rewriter import rewrite_rule
from batchconv.targets.gpu import MAX_RANK, get_fallback_reason, has_runtime_scalar


def _get_index_ranges(node: Node) -> list[range]:
    """Return the indices that the slice `node`, whose bounds are constant, selects on each axis."""
    op, (x, *operands) = node.op, node.inputs
    bounds = [operand.require_ints("bounds") for operand in operands]
    if not isinstance(op, StridedSlice):
        return [range(start, start + length) for start, length in zip(bounds[0], get_static_shape(node))]
    ranges = []
    for axis, (dim, start, stop, step) in enumerate(zip(get_static_shape(x), *bounds)):
        if op.shrink_mask >> axis & 1:
            ranges.append(range(start % dim, start % dim + 1))
        else:
            ranges.append(range(dim)[op.create_slice(axis, start, stop, step)])
    return ranges


def _emit_slice(b: Builder, x: Node, ranges: list[range]) -> Node:
    ascending = [indices if indices.step > 0 else indices[::-1] for indices in ranges]
    bounds = zip(*((indices[0], indices[-1] + 1, indices.step) for indices in ascending))
    x = b.emit(StridedSlice(), x, *map(b.ints, bounds))
    for axis, indices in enumerate(ranges):
        x = b.reverse(x, axis) if indices[0] > indices[-1] else x
    return x


@rewrite_rule(Slice, StridedSlice)
def normalize_slice(b: Builder, node: Node) -> Node | None:
    """Slice with positive strides in rank 4 or below, without removing axes."""
    x, *bounds = node.inputs
    if not all(bound.is_constant for bound in bounds) or not has_static_shapes(node):
        return None
    is_restricted = isinstance(node.op, StridedSlice) and (node.op.shrink_mask or min(bounds[2].ints or [1]) < 0)
    if not is_restricted and x.rank <= MAX_RANK:
        return None
    ranges = _get_index_ranges(node)
    if x.rank <= MAX_RANK:
        return b.reshape(_emit_slice(b, x, ranges), get_static_shape(node))
    for axis, indices in enumerate(ranges):
        merged = reshape_around_axis(b, x, axis)
        outer, length, inner = map(range, get_static_shape(merged))
        if indices != length:
            x = restore_axes(b, _emit_slice(b, merged, [outer, indices, inner]), x, axis)
    return b.reshape(x, get_static_shape(node))


@rewrite_rule(Gather)
def flatten_gather_indices(b: Builder, node: Node) -> Node | None:
    op, (x, indices) = node.op, node.inputs
    assert isinstance(op, Gather)
    if op.batch_dims or not has_static_shapes(node) or (indices.rank == 1 and not has_high_rank(node)):
        return None
    x, axis = (x, op.axis) if x.rank <= MAX_RANK else (reshape_around_axis(b, x, op.axis), 1)
    return b.reshape(b.gather(x, b.flatten(indices), axis), get_static_shape(node))


@rewrite_rule(MirrorPad)
def gather_symmetric_padding(b: Builder, node: Node) -> Node | None:
    x, paddings = node.inputs
    if node.op != MirrorPad(symmetric=True) or paddings.value is None or not has_static_shapes(node):
        return None
    for axis, (dim, amounts) in enumerate(zip(get_static_shape(x), paddings.value)):
        if amounts.any():
            x = b.gather(x, np.pad(np.arange(dim), amounts, "symmetric").tolist(), axis)
    return x


@rewrite_rule(BroadcastTo)
def tile_broadcast(b: Builder, node: Node) -> Node | None:
    if not has_static_shapes(node) or not b.target.supports_dtype(Tile(), node.dtype):
        return None
    x = b.expand_dims(node.inputs[0], *range(node.rank - node.inputs[0].rank))
    return b.emit(Tile(), x, b.ints([m // n for m, n in zip(get_static_shape(node), get_static_shape(x))]))


@rewrite_rule()
def expand_runtime_scalars(b: Builder, node: Node) -> Node | None:
    if not isinstance(node.op, Binary | Select) or not node.type.ranked or not has_runtime_scalar(node):
        return None
    return b.emit(node.op, *(x if x.shape or x.is_constant else b.reshape(x, [1]) for x in node.inputs))


@rewrite_rule(Reshape)
def reduce_to_scalar(b: Builder, node: Node) -> Node | None:
    """A RESHAPE to rank 0 has a dynamic result, which fails the compilation of the whole model."""
    x = node.inputs[0]
    op = REDUCE_ANY if node.dtype.kind == "b" else REDUCE_MAX
    if node.shape or not has_static_shapes(node) or get_fallback_reason(node) or not x.shape:
        return None
    return b.reduce(op, x, range(x.rank)) if b.target.supports_dtype(op, x.dtype) else None
