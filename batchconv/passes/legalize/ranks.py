"""Lowering ops above the maximum rank of LiteRT's kernels by merging adjacent axes."""

import itertools
from collections.abc import Sequence

from batchconv.builder import Builder, Size
from batchconv.ir import Node
from batchconv.ops.concatenation import Pad, PadWith
from batchconv.ops.elementwise import EQUAL, FLOOR_MOD
from batchconv.ops.linear import BatchMatMul
from batchconv.ops.shape import Transpose
from batchconv.ops.slicing import Split, SplitV
from batchconv.passes.rewriter import rewrite_rule
from batchconv.targets.litert.kernels import PORTABLE_BROADCAST_RANK


def _get_max_rank(b: Builder, node: Node) -> int:
    return b.target.get_max_rank(node)


def _merge_axes(b: Builder, x: Node, groups: Sequence[Sequence[int]]) -> Node:
    """Reshape `x` to one axis per group. Negative axes count from the end, and are ignored below `-x.rank`."""
    return b.reshape(
        x, [b.multiply_sizes([b.get_dim(x, axis) for axis in group if axis >= -x.rank]) for group in groups]
    )


def reshape_around_axis(b: Builder, x: Node, axis: int) -> Node:
    return _merge_axes(b, x, [range(axis), [axis], range(axis + 1, x.rank)])


def broadcast_sizes(b: Builder, operands: Sequence[Node], axes: range) -> list[Size]:
    """Return the broadcast lengths of `operands` on the negative `axes`."""
    sizes: list[Size] = []
    for axis in axes:
        size: Size = 1
        for other in (b.get_dim(x, axis) for x in operands if axis >= -x.rank):
            if isinstance(size, Node) and isinstance(other, Node) and other is not size:
                size = b.select(b.binary(EQUAL, size, 1), other, size)
            elif other != 1 and (size == 1 or isinstance(other, int)):
                size = other
        sizes.append(size)
    return sizes


def split_by_sizes(b: Builder, node: Node) -> Node:
    """Rewrite the SPLIT result `node` as a result of SPLIT_V, which supports more dtypes and ranks."""
    op, (axis, x) = node.inputs[0].op, node.inputs[0].inputs
    assert isinstance(op, Split)
    length = b.gather(b.shape_of(x), b.binary(FLOOR_MOD, b.reshape(axis, []), x.rank))
    return b.emit(node.op, b.emit(SplitV(op.count), x, b.broadcast_to(b.div(length, op.count), [op.count]), axis))


@rewrite_rule()
def merge_elementwise_axes(b: Builder, node: Node) -> Node | None:
    if len(node.shape) <= PORTABLE_BROADCAST_RANK or not node.op.elementwise or node.rank <= _get_max_rank(b, node):
        return None
    return emit_merged_elementwise(b, node, _get_max_rank(b, node))


def emit_merged_elementwise(b: Builder, node: Node, max_rank: int) -> Node:
    """Adjacent axes merge if each operand either spans both or is broadcast along both."""
    axes = range(-node.rank, 0)
    sizes = broadcast_sizes(b, node.inputs, axes)

    def get_broadcast_pattern(axis: int) -> object:
        lengths = [x.shape[axis] if axis >= -x.rank else 1 for x in node.inputs]
        return [length == 1 for length in lengths] if set(lengths) <= {1, node.shape[axis]} else axis

    groups = [
        list(group) for _, group in itertools.groupby((a for a in axes if node.shape[a] != 1), get_broadcast_pattern)
    ]
    if len(groups) <= max_rank:
        return b.reshape(b.emit(node.op, *(_merge_axes(b, x, groups) for x in node.inputs)), sizes)
    return b.reshape(b.emit(node.op, *(b.flatten(b.broadcast_to(x, sizes)) for x in node.inputs)), sizes)


@rewrite_rule(Transpose)
def transpose_in_steps(b: Builder, node: Node) -> Node | None:
    max_rank = _get_max_rank(b, node)
    return emit_stepwise_transpose(b, node, max_rank) if node.rank > max_rank else None


def emit_stepwise_transpose(b: Builder, node: Node, max_rank: int) -> Node | None:
    """Return the TRANSPOSE `node` in at most `max_rank` axes, or None if its permutation is not constant."""
    x, permutation = node.inputs
    if (order := permutation.ints) is None:
        return None
    runs = [[axis for _, axis in run] for _, run in itertools.groupby(enumerate(order), lambda pair: pair[1] - pair[0])]
    sizes, sources = [b.get_dim(x, axis) for axis in order], sorted(runs)
    if len(runs) <= max_rank:
        return b.reshape(b.transpose(_merge_axes(b, x, sources), [sources.index(run) for run in runs]), sizes)
    pending_axes, moved_axes = list(range(x.rank)), list[int]()
    result = x
    for axis in order:  # each iteration moves one axis to its final index
        position = pending_axes.index(axis)
        groups = (moved_axes, pending_axes[:position], [axis], pending_axes[position + 1 :])
        result = b.reshape(result, [b.multiply_sizes([b.get_dim(x, a) for a in group]) for group in groups])
        result = b.transpose(result, (0, 2, 1, 3))
        moved_axes.append(pending_axes.pop(position))
    return b.reshape(result, sizes)


@rewrite_rule(Pad, PadWith)
def pad_each_axis(b: Builder, node: Node) -> Node | None:
    if node.rank <= _get_max_rank(b, node):
        return None
    x, paddings, *value = node.inputs
    for axis in range(x.rank):
        amounts = b.narrow(paddings, 0, axis, axis + 1)
        if amounts.ints != (0, 0):
            padded = b.emit(node.op, reshape_around_axis(b, x, axis), b.pad(amounts, [(1, 1), (0, 0)]), *value)
            sizes = b.get_dims(x)
            x = b.reshape(padded, [*sizes[:axis], b.get_dim(padded, 1), *sizes[axis + 1 :]])
    return x


@rewrite_rule(BatchMatMul)
def merge_batch_axes(b: Builder, node: Node) -> Node | None:
    if node.rank <= _get_max_rank(b, node):
        return None
    batch = broadcast_sizes(b, node.inputs, range(-node.rank, -2))
    operands = [
        x if x.rank == 2 else b.flatten(b.broadcast_to(x, [*batch, *b.get_dims(x)[-2:]]), len(batch))
        for x in node.inputs
    ]
    product = b.emit(node.op, *operands)
    return b.reshape(product, [*batch, *b.get_dims(product)[1:]])
