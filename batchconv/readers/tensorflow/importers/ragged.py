"""Ragged tensors, represented as dense tensors of row splits and values."""

from batchconv.builder import Builder
from batchconv.decompositions.scatter import bincount, count_from_ids, reduce_segments
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.types import I32, I64
from batchconv.ops.elementwise import FLOOR_DIV, GREATER, LESS, LOGICAL_AND, NEG
from batchconv.ops.reduce import REDUCE_MAX
from batchconv.ops.segments import SEGMENT_SUM
from batchconv.ops.sequence import Cumsum
from batchconv.readers.tensorflow.registry import importer


def _expand_row_lengths(b: Builder, lengths: Node) -> tuple[Node, Node, Node]:
    """Return the row splits for the int32 row `lengths`, and each element's row index and index within that row."""
    splits = b.pad(b.emit(Cumsum(), lengths, b.ints(0)), [(1, 0)])
    ends, total = b.narrow(splits, 0, 1), b.index(splits, 0, -1)
    endings = b.scatter_nd(b.expand_dims(ends, 1), b.full(b.shape_of(ends), 1, I32), [b.add(total, 1)])
    rows = b.narrow(b.emit(Cumsum(), endings, b.ints(0)), 0, None, -1)
    return splits, rows, b.sub(b.arange(total), b.gather(splits, rows))


@importer("RaggedRange", outputs=("rt_nested_splits", "rt_dense_values"))
def ragged_range(b: Builder, starts: Node, limits: Node, deltas: Node, *, Tsplits: DType = I64) -> list[Node]:
    lengths = b.flatten(b.maximum(b.emit(NEG, b.emit(FLOOR_DIV, b.sub(starts, limits), deltas)), 0))
    splits, rows, column_indices = _expand_row_lengths(b, b.cast(lengths, I32))
    start, delta = (b.gather(b.broadcast_to(x, b.shape_of(lengths)), rows) if x.rank else x for x in (starts, deltas))
    return [b.cast(splits, Tsplits), b.add(start, b.mul(b.cast(column_indices, starts.dtype), delta))]


@importer("RaggedGather", outputs=("output_nested_splits", "output_dense_values"))
def ragged_gather(b: Builder, first: Node, second: Node, *rest: Node) -> list[list[Node] | Node]:
    *levels, values, indices = first, second, *rest
    sizes = b.get_dims(indices)
    results = [
        b.mul(b.arange(b.add(b.to_scalar(b.multiply_sizes(sizes[:n])), 1)), sizes[n]) for n in range(1, len(sizes))
    ]
    items = b.flatten(b.to_int32(indices))
    for bounds in map(b.to_int32, levels):
        starts = b.gather(bounds, items)
        splits, rows, column_indices = _expand_row_lengths(b, b.sub(b.gather(bounds, b.add(items, 1)), starts))
        results.append(splits)
        items = b.add(b.gather(starts, rows), column_indices)
    return [[b.cast(splits, first.dtype) for splits in results], b.gather(values, items)]


