"""Ops that read or write at coordinates, or that find them."""

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node, Op, SymbolicDim, TensorType, frozen_op
from batchconv.ir.dims import are_compatible
from batchconv.ir.options_table import OptionsTable, TypeCode
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import I32, I64
from batchconv.ops.common import (
    as_length,
    check_indices,
    require_dtype,
    require_rank,
    require_same_dtype,
    to_host,
    to_ints,
)
from gpu_kernels import Array, ArrayModule


def get_index_depth(indices: Node, rank: int) -> int:
    """Return the number of leading axes, at most `rank`, that each row of `indices` addresses."""
    if not indices.rank or not isinstance(depth := indices.shape[-1], int) or depth > rank:
        raise DiagnosticError(
            f"the last axis of indices must have a known length of at most {rank}; got {indices.type}"
        )
    return depth


def _split_coordinates(xp: ArrayModule, indices: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    columns = tuple(xp.moveaxis(indices, -1, 0))
    for column, length in zip(columns, shape):
        check_indices(column, length)
    return columns


@frozen_op
class GatherNd(Op):
    name = "GATHER_ND"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    moves_data = True

    def infer(self, x: Node, indices: Node) -> TensorType:
        require_dtype(indices, [I32, I64], "indices")
        return x.type.replace_shape((*indices.shape[:-1], *x.shape[get_index_depth(indices, x.rank) :]))

    def evaluate(self, xp: ArrayModule, x: Array, indices: Array) -> Array:
        if not indices.shape[-1]:
            return xp.broadcast_to(x, (*indices.shape[:-1], *x.shape))
        return x[(*_split_coordinates(xp, indices, x.shape), ...)]


@frozen_op
class ScatterNd(Op):
    """Adds the updates into zeros. The runtime needs updates of at least one dimension."""

    name = "SCATTER_ND"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    is_linear = True
    data_operands = slice(1, 2)

    def infer(self, indices: Node, updates: Node, shape: Node) -> TensorType:
        require_dtype(indices, [I32], "indices")
        require_dtype(shape, [I32], "shape")
        dims = tuple(map(as_length, shape.get_elements("shape")))
        if not are_compatible(updates.shape, (*indices.shape[:-1], *dims[get_index_depth(indices, len(dims)) :])):
            raise DiagnosticError(f"updates {updates.type} do not fit indices {indices.type} and shape {list(dims)}")
        return TensorType(updates.dtype, dims)

    def evaluate(self, xp: ArrayModule, indices: Array, updates: Array, shape: Array) -> Array:
        result = np.zeros(to_ints(shape), updates.dtype)
        if updates.shape != (*indices.shape[:-1], *result.shape[indices.shape[-1] :]):
            raise ValueError(f"updates of shape {updates.shape} do not fit indices of shape {indices.shape}")
        np.add.at(result, _split_coordinates(np, to_host(indices), result.shape), to_host(updates))
        return result


@frozen_op
class SparseToDense(Op):
    """Writes values at full coordinates; for duplicates, the last one applies. The runtime checks no bounds."""

    name = "SPARSE_TO_DENSE"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    is_linear = True
    options_table = OptionsTable("SparseToDenseOptions", constants={"validateIndices": False})
    data_operands = slice(2, 4)

    def infer(self, indices: Node, shape: Node, values: Node, default: Node) -> TensorType:
        require_dtype(indices, [I32, I64], "indices")
        require_rank(indices, 2, "indices")
        return TensorType(require_same_dtype(values, default), tuple(map(as_length, shape.get_elements("shape"))))

    def evaluate(self, xp: ArrayModule, indices: Array, shape: Array, values: Array, default: Array) -> Array:
        result = np.full(to_ints(shape), default.item(), values.dtype)
        if indices.shape[1] != result.ndim or values.shape not in ((), indices.shape[:1]):
            raise ValueError(f"values of shape {values.shape} do not fit indices of shape {indices.shape}")
        result[_split_coordinates(np, to_host(indices), result.shape)] = to_host(values)
        return result


@frozen_op
class Where(Op):
    """The coordinates of the elements that are not zero, one row for each."""

    name = "WHERE"
    filters_elements = True
    scale_constraint = ScaleConstraint.UNQUANTIZED
    discontinuous = True

    def infer(self, x: Node) -> TensorType:
        if not x.rank:
            raise DiagnosticError(f"operand cannot be a scalar; got {x.type}")
        return TensorType(I64, (SymbolicDim.create(), x.rank))

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return xp.argwhere(x)


@frozen_op
class Unique(Op):
    """The distinct values of a vector in order of first occurrence, and the index of each element among them."""

    index_dtype: DType = I32
    name = "UNIQUE"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    options_table = OptionsTable("UniqueOptions", index_dtype=TypeCode("idxOutType"))
    discontinuous = True

    def infer(self, x: Node) -> TensorType:
        require_rank(x, 1, "operand")
        return TensorType.from_results(
            x.type.replace_shape((SymbolicDim.create(),)), TensorType(self.index_dtype, x.shape)
        )

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        values, first, inverse = xp.unique(x, return_index=True, return_inverse=True)
        order = xp.argsort(first)
        return values[order], xp.argsort(order)[inverse].astype(self.index_dtype)


@frozen_op
class DynamicUpdateSlice(Op):
    """`x` with `update` written at `start`, which is first clamped so that the update is in bounds."""

    name = "DYNAMIC_UPDATE_SLICE"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    data_operands = slice(0, 2)
    moves_data = True

    def infer(self, x: Node, update: Node, start: Node) -> TensorType:
        require_same_dtype(x, update)
        require_rank(update, x.rank, "update")
        require_dtype(start, [I32, I64], "start")
        if any(isinstance(m, int) and isinstance(n, int) and m > n for m, n in zip(update.shape, x.shape)):
            raise DiagnosticError(f"the update {update.type} is larger than {x.type}")
        return x.type

    def evaluate(self, xp: ArrayModule, x: Array, update: Array, start: Array) -> Array:
        starts = [
            max(0, min(offset, n - m)) for offset, n, m in zip(to_ints(start), x.shape, update.shape, strict=True)
        ]
        result = x.copy()
        result[tuple(slice(offset, offset + length) for offset, length in zip(starts, update.shape))] = update
        return result
