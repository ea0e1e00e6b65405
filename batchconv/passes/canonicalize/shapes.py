"""Removing no-op reshapes, transposes, slices and pads, and rewriting the others in one canonical form."""

from batchconv.builder import Builder
from batchconv.ir import Node
from batchconv.ir.node import GetResult
from batchconv.ops.concatenation import Concat, Pack, Pad, PadWith, Tile
from batchconv.ops.resize import ResizeBilinear, ResizeNearestNeighbor
from batchconv.ops.shape import BroadcastTo, ExpandDims, Reshape, ReshapeLike, Squeeze, Transpose
from batchconv.ops.slicing import Slice, Split, SplitV, StridedSlice
from batchconv.passes.patterns import get_constant_shape, reshape_like
from batchconv.passes.rewriter import rewrite_rule


@rewrite_rule(Reshape)
def remove_trivial_reshape(b: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    if x.rank != node.rank:
        return None
    # If the static dimensions are equal, the element count determines a single unknown one.
    dims = get_constant_shape(x.shape)
    return x if x.shape == node.shape or (dims is not None and dims == get_constant_shape(node.shape)) else None


@rewrite_rule(Reshape)
def merge_reshapes(b: Builder, node: Node) -> Node | None:
    match node:
        case Node(_, [Node(ReshapeLike(), [x, *_]), shape]):
            return b.reshape(x, shape)
    return None


@rewrite_rule(Reshape)
def make_shape_constant(b: Builder, node: Node) -> Node | None:
    x, shape = node.inputs
    return None if shape.is_constant else reshape_like(b, x, node)


@rewrite_rule(ExpandDims, Squeeze)
def canonicalize_to_reshape(b: Builder, node: Node) -> Node | None:
    """Reshapes merge with each other, and XNNPACK runs them."""
    return reshape_like(b, node.inputs[0], node) if all(x.is_constant for x in node.inputs[1:]) else None


@rewrite_rule(Pack)
def convert_trivial_pack_to_reshape(b: Builder, node: Node) -> Node | None:
    return reshape_like(b, node.inputs[0], node) if len(node.inputs) == 1 else None


@rewrite_rule(Transpose)
def merge_transposes(b: Builder, node: Node) -> Node | None:
    match node:
        case Node(_, [Node(Transpose(), [x, Node(ints=tuple(inner))]), Node(ints=tuple(outer))]):
            return b.transpose(x, [inner[axis] for axis in outer])
    return None


@rewrite_rule(Transpose)
def remove_trivial_transpose(b: Builder, node: Node) -> Node | None:
    x, permutation = node.inputs
    if (axes := permutation.ints) is None:
        return None
    if list(axes) == sorted(axes):
        return x
    non_unit_axes = [axis for axis in axes if x.shape[axis] != 1]
    return reshape_like(b, x, node) if non_unit_axes == sorted(non_unit_axes) else None


@rewrite_rule(Pad, PadWith, Slice, Tile, BroadcastTo, ResizeBilinear, ResizeNearestNeighbor)
def remove_same_size_copy(b: Builder, node: Node) -> Node | None:
    """These ops change values only by changing the shape."""
    return node.inputs[0] if node.inputs[0].shape == node.shape else None


@rewrite_rule(StridedSlice)
def remove_trivial_slice(b: Builder, node: Node) -> Node | None:
    x, _, _, strides = node.inputs
    if strides.ints is None or min(strides.ints, default=1) < 0:
        return None
    if x.shape == node.shape:
        return x
    assert isinstance(node.op, StridedSlice)
    remaining_dims = tuple(dim for axis, dim in enumerate(x.shape) if dim != 1 or not node.op.shrink_mask >> axis & 1)
    return reshape_like(b, x, node) if remaining_dims == node.shape else None


@rewrite_rule(PadWith)
def pad_with_zeros(b: Builder, node: Node) -> Node | None:
    x, paddings, value = node.inputs
    return b.emit(Pad(), x, paddings) if value.scalar == 0 else None


@rewrite_rule(Concat)
def drop_empty_concat_operands(b: Builder, node: Node) -> Node | None:
    assert isinstance(node.op, Concat)
    parts = [part for part in node.inputs if part.shape[node.op.axis] != 0]
    return b.concat(parts, node.op.axis) if 0 < len(parts) < len(node.inputs) else None


@rewrite_rule(GetResult)
def remove_trivial_split(b: Builder, node: Node) -> Node | None:
    match node.inputs[0]:
        case Node(Split(1), [_, x]) | Node(SplitV(1), [x, _, _]):
            return x
    return None
