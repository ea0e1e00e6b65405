"""Sparse tensors, represented as dense tensors of coordinates and values."""

import itertools

import numpy as np

from batchconv.builder import Builder
from batchconv.decompositions.scatter import bincount, find_last_updates, flatten_coordinates, reduce_segments, scatter
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.dims import normalize_axis
from batchconv.ops.common import require_rank
from batchconv.ops.elementwise import ADD, DIV, EQUAL, FLOOR_DIV, MUL, NEG, Binary
from batchconv.ops.indexing import SparseToDense, Where
from batchconv.ops.reduce import REDUCE_ALL, REDUCE_PROD, SUM, TopK
from batchconv.ops.segments import SEGMENT_SUM
from batchconv.readers.tensorflow.importers.shapes import unravel_index
from batchconv.readers.tensorflow.registry import importer


@importer("SparseToDense")
def sparse_to_dense(b: Builder, indices: Node, shape: Node, values: Node, default: Node) -> Node:
    shape, indices = b.to_int32(shape), indices if indices.rank == 2 else b.reshape(indices, [-1, 1])
    sizes = b.unpack_sizes(shape, "shape")
    kernel = b.target.get_kernel(SparseToDense)
    if values.dtype in kernel.dtypes and 0 < len(sizes) <= kernel.max_rank:
        return b.emit(SparseToDense(), indices, shape, values, default)
    sources = find_last_updates(b, flatten_coordinates(b, indices, sizes), b.multiply_sizes(sizes), first=1)
    choices = b.concat([b.flatten(default), b.broadcast_to(values, [b.get_dim(indices, 0)])])
    return b.reshape(b.gather(choices, sources), shape)


@importer("SparseTensorDenseMatMul")
def sparse_matmul(
    b: Builder, indices: Node, values: Node, shape: Node, y: Node, *, adjoint_a: bool = False, adjoint_b: bool = False
) -> Node:
    require_rank(y, 2, "dense operand")
    rows, columns = b.index(indices, 1, int(adjoint_a)), b.index(indices, 1, int(not adjoint_a))
    products = b.mul(b.gather(b.transpose(y, (1, 0)) if adjoint_b else y, columns), b.expand_dims(values, 1))
    return reduce_segments(b, SEGMENT_SUM, products, rows, b.index(shape, 0, int(adjoint_a)))


def _compute_flat_indices(b: Builder, indices: Node, shape: Node) -> Node:
    """Return the flat index of each row of `indices`, in int64 because the dense size can exceed int32."""
    positions = b.index(indices, 1, 0)
    for axis in range(1, len(shape.get_elements("shape"))):
        positions = b.add(b.mul(positions, b.index(shape, 0, axis)), b.index(indices, 1, axis))
    return positions


def _sort_by_keys(b: Builder, keys: Node, *columns: Node) -> list[Node]:
    """Stably sort `columns` by `keys`."""
    order = b.emit_results(TopK(), b.emit(NEG, keys), b.to_scalar(b.get_dim(keys, 0)))[1]
    return [b.gather(column, order) for column in columns]


@importer("SparseReorder", outputs=("output_indices", "output_values"))
def sparse_reorder(b: Builder, indices: Node, values: Node, shape: Node) -> list[Node]:
    return _sort_by_keys(b, _compute_flat_indices(b, indices, shape), indices, values)


@importer("SparseConcat", outputs=("output_indices", "output_values", "output_shape"))
def sparse_concat(b: Builder, *operands: Node, concat_dim: int) -> list[Node]:
    count = len(operands) // 3
    indices, values, shapes = operands[:count], operands[count : 2 * count], operands[2 * count :]
    rank = len(shapes[0].get_elements("shape"))
    axis_mask = b.const(np.arange(rank) == normalize_axis(concat_dim, rank))
    ends = list(itertools.accumulate(shapes, b.add))
    shifted_indices = [b.add(part, b.select(axis_mask, end, 0)) for part, end in zip(indices[1:], ends)]
    shape = b.select(axis_mask, ends[-1], shapes[0])
    return [*sparse_reorder(b, b.concat([indices[0], *shifted_indices]), b.concat(values), shape), shape]


