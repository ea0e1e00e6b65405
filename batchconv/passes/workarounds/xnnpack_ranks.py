"""Reducing the rank of ops that XNNPACK accepts above `xnnpack.MAX_RANK` and then fails to run."""

from batchconv.builder import Builder
from batchconv.ir import GetResult, Node
from batchconv.ir.dims import normalize_axis
from batchconv.ir.types import F32
from batchconv.ops.concatenation import Concat
from batchconv.ops.linear import FullyConnected, LogSoftmax, Softmax
from batchconv.ops.reduce import MEAN, REDUCE_MAX, REDUCE_MIN, SUM, Reduce
from batchconv.ops.slicing import Split
from batchconv.passes.legalize.ranks import reshape_around_axis, split_by_sizes
from batchconv.passes.rewriter import rewrite_rule
from batchconv.targets import xnnpack


@rewrite_rule(Concat)
def concatenate_in_three_axes(b: Builder, node: Node) -> Node | None:
    if node.rank <= xnnpack.MAX_RANK:
        return None
    assert isinstance(node.op, Concat)
    axis, sizes = node.op.axis, b.get_dims(node.inputs[0])
    joined = b.concat([reshape_around_axis(b, part, axis) for part in node.inputs], 1)
    return b.reshape(joined, [*sizes[:axis], b.get_dim(joined, 1), *sizes[axis + 1 :]])


@rewrite_rule(GetResult)
def lower_high_rank_split(b: Builder, node: Node) -> Node | None:
    return split_by_sizes(b, node) if node.rank > xnnpack.MAX_RANK and isinstance(node.inputs[0].op, Split) else None


@rewrite_rule(SUM, MEAN, REDUCE_MAX, REDUCE_MIN)
def reduce_each_axis(b: Builder, node: Node) -> Node | None:
    op, (x, axes) = node.op, node.inputs
    if x.rank <= xnnpack.MAX_RANK or x.dtype != F32 or axes.ints is None:
        return None
    assert isinstance(op, Reduce)
    for axis in sorted({normalize_axis(axis, x.rank) for axis in axes.ints}, reverse=True):
        sizes = b.get_dims(x)
        reduced = b.emit(op, reshape_around_axis(b, x, axis), b.ints([1]))
        x = b.reshape(reduced, [*sizes[:axis], *[1] * op.keep_dims, *sizes[axis + 1 :]])
    return x


@rewrite_rule(Softmax, LogSoftmax, FullyConnected)
def merge_rows(b: Builder, node: Node) -> Node | None:
    x, *rest = node.inputs
    if node.rank <= xnnpack.MAX_RANK:
        return None
    rows = b.emit(node.op, b.flatten(x, x.rank - 1), *rest)
    return b.reshape(rows, [*b.get_dims(x)[:-1], b.get_dim(rows, 1)])
