"""Computing in rank 4 or below. The reshapes between consecutive operators merge, so no higher rank remains."""

import itertools
import math

from batchconv.builder import Builder
from batchconv.ir import GetResult, Node
from batchconv.ir.dims import is_static, normalize_axis
from batchconv.ops.concatenation import Concat, Pack, Pad, PadWith, Tile
from batchconv.ops.linear import FullyConnected, Softmax
from batchconv.ops.reduce import MEAN, REDUCE_ALL, REDUCE_ANY, REDUCE_MAX, REDUCE_MIN, REDUCE_PROD, SUM
from batchconv.ops.shape import Transpose
from batchconv.ops.slicing import Split, SplitV, Unpack
from batchconv.passes.legalize.missing_ops import get_static_shape
from batchconv.passes.legalize.ranks import emit_merged_elementwise, emit_stepwise_transpose, reshape_around_axis
from batchconv.passes.rewriter import rewrite_rule
from batchconv.targets.gpu import MAX_RANK


def has_static_shapes(node: Node) -> bool:
    """Return whether `node` and its operands have static shapes, and `node` is not empty."""
    return 0 not in node.shape and all(x.type.ranked and is_static(x.shape) for x in (node, *node.producer.inputs))


def has_high_rank(node: Node) -> bool:
    return any(len(x.shape) > MAX_RANK for x in (node, *node.producer.inputs)) and has_static_shapes(node)


def restore_axes(b: Builder, result: Node, x: Node, axis: int) -> Node:
    """Invert `reshape_around_axis(b, x, axis)` on a `result` in which that axis has another length."""
    shape = get_static_shape(x)
    return b.reshape(result, [*shape[:axis], -1, *shape[axis + 1 :]])


@rewrite_rule()
def merge_broadcast_axes(b: Builder, node: Node) -> Node | None:
    return emit_merged_elementwise(b, node, MAX_RANK) if node.op.elementwise and has_high_rank(node) else None


@rewrite_rule(Transpose)
def transpose_in_rank_4(b: Builder, node: Node) -> Node | None:
    return emit_stepwise_transpose(b, node, MAX_RANK) if has_high_rank(node) else None


@rewrite_rule(Concat, Pack)
def concatenate_in_rank_3(b: Builder, node: Node) -> Node | None:
    assert isinstance(node.op, Concat | Pack)
    if not has_high_rank(node):
        return None
    shape = get_static_shape(node)
    merged_shape = [math.prod(shape[: node.op.axis]), -1, math.prod(shape[node.op.axis + 1 :])]
    return b.reshape(b.concat([b.reshape(x, merged_shape) for x in node.inputs], 1), shape)


@rewrite_rule(GetResult)
def split_in_rank_3(b: Builder, node: Node) -> Node | None:
    match node.producer:
        case Node(Unpack(count, axis) as op, [x]) if has_high_rank(node):
            parts = b.emit(Split(count), b.ints(1), reshape_around_axis(b, x, normalize_axis(axis, x.rank)))
        case Node(Split() as op, [Node(ints=(axis,)), x]) if has_high_rank(node):
            parts = b.emit(op, b.ints(1), reshape_around_axis(b, x, normalize_axis(axis, x.rank)))
        case Node(SplitV() as op, [x, sizes, Node(ints=(axis,))]) if has_high_rank(node):
            parts = b.emit(op, reshape_around_axis(b, x, normalize_axis(axis, x.rank)), sizes, b.ints(1))
        case _:
            return None
    return b.reshape(b.emit(node.op, parts), get_static_shape(node))


@rewrite_rule(MEAN, REDUCE_ALL, REDUCE_ANY, REDUCE_MAX, REDUCE_MIN, REDUCE_PROD, SUM)
def reduce_in_rank_3(b: Builder, node: Node) -> Node | None:
    """Reduce each run of adjacent axes separately, from the last."""
    x, axes = node.inputs
    if axes.ints is None or not has_high_rank(node) or (node.op.name == MEAN.name and node.dtype.kind != "f"):
        return None
    shape, reduced_axes = get_static_shape(x), {normalize_axis(axis, x.rank) for axis in axes.ints}
    for is_reduced, group in itertools.groupby(reversed(range(x.rank)), reduced_axes.__contains__):
        run = list(group)
        if is_reduced:
            merged = b.reshape(x, [math.prod(shape[: run[-1]]), math.prod(shape[axis] for axis in run), -1])
            x = b.emit(node.op, merged, b.ints([1]))
    return b.reshape(x, get_static_shape(node))


@rewrite_rule(Softmax, FullyConnected)
def compute_on_rows(b: Builder, node: Node) -> Node | None:
    x, *rest = node.inputs
    if not has_high_rank(node):
        return None
    column_count = get_static_shape(rest[0] if rest else x)[-1]
    return b.reshape(b.emit(node.op, b.reshape(x, [-1, column_count]), *rest), get_static_shape(node))


@rewrite_rule(Pad, PadWith)
def pad_in_rank_4(b: Builder, node: Node) -> Node | None:
    """The accelerator's padding is unsupported below rank 3 and above rank 4."""
    x, paddings, *value = node.inputs
    if node.rank == MAX_RANK or paddings.ints is None or not has_static_shapes(node):
        return None
    for axis, amounts in enumerate(itertools.batched(paddings.ints, 2)):
        if any(amounts):
            merged = b.expand_dims(reshape_around_axis(b, x, axis), 0)
            padded = b.emit(node.op, merged, b.const([(0, 0), (0, 0), amounts, (0, 0)], paddings.dtype), *value)
            x = restore_axes(b, padded, x, axis)
    return x


@rewrite_rule(Tile)
def tile_in_rank_3(b: Builder, node: Node) -> Node | None:
    x, multiples = node.inputs
    if multiples.ints is None or not has_high_rank(node):
        return None
    for axis, count in enumerate(multiples.ints):
        if count > 1:
            x = restore_axes(b, b.emit(Tile(), reshape_around_axis(b, x, axis), b.ints([1, count, 1])), x, axis)
    return x