@importer("SparseSlice", outputs=("output_indices", "output_values", "output_shape"))
def sparse_slice(b: Builder, indices: Node, values: Node, shape: Node, start: Node, size: Node) -> list[Node]:
    shifted_indices = b.sub(indices, start)
    retained_entries = b.flatten(
        b.emit(Where(), b.reduce(REDUCE_ALL, b.is_in_range(shifted_indices, 0, b.sub(size, 1)), [1]))
    )
    return [
        b.gather(shifted_indices, retained_entries),
        b.gather(values, retained_entries),
        b.clamp(b.sub(shape, start), 0, size),
    ]


@importer("SparseTensorDenseAdd")
def sparse_add(b: Builder, indices: Node, values: Node, shape: Node, y: Node) -> Node:
    return scatter(b, "add", y, _reshape_indices(b, indices, y.rank), values)


def _reshape_indices(b: Builder, indices: Node, rank: int) -> Node:
    """Return `indices` with the static shape [n, `rank`]."""
    return indices if indices.shape[1:] == (rank,) else b.reshape(indices, [b.get_dim(indices, 0), rank])


def _register_elementwise(name: str, op: Binary) -> None:
    @importer(name)
    def with_dense(b: Builder, indices: Node, values: Node, shape: Node, y: Node) -> Node:
        if y.rank:
            dense_indices = b.narrow(_reshape_indices(b, indices, len(shape.get_elements("shape"))), 1, -y.rank)
            # the clamp broadcasts axes of length 1
            y = b.gather_nd(y, b.minimum(b.cast_lengths(dense_indices), b.sub(b.shape_of(y), 1)))
        return b.emit(op, values, y)


_register_elementwise("SparseDenseCwiseAdd", ADD)
_register_elementwise("SparseDenseCwiseMul", MUL)
_register_elementwise("SparseDenseCwiseDiv", DIV)


@importer("SparseReduceSum")
def sparse_sum(b: Builder, indices: Node, values: Node, shape: Node, axes: Node, *, keep_dims: bool = False) -> Node:
    sizes = b.unpack_sizes(shape, "shape")
    summed = {normalize_axis(axis, len(sizes)) for axis in axes.require_ints("axes")}
    retained_axes = [axis for axis in range(len(sizes)) if axis not in summed]
    if retained_axes:
        total = b.scatter_nd(
            b.gather(b.cast_lengths(indices), retained_axes, 1), values, [sizes[axis] for axis in retained_axes]
        )
    else:
        total = b.reduce(SUM, values, [0])
    return b.expand_dims(total, *summed) if keep_dims else total


@importer("SparseBincount")
def sparse_bincount(
    b: Builder, indices: Node, values: Node, shape: Node, size: Node, weights: Node, *, binary_output: bool = False
) -> Node:
    *rows, _ = b.unpack_sizes(shape, "shape")
    if len(rows) > 1:
        raise DiagnosticError(f"the sparse input must have at most 2 dimensions; got {len(rows) + 1}")
    return bincount(b, values, size, weights, binary_output, rows, b.cast_lengths(b.index(indices, 1, 0)))


@importer("SparseReshape", outputs=("output_indices", "output_shape"))
def sparse_reshape(b: Builder, indices: Node, shape: Node, new_shape: Node) -> list[Node]:
    specified_size = b.maximum(b.emit(NEG, b.reduce(REDUCE_PROD, new_shape, [0])), 1)
    inferred_dim = b.emit(FLOOR_DIV, b.reduce(REDUCE_PROD, shape, [0]), specified_size)
    new_shape = b.select(b.binary(EQUAL, new_shape, -1), inferred_dim, new_shape)
    return [
        b.transpose(unravel_index(b, _compute_flat_indices(b, indices, shape), b.maximum(new_shape, 1)), (1, 0)),
        new_shape,
    ]


@importer("SparseFillEmptyRows", outputs=("output_indices", "output_values", "empty_row_indicator"))
def fill_empty_rows(b: Builder, indices: Node, values: Node, shape: Node, default: Node) -> list[Node]:
    """Add an entry at the start of each empty row, then stably sort the entries by row."""
    rows = b.to_int32(b.index(indices, 1, 0))
    empty = b.binary(EQUAL, find_last_updates(b, rows, b.to_int32(b.index(shape, 0, 0)), first=1), 0)
    added = b.emit(Where(), empty)
    indices = b.concat([indices, b.pad(added, [(0, 0), (0, len(shape.get_elements("shape")) - 1)])])
    values = b.concat([values, b.broadcast_to(default, [b.get_dim(added, 0)])])
    return [*_sort_by_keys(b, b.concat([rows, b.to_int32(b.flatten(added))]), indices, values), empty]
