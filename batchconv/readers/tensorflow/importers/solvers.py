"""Inverses, determinants and factorizations of small matrices, with the elimination unrolled over columns."""

import functools
import math

import numpy as np

from batchconv.builder import Builder
from batchconv.decompositions.assertions import assert_true
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import FLOATS, I32
from batchconv.ops.elementwise import ABS, EQUAL, GREATER, LESS_EQUAL, LOG, LOGICAL_AND, RSQRT, SIGN
from batchconv.ops.linear import BatchMatMul
from batchconv.ops.reduce import REDUCE_ALL, REDUCE_ANY, ArgMax
from batchconv.readers.tensorflow.registry import importer

_MAX_MATRIX_SIZE = 64


def _get_matrix_size(x: Node) -> int:
    if x.rank < 2 or x.dtype not in FLOATS or not isinstance(size := x.shape[-1], int) or x.shape[-2] != size:
        raise DiagnosticError(f"the input must be square float matrices of static size; got {x.type}")
    if not 0 < size <= _MAX_MATRIX_SIZE:
        raise DiagnosticError(f"the input matrices must have from 1 to {_MAX_MATRIX_SIZE} rows; got {x.type}")
    return size


def _slice_row(b: Builder, x: Node, index: int) -> Node:
    return b.narrow(x, -2, index, index + 1)


def _slice_column(b: Builder, x: Node, index: int) -> Node:
    return b.narrow(x, -1, index, index + 1)


def _eliminate(b: Builder, x: Node, size: int) -> tuple[Node, list[Node]]:
    """Run Gauss-Jordan elimination with partial pivoting.

    Return the reduced matrices and their determinants' factors.
    """
    row_indices = np.arange(size, dtype=I32)[:, None]
    factors = []
    for step in range(size):
        magnitudes = b.select(b.const(row_indices >= step), b.emit(ABS, _slice_column(b, x, step)), -1)
        pivot_index = b.emit(ArgMax(I32), magnitudes, b.ints(x.rank - 2))
        pivot_row = b.gather(x, pivot_index, -2, batch_dims=x.rank - 2)
        pivot_index = b.expand_dims(pivot_index, -1)
        x = b.select(b.emit(EQUAL, b.const(row_indices), pivot_index), _slice_row(b, x, step), x)
        pivot = _slice_column(b, pivot_row, step)
        divisor = b.select(b.binary(EQUAL, pivot, 0), 1, pivot)
        # The multipliers are rounded as in TensorFlow's LU decomposition, so that the same pivots are exactly zero.
        eliminated = b.sub(x, b.mul(b.div(_slice_column(b, x, step), divisor), pivot_row))
        x = b.select(b.const(row_indices == step), b.div(pivot_row, divisor), eliminated)
        factors.append(b.squeeze(b.select(b.binary(EQUAL, pivot_index, step), pivot, b.mul(pivot, -1)), -1, -2))
    return x, factors


@importer("MatrixSolve", "BatchMatrixSolve")
def solve(b: Builder, x: Node, targets: Node, *, adjoint: bool = False) -> Node:
    """Fail at run time for a singular matrix, as TensorFlow does."""
    size = _get_matrix_size(x)
    augmented = b.concat([b.move_axis(x, -1, -2) if adjoint else x, targets], -1)
    reduced, pivots = _eliminate(b, augmented, size)
    nonzero = b.binary(GREATER, b.emit(ABS, b.stack(pivots, -1)), 0)
    invertible = b.expand_dims(b.reduce(REDUCE_ALL, nonzero, [-1], keep_dims=True), -1)
    return assert_true(b, b.narrow(reduced, -1, size), invertible, f"the constant matrix {x.type} is not invertible")


@importer("MatrixInverse", "BatchMatrixInverse")
def inverse(b: Builder, x: Node, *, adjoint: bool = False) -> Node:
    return solve(
        b, x, b.broadcast_to(b.const(np.eye(_get_matrix_size(x), dtype=x.dtype)), b.shape_of(x)), adjoint=adjoint
    )


@importer("MatrixDeterminant", "BatchMatrixDeterminant")
def determinant(b: Builder, x: Node) -> Node:
    return functools.reduce(b.mul, _eliminate(b, x, _get_matrix_size(x))[1])


@importer("LogMatrixDeterminant", outputs=("sign", "log_abs_determinant"))
def log_determinant(b: Builder, x: Node) -> list[Node]:
    factors = _eliminate(b, x, _get_matrix_size(x))[1]
    sign = functools.reduce(b.mul, (b.emit(SIGN, factor) for factor in factors))
    return [sign, functools.reduce(b.add, (b.emit(LOG, b.emit(ABS, factor)) for factor in factors))]


@importer("MatrixTriangularSolve")
def triangular_solve(b: Builder, x: Node, targets: Node, *, lower: bool = True, adjoint: bool = False) -> Node:
    """Solve by forward or back substitution, without reading the other triangle of `x`."""
    size, x = _get_matrix_size(x), b.move_axis(x, -1, -2) if adjoint else x
    forward, solved = lower != adjoint, list[Node]()
    for step in range(size) if forward else reversed(range(size)):
        row, residual = _slice_row(b, x, step), _slice_row(b, targets, step)
        if solved:
            weights = b.narrow(row, -1, None, step) if forward else b.narrow(row, -1, step + 1)
            residual = b.sub(residual, b.emit(BatchMatMul(), weights, b.concat(solved, -2)))
        solved.insert(len(solved) if forward else 0, b.div(residual, _slice_column(b, row, step)))
    return b.concat(solved, -2)


@importer("Cholesky", "BatchCholesky")
def cholesky(b: Builder, x: Node) -> Node:
    """Read only the lower triangle of `x`. As in TensorFlow, the result is NaN if `x` is not positive definite."""
    size, columns, pivots = _get_matrix_size(x), [], []
    for step in range(size):
        column = _slice_column(b, x, step)
        pivots.append(_slice_row(b, column, step))
        scaled = b.mul(column, b.emit(RSQRT, pivots[-1]))
        columns.append(b.select(b.const(np.arange(size)[:, None] >= step), scaled, 0))
        x = b.sub(x, b.mul(columns[-1], b.move_axis(columns[-1], -1, -2)))
    indefinite = b.reduce(REDUCE_ANY, b.binary(LESS_EQUAL, b.concat(pivots, -1), 0), [-1], keep_dims=True)
    undefined = b.emit(LOGICAL_AND, indefinite, b.const(np.tri(size, dtype=bool)))
    return b.select(undefined, math.nan, b.concat(columns, -1))