@importer("RaggedTensorToTensor")
def ragged_to_dense(
    b: Builder, shape: Node, values: Node, default: Node, *partitions: Node, row_partition_types: tuple[str, ...]
) -> Node:
    """A `shape` of -1, or an entry of -1, means the minimum size that holds every row."""
    kinds = list(row_partition_types)
    if len(kinds) != len(partitions) or not values.rank or default.rank >= values.rank:
        raise DiagnosticError(
            "expected one partition per row_partition_types entry and a default of lower rank than the values; got "
            f"{len(partitions)} partitions for {kinds}, default {default.type} and values {values.type}"
        )
    count = b.to_int32(partitions[0]) if kinds[:1] == ["FIRST_DIM_SIZE"] else None
    levels: list[Node] = []  # the row splits of each ragged axis
    for kind, partition in list(zip(kinds, map(b.to_int32, partitions)))[count is not None :]:
        if kind == "VALUE_ROWIDS" and count is not None:
            lengths = reduce_segments(b, SEGMENT_SUM, b.full(b.shape_of(partition), 1, I32), partition, count)
            partition = b.pad(b.emit(Cumsum(), lengths, b.ints(0)), [(1, 0)])
        elif kind != "ROW_SPLITS":
            raise DiagnosticError(f"the row partitions {kinds} are not supported")
        levels.append(partition)
        count = b.index(partition, 0, -1)
    if not levels:
        raise DiagnosticError(f"at least 1 ragged row partition is required; got row_partition_types {kinds}")

    def resolve_dim(axis: int, min_dim: Node) -> Node:
        requested_dim = b.to_int32(b.index(shape, 0, axis) if shape.rank else shape)
        if requested_dim.scalar is not None:
            return min_dim if requested_dim.scalar < 0 else requested_dim
        return b.select(b.binary(LESS, requested_dim, 0), min_dim, requested_dim)

    # `items` holds the row or value index of each output element, and is undefined where `present` is false.
    rows = b.sub(b.to_scalar(b.get_dim(levels[0], 0)), 1)
    items = b.arange(resolve_dim(0, rows))
    present = b.emit(LESS, items, rows)
    for axis, splits in enumerate(levels, 1):
        lengths = b.pad(b.sub(b.narrow(splits, 0, 1), b.narrow(splits, 0, None, -1)), [(0, 1)])
        items, steps = (
            b.expand_dims(b.select(present, items, 0), -1),
            b.arange(resolve_dim(axis, b.reduce(REDUCE_MAX, lengths, [0]))),
        )
        present = b.emit(LOGICAL_AND, b.expand_dims(present, -1), b.emit(GREATER, b.gather(lengths, items), steps))
        items = b.add(b.gather(splits, items), steps)
    for axis in range(1, values.rank):
        requested_dim = resolve_dim(len(levels) + axis, b.to_scalar(b.get_dim(values, axis)))
        if requested_dim is not b.to_scalar(b.get_dim(values, axis)):
            raise DiagnosticError(f"shape must not resize the inner axes of values {values.type}; axis {axis} differs")
    choices = b.concat([b.broadcast_to(default, [1, *b.get_dims(values)[1:]]), values])
    return b.gather(choices, b.select(present, b.add(items, 1), 0))


def _compute_element_indices(b: Builder, splits: Node) -> tuple[Node, ...]:
    splits = b.cast_lengths(splits)
    return _expand_row_lengths(b, b.sub(b.narrow(splits, 0, 1), b.narrow(splits, 0, None, -1)))[1:]


@importer("RaggedTensorToSparse", outputs=("sparse_indices", "sparse_values", "sparse_dense_shape"))
def ragged_to_sparse(b: Builder, first: Node, second: Node, *rest: Node) -> list[Node]:
    operands = [first, second, *rest]
    levels, values = operands[:-1], operands[-1]
    if values.rank != 1:
        raise DiagnosticError(f"values must be a vector; got {values.type}")
    coordinates, sizes = [b.arange(count := b.sub(b.to_scalar(b.get_dim(first, 0)), 1))], [count]
    for splits in levels:
        rows, column_indices = _compute_element_indices(b, splits)
        coordinates = [*(b.gather(outer, rows) for outer in coordinates), column_indices]
        sizes.append(count_from_ids(b, column_indices))
    return [b.cast(b.stack(coordinates, 1), I64), values, b.cast(b.stack(sizes), I64)]


@importer("RaggedBincount")
def ragged_bincount(
    b: Builder, splits: Node, values: Node, size: Node, weights: Node, *, binary_output: bool = False
) -> Node:
    rows = b.sub(b.to_scalar(b.get_dim(splits, 0)), 1)
    return bincount(b, values, size, weights, binary_output, [rows], _compute_element_indices(b, splits)[0])
