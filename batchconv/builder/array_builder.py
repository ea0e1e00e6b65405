"""The builder for importers and rewrite rules: `emit`, and shorthands for common ops."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from batchconv.builder.emitter import Emitter
from batchconv.builder.integer_bounds import is_in_int32_range
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node, SymbolicDim
from batchconv.ir.dims import is_static, normalize_axis
from batchconv.ir.types import I32, I64, INDEX_TYPES, STRING
from batchconv.ops.common import require_ranked
from batchconv.ops.concatenation import Concat, Pack, Pad, PadWith
from batchconv.ops.elementwise import (
    ADD,
    DIV,
    EQUAL,
    GREATER_EQUAL,
    LESS_EQUAL,
    LOGICAL_AND,
    MAXIMUM,
    MINIMUM,
    MUL,
    SUB,
    Binary,
    Cast,
    Select,
)
from batchconv.ops.indexing import GatherNd, ScatterNd
from batchconv.ops.reduce import Reduce
from batchconv.ops.sequence import Reverse
from batchconv.ops.shape import BroadcastTo, ExpandDims, Fill, Range, Reshape, ShapeOf, Squeeze, Transpose
from batchconv.ops.slicing import Gather, Slice, StridedSlice

type Operand = Node | float  # a number takes the dtype of the other operand
type Size = Node | int  # an int32 scalar, where the number is known only at run time

_RESHAPE, _TRANSPOSE = Reshape(), Transpose()


class Builder(Emitter):
    def binary(self, op: Binary, x: Operand, y: Operand) -> Node:
        if isinstance(x, Node):
            return self.emit(op, x, y if isinstance(y, Node) else self.const(y, x.dtype))
        assert isinstance(y, Node)
        return self.emit(op, self.const(x, y.dtype), y)

    def add(self, x: Operand, y: Operand) -> Node:
        return self.binary(ADD, x, y)

    def sub(self, x: Operand, y: Operand) -> Node:
        return self.binary(SUB, x, y)

    def mul(self, x: Operand, y: Operand) -> Node:
        return self.binary(MUL, x, y)

    def div(self, x: Operand, y: Operand) -> Node:
        return self.binary(DIV, x, y)

    def maximum(self, x: Operand, y: Operand) -> Node:
        return self.binary(MAXIMUM, x, y)

    def minimum(self, x: Operand, y: Operand) -> Node:
        return self.binary(MINIMUM, x, y)

    def clamp(self, x: Node, low: Operand, high: Operand) -> Node:
        """Clamp `x` to [`low`, `high`]. If `low` > `high`, the result is `low`, as in TensorFlow."""
        return self.maximum(self.minimum(x, high), low)

    def is_in_range(self, x: Node, low: Operand, high: Operand) -> Node:
        return self.emit(LOGICAL_AND, self.binary(GREATER_EQUAL, x, low), self.binary(LESS_EQUAL, x, high))

    def select(self, condition: Node, x: Operand, y: Operand) -> Node:
        dtype = next(operand.dtype for operand in (x, y) if isinstance(operand, Node))
        choices = [v if isinstance(v, Node) else self.const(v, dtype) for v in (x, y)]
        result = self.emit(Select(), condition, *choices)
        if result.type.ranked:
            return result
        # The kernel gives a single-element result the rank that the file declares, which here is 0.
        return self.reshape(result, self.shape_of(self.emit(LOGICAL_AND, condition, self.emit(EQUAL, *choices))))

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype == dtype else self.emit(Cast(dtype), x)

    def to_int32(self, x: Node) -> Node:
        """Convert a shape, axis or bound to int32. Values saturate, as an unbounded slice end of 2**63 - 1 requires."""
        if x.dtype == I32:
            return x
        if x.dtype.kind not in "iu":
            raise DiagnosticError(f"a shape or an axis needs integers; got {x.type}")
        if x.dtype in INDEX_TYPES and (value := x.value) is not None:
            return self.const(np.clip(value, -(2**31), 2**31 - 1).astype(I32))
        if x.dtype == I64 and not is_in_int32_range(x):
            x = self.clamp(x, -(2**31), 2**31 - 1)
        return self.cast(x, I32)

    def cast_lengths(self, x: Node) -> Node:
        """Like `to_int32`, but without a run-time clamp, for sizes, counts and axes, which must fit int32 anyway."""
        return self.cast(x, I32) if x.dtype == I64 and not x.is_constant else self.to_int32(x)

    def reduce(self, op: Reduce, x: Node, axes: Sequence[int], keep_dims: bool = False) -> Node:
        return self.emit(replace(op, keep_dims=True) if keep_dims else op, x, self.ints(axes))

    def shape_of(self, x: Node) -> Node:
        return self.ints(x.shape) if x.type.ranked and is_static(x.shape) else self.emit(ShapeOf(), x)

    def get_dim(self, x: Node, axis: int) -> Size:
        if not x.type.ranked:
            return self.index(self.shape_of(x), 0, axis)
        length = x.shape[axis]
        return length if isinstance(length, int) else self.index(self.shape_of(x), 0, axis % x.rank)

    def get_dims(self, x: Node) -> list[Size]:
        require_ranked(x)
        return [self.get_dim(x, axis) for axis in range(x.rank)]

    def unpack_sizes(self, vector: Node, role: str) -> list[Size]:
        """Return the elements of the static-length integer `vector`: integers where known, otherwise nodes."""
        elements = enumerate(vector.get_elements(role))
        return [n if isinstance(n, int) else self.index(self.to_int32(vector), 0, axis) for axis, n in elements]

    def multiply_sizes(self, sizes: Sequence[Size]) -> Size:
        total: Size = 1
        for size in sizes:
            if isinstance(total, int) and isinstance(size, int):
                total *= size
            else:
                total = size if total == 1 else total if size == 1 else self.mul(total, size)
        return total

    def to_scalar(self, size: Size) -> Node:
        return size if isinstance(size, Node) else self.ints(size)

    def to_vector(self, sizes: Sequence[Size] | Node) -> Node:
        """Return `sizes` as an int32 vector."""
        if isinstance(sizes, Node):
            return self.cast_lengths(sizes)
        numbers = [size for size in sizes if isinstance(size, int)]
        return (
            self.ints(numbers) if len(numbers) == len(sizes) else self.stack([self.to_scalar(size) for size in sizes])
        )

    def reshape(self, x: Node, shape: Sequence[Size] | Node) -> Node:
        return self.emit(_RESHAPE, x, self.to_vector(shape))

    def flatten(self, x: Node, axes: int | None = None) -> Node:
        """Merge the first `axes` axes of `x` into one, or all axes if `axes` is None."""
        if axes is None:
            return self.reshape(x, [-1])
        sizes = self.get_dims(x)
        return x if axes == 1 else self.reshape(x, [self.multiply_sizes(sizes[:axes]), *sizes[axes:]])

    def expand_dims(self, x: Node, *axes: int) -> Node:
        """Insert axes of length 1. `axes` are indices in the result's shape."""
        for axis in sorted(normalize_axis(axis, x.rank + len(axes)) for axis in axes):
            x = self.emit(ExpandDims(), x, self.ints(axis))
        return x

    def squeeze(self, x: Node, *axes: int) -> Node:
        return self.emit(Squeeze(tuple(sorted({normalize_axis(axis, x.rank) for axis in axes}))), x) if axes else x

    def transpose(self, x: Node, permutation: Sequence[int]) -> Node:
        return self.emit(_TRANSPOSE, x, self.ints(permutation))

    def move_axis(self, x: Node, source: int, destination: int) -> Node:
        order = list(range(x.rank))
        order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
        return x if order == sorted(order) else self.transpose(x, order)

    def apply_channels_last(self, x: Node, channels_first: bool, compute: Callable[[Node], Node]) -> Node:
        """Apply a channels-last computation to a tensor of either layout."""
        return self.move_axis(compute(self.move_axis(x, 1, -1)), -1, 1) if channels_first else compute(x)

    def broadcast_to(self, x: Node, shape: Sequence[Size] | Node) -> Node:
        return self.emit(BroadcastTo(), x, self.to_vector(shape))

    def broadcast_together(self, x: Node, y: Node) -> tuple[Node, Node]:
        if x.shape == y.shape:
            return x, y
        shape = self.shape_of(self.add(x, y))
        return self.broadcast_to(x, shape), self.broadcast_to(y, shape)

    def full(self, shape: Sequence[Size] | Node, value: float, dtype: DType) -> Node:
        return self.emit(Fill(), self.to_vector(shape), self.const(b"" if dtype == STRING else value, dtype))

    def create_zero_bias(self, weights: Node, axis: int) -> Node:
        if isinstance(channels := weights.shape[axis], SymbolicDim):
            return self.full([self.get_dim(weights, axis)], 0, weights.dtype)
        return self.const(np.zeros(channels, weights.dtype))

    def concat(self, parts: Sequence[Node], axis: int = 0) -> Node:
        return parts[0] if len(parts) == 1 else self.emit(Concat(normalize_axis(axis, parts[0].rank)), *parts)

    def stack(self, parts: Sequence[Node], axis: int = 0) -> Node:
        return self.emit(Pack(len(parts), normalize_axis(axis, parts[0].rank + 1)), *parts)

    def pad(self, x: Node, paddings: Sequence[Sequence[Size]], value: float = 0) -> Node:
        amounts = self.reshape(self.to_vector([amount for pair in paddings for amount in pair]), [x.rank, 2])
        return self.emit(PadWith(), x, amounts, self.const(value, x.dtype)) if value else self.emit(Pad(), x, amounts)

    def gather(self, x: Node, indices: Node | Sequence[int], axis: int = 0, batch_dims: int = 0) -> Node:
        indices = indices if isinstance(indices, Node) else self.ints(indices)
        return self.emit(Gather(normalize_axis(axis, x.rank), batch_dims), x, indices)

    def gather_nd(self, x: Node, indices: Node) -> Node:
        return self.emit(GatherNd(), x, indices if indices.dtype in INDEX_TYPES else self.cast(indices, I32))

    def scatter_nd(self, indices: Node, updates: Node, shape: Sequence[Size] | Node) -> Node:
        """Sum `updates` at `indices` into a zero tensor of `shape`."""
        if indices.rank == 1:
            indices, updates = self.expand_dims(indices, 0), self.expand_dims(updates, 0)
        return self.emit(ScatterNd(), self.to_int32(indices), updates, self.to_vector(shape))

    def reverse(self, x: Node, *axes: int) -> Node:
        """Reverse `axes`, with one op for each contiguous run of axes, as the runtime requires."""
        ordered = sorted({normalize_axis(axis, x.rank) for axis in axes})
        for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
            x = self.emit(Reverse(), x, self.ints([axis for _, axis in run]))
        return x

    def arange(self, length: Size) -> Node:
        """Return the int32 vector 0, 1, ..., `length` - 1."""
        return self.emit(Range(), self.ints(0), self.to_scalar(length), self.ints(1))

    def compute_flat_indices(self, x: Node) -> Node:
        """Return the flat index of each element of `x`, in the shape of `x`."""
        return self.reshape(self.arange(self.multiply_sizes(self.get_dims(x))), self.shape_of(x))

    def slice(self, x: Node, begin: Sequence[Size] | Node, size: Sequence[Size] | Node) -> Node:
        return self.emit(Slice(), x, self.to_vector(begin), self.to_vector(size))

    def narrow(self, x: Node, axis: int, start: Size | None = None, stop: Size | None = None, step: int = 1) -> Node:
        """`x[start:stop:step]` along one axis."""
        return self._slice_axis(x, axis, start, stop, step, shrink=False)

    def index(self, x: Node, axis: int, position: int) -> Node:
        """Return `x[position]` along `axis`, which is removed."""
        return self._slice_axis(x, axis, position, position + 1, 1, shrink=True)

    def _slice_axis(self, x: Node, axis: int, start: Size | None, stop: Size | None, step: int, shrink: bool) -> Node:
        axis = normalize_axis(axis, x.rank)
        all_axes_mask, axis_mask = (1 << x.rank) - 1, 1 << axis
        op = StridedSlice(
            all_axes_mask ^ axis_mask * (start is not None),
            all_axes_mask ^ axis_mask * (stop is not None),
            axis_mask * shrink,
        )
        bounds = [
            [value if a == axis else other for a in range(x.rank)]
            for value, other in ((start or 0, 0), (stop or 0, 0), (step, 1))
        ]
        return self.emit(op, x, *map(self.to_vector, bounds))
