"""Arithmetic shared by layers and operations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchconv.builder import Builder
from batchconv.decompositions.einsum import einsum
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.dims import normalize_axis
from batchconv.ir.types import BOOL, F32, F64, FLOATS, I8, I32, I64, INDEX_TYPES
from batchconv.ops import elementwise as ops
from batchconv.ops.concatenation import OneHot
from batchconv.ops.linear import L2Normalization
from batchconv.ops.reduce import MEAN, SUM
from batchconv.readers.keras.registry import flatten_structure, to_list


def to_node(b: Builder, value: Any, peer_dtype: DType | None = None) -> Node:
    """Convert `value` (a node, numbers, or a list of both) to a node.

    Python numbers become 32-bit, unless `peer_dtype`, the dtype of the other operand, is float64.
    """
    if isinstance(value, Node):
        return value
    if any(isinstance(leaf, Node) for leaf in flatten_structure(value)):
        return b.stack(promote_operands(b, *value))
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise DiagnosticError(f"the operand must be a tensor or numbers; got {value!r}")
    if peer_dtype is not None and peer_dtype == F64:
        return b.const(array, F64)
    if array.dtype.kind == "i" and np.array_equal(array, array.astype(I32)):
        return b.const(array.astype(I32))
    return b.const(array.astype(F32) if array.dtype.kind == "f" else array)


def promote_operands(b: Builder, *values: Any) -> list[Node]:
    """Convert `values` to nodes of one dtype. Python numbers take the tensors' dtype, unless their kind is wider."""
    if any(isinstance(value, Node) and value.dtype == F64 for value in values):
        return [b.cast(to_node(b, value, F64), F64) for value in values]
    nodes = [to_node(b, value) for value in values]
    if len({x.dtype for x in nodes}) == 1:
        return nodes
    if any(x.dtype in FLOATS for x in nodes):
        return [b.cast(x, F32) for x in nodes]
    dtypes = [x.dtype for x in values if isinstance(x, Node) and x.dtype != BOOL] or [x.dtype for x in nodes]
    return [b.cast(x, np.result_type(*dtypes)) for x in nodes]


def cast_to_float(b: Builder, x: Node) -> Node:
    """Cast `x` for a floating-point function. Keras 3 computes int64 in float64, and other integers in float32."""
    return b.cast(x, F64 if x.dtype in (F64, I64) else F32)


def promote_product_operands(b: Builder, *operands: Any) -> list[Node]:
    """Promote the `operands` of a product. In Keras 3, a product of only int8 operands is int32."""
    nodes = promote_operands(b, *operands)
    return [b.cast(x, I32) for x in nodes] if all(to_node(b, x).dtype == I8 for x in operands) else nodes


def resolve_axes(x: Node, axis: Any) -> list[int]:
    """Return `axis` as sorted, non-negative axes of `x`. None selects all axes."""
    if isinstance(axis, Node):
        axis = axis.require_ints("axis")
    return list(range(x.rank)) if axis is None else sorted({normalize_axis(item, x.rank) for item in to_list(axis)})


def reshape_for_broadcast(b: Builder, values: Node, x: Node, axes: Sequence[int]) -> Node:
    """Reshape `values`, which covers `axes` of `x`, to broadcast against `x`."""
    if not axes or values.shape == x.shape[axes[0] :]:
        return values
    return b.reshape(values, [b.get_dim(x, axis) if axis in axes else 1 for axis in range(axes[0], x.rank)])


def compute_moments(b: Builder, x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    """Return the mean and variance of `x` over `axes`, which are retained with length 1."""
    mean = b.reduce(MEAN, x, axes, keep_dims=True)
    return mean, b.reduce(MEAN, b.emit(ops.SQUARED_DIFFERENCE, x, mean), axes, keep_dims=True)


def normalize_moments(b: Builder, x: Node, axes: Sequence[int], epsilon: float) -> Node:
    mean, variance = compute_moments(b, x, axes)
    return b.mul(b.sub(x, mean), b.emit(ops.RSQRT, b.add(variance, epsilon)))


def normalize_l2(b: Builder, x: Node, axes: Sequence[int], epsilon: float) -> Node:
    if (
        list(axes) == [x.rank - 1]
        and epsilon == L2Normalization.epsilon
        and x.rank <= b.target.get_kernel(L2Normalization).max_rank
    ):
        return b.emit(L2Normalization(), x)
    square_sum = b.reduce(SUM, b.emit(ops.SQUARE, x), axes, keep_dims=True)
    return b.mul(x, b.emit(ops.RSQRT, b.maximum(square_sum, epsilon)))


def multiply_by_matrix(b: Builder, x: Node, matrix: Node) -> Node:
    """Multiply the last axis of `x` by `matrix`."""
    return einsum(b, "...i,io->...o", x, matrix)


def is_channels_first(data_format: str | None) -> bool:
    if data_format not in (None, "channels_last", "channels_first"):
        raise DiagnosticError(f"the data format {data_format!r} is unknown")
    return data_format == "channels_first"


def expand_mask(b: Builder, mask: Node, rank: int) -> Node:
    """Append axes to `mask`, which covers the leading axes, to broadcast against a tensor of `rank`."""
    return b.expand_dims(b.cast(mask, BOOL), *range(mask.rank, rank))


def repeat_elements(b: Builder, x: Node, count: int, axis: int) -> Node:
    """Repeat each element of `x` along `axis` `count` times consecutively."""
    if count == 1:
        return x
    return b.gather(x, b.binary(ops.FLOOR_DIV, b.arange(b.multiply_sizes([b.get_dim(x, axis), count])), count), axis)


def one_hot(b: Builder, x: Node, depth: int, axis: int = -1) -> Node:
    indices = x if x.dtype in INDEX_TYPES else b.cast(x, I32)
    return b.emit(OneHot(axis), indices, b.ints(depth), b.const(1, F32), b.const(0, F32))
