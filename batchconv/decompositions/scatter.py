"""Writing rows into a tensor. Only the rows that are addressed change, whatever the others hold."""

from batchconv.builder.array_builder import Builder, Size
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import BF16, F16, F32, I32
from batchconv.ops.elementwise import EQUAL, LESS, MAXIMUM, MINIMUM, MUL
from batchconv.ops.indexing import SparseToDense, get_index_depth
from batchconv.ops.reduce import REDUCE_MAX, SUM
from batchconv.ops.segments import SEGMENT_MAX, SEGMENT_MIN, SEGMENT_PROD, SEGMENT_SUM, UnsortedSegment

_OPS_BY_MODE = {"mul": (SEGMENT_PROD, MUL), "max": (SEGMENT_MAX, MAXIMUM), "min": (SEGMENT_MIN, MINIMUM)}


def scatter(b: Builder, mode: str, x: Node, indices: Node, updates: Node) -> Node:
    """`x` with `updates` applied at the coordinates in the last axis of `indices`.

    `mode` is "update", in which the last of equal coordinates wins, "add", "sub", "mul", "min" or "max".
    """
    depth = get_index_depth(indices, x.rank)
    if updates.rank != indices.rank - 1 + x.rank - depth:
        raise DiagnosticError(f"updates {updates.type} do not fit indices {indices.type} and operand {x.type}")
    if mode in ("add", "sub"):
        return (b.add if mode == "add" else b.sub)(x, b.scatter_nd(indices, updates, b.shape_of(x)))
    positions = b.flatten(flatten_coordinates(b, indices, b.get_dims(x)[:depth]))
    rows, updates = b.flatten(x, depth), b.flatten(updates, indices.rank - 1)
    count = b.get_dim(rows, 0)
    if mode == "update":
        # Each row is gathered from its last update, which is concatenated after `rows`, or else from `rows`.
        sources = b.maximum(find_last_updates(b, positions, count, first=count), b.arange(count))
        return b.reshape(b.gather(b.concat([rows, updates]), sources), b.shape_of(x))
    segment, combine = _OPS_BY_MODE[mode]
    combined = reduce_segments(b, segment, updates, positions, count)
    untouched = b.binary(EQUAL, combined, segment.get_identity(x.dtype))  # which is finite, and would clamp an infinity
    return b.reshape(b.select(untouched, rows, b.emit(combine, rows, combined)), b.shape_of(x))


def flatten_coordinates(b: Builder, coordinates: Node, shape: list[Size]) -> Node:
    """Return the flat indices, in a tensor of `shape`, of the last axis of `coordinates`."""
    coordinates = b.to_int32(coordinates)
    if len(shape) == 1:
        return b.squeeze(coordinates, -1)
    strides = [b.multiply_sizes(shape[axis + 1 :]) for axis in range(len(shape))]
    return b.reduce(SUM, b.mul(coordinates, b.to_vector(strides)), [coordinates.rank - 1])


def find_last_updates(b: Builder, positions: Node, count: Size, first: Size = 0) -> Node:
    """Return, for each index below `count`, `first` plus its last occurrence in `positions`, or 0 if it has none."""
    update_indices = b.add(b.arange(b.get_dim(positions, 0)), b.to_scalar(first))
    return b.emit(SparseToDense(), b.expand_dims(positions, 1), b.to_vector([count]), update_indices, b.ints(0))


def reduce_segments(b: Builder, op: UnsortedSegment, x: Node, ids: Node, count: Size) -> Node:
    """Empty segments hold the identity of the dtype of `x`, even where the kernel computes in a wider one."""
    narrow = x.dtype.itemsize < 4 and op in (SEGMENT_MAX, SEGMENT_MIN)
    wide = b.cast(x, F32 if x.dtype in (F16, BF16) else I32) if narrow else x
    result = b.emit(op, wide, b.to_int32(ids), b.to_int32(b.to_scalar(count)))
    if narrow:
        result = b.binary(MAXIMUM if op == SEGMENT_MAX else MINIMUM, result, float(op.get_identity(x.dtype)))
    return b.cast(result, x.dtype)


def count_from_ids(b: Builder, ids: Node) -> Node:
    """One more than the largest id, and zero if there is none."""
    return b.add(b.maximum(b.reduce(REDUCE_MAX, b.to_int32(ids), [0]), -1), 1)


def bincount(
    b: Builder, values: Node, size: Node, weights: Node, binary: bool, rows: list[Size], row_indices: Node
) -> Node:
    """Count `values` in `size` bins. `rows` is empty, or holds the number of separately counted rows.

    Values beyond the last bin are dropped, and empty `weights` mean ones.
    """
    values, bins = b.to_int32(values), b.to_int32(size)
    if binary or 0 in weights.shape:
        weights = b.full(b.shape_of(values), 1, weights.dtype)
    ids = b.select(b.emit(LESS, values, bins), b.add(values, b.mul(row_indices, bins)) if rows else values, -1)
    counts = reduce_segments(b, SEGMENT_SUM, b.flatten(weights), b.flatten(ids), b.multiply_sizes([*rows, bins]))
    return b.reshape(b.minimum(counts, 1) if binary else counts, [*rows, bins])
