"""Slicing, splitting and gathering."""

import itertools
import math

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Dim, Node, Op, SymbolicDim, TensorType, frozen_op
from batchconv.ir.dims import can_equal, create_symbolic_shape, derive, divide, normalize_axis, replace_axis
from batchconv.ir.options_table import OptionsTable
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import I32, I64
from batchconv.ops.common import (
    as_length,
    check_indices,
    require_dtype,
    require_same_dtype,
    to_ints,
)
from gpu_kernels import Array, ArrayModule


def _get_per_axis_elements(x: Node, operand: Node, role: str) -> tuple[Dim | None, ...]:
    if len(elements := operand.get_elements(role)) != x.rank:
        raise DiagnosticError(f"{role} has {len(elements)} values for the {x.rank} axes of {x.type}")
    return elements


@frozen_op
class Slice(Op):
    name = "SLICE"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    is_channelwise = True
    moves_data = is_view = True

    def infer(self, x: Node, begin: Node, size: Node) -> TensorType:
        require_same_dtype(begin, size)
        starts, sizes = _get_per_axis_elements(x, begin, "begin"), _get_per_axis_elements(x, size, "size")
        return x.type.replace_shape(tuple(map(self._compute_length, x.shape, starts, sizes)))

    @staticmethod
    def _compute_length(dim: Dim, start: Dim | None, size: Dim | None) -> Dim:
        if isinstance(dim, int) and isinstance(start, int) and isinstance(size, int):
            if not 0 <= start <= start + max(size, 0) <= dim:
                raise DiagnosticError(f"{size} elements from position {start} do not fit an axis of length {dim}")
            return dim - start if size == -1 else as_length(size)
        if size != -1:
            return as_length(size)
        return dim if start == 0 else SymbolicDim.create()

    def evaluate(self, xp: ArrayModule, x: Array, begin: Array, size: Array) -> Array:
        index = []
        for dim, start, length in zip(x.shape, to_ints(begin), to_ints(size)):
            index.append(slice(start, start + self._compute_length(dim, start, length)))
        return x[(*index, ...)]


@frozen_op
class StridedSlice(Op):
    """Operands have one entry for each axis: importers expand ellipses and new axes."""

    begin_mask: int = 0
    end_mask: int = 0
    shrink_mask: int = 0
    name = "STRIDED_SLICE"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    options_table = OptionsTable(
        "StridedSliceOptions", begin_mask="beginMask", end_mask="endMask", shrink_mask="shrinkAxisMask"
    )
    moves_data = is_view = True

    def infer(self, x: Node, begin: Node, end: Node, strides: Node) -> TensorType:
        for operand in (begin, end, strides):
            require_dtype(operand, [I32], "begin, end and strides")
        bounds = [_get_per_axis_elements(x, *pair) for pair in ((begin, "begin"), (end, "end"), (strides, "strides"))]
        dims = []
        for axis, (dim, start, stop, step) in enumerate(zip(x.shape, *bounds)):
            if step == 0:
                raise DiagnosticError("a stride cannot be zero")
            if not self.shrink_mask >> axis & 1:
                dims.append(self._compute_length(axis, dim, start, stop, step))
            elif isinstance(dim, int) and isinstance(start, int) and not -dim <= start < dim:
                raise DiagnosticError(f"index {start} is out of range for axis {axis} of {x.type}")
        return x.type.replace_shape(tuple(dims))

    def _compute_length(self, axis: int, dim: Dim, start: Dim | None, stop: Dim | None, step: Dim | None) -> Dim:
        from_start, to_end = self.begin_mask >> axis & 1, self.end_mask >> axis & 1
        if step == 1 and (from_start or start == 0) and (to_end or stop == dim):
            return dim
        start, stop = 0 if from_start else start, 0 if to_end else stop
        if start is None or stop is None or step is None:
            return SymbolicDim.create()
        if isinstance(dim, int) and isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
            return len(range(dim)[self.create_slice(axis, start, stop, step)])
        return derive(("slice", from_start, to_end), dim, start, stop, step)

    def create_slice(self, axis: int, start: int, stop: int, step: int) -> slice:
        return slice(None if self.begin_mask >> axis & 1 else start, None if self.end_mask >> axis & 1 else stop, step)

    def evaluate(self, xp: ArrayModule, x: Array, begin: Array, end: Array, strides: Array) -> Array:
        index = [
            start if self.shrink_mask >> axis & 1 else self.create_slice(axis, start, stop, step)
            for axis, (start, stop, step) in enumerate(zip(to_ints(begin), to_ints(end), to_ints(strides)))
        ]
        return x[(*index, ...)]


@frozen_op
class Split(Op):
    count: int
    name = "SPLIT"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    options_table = OptionsTable("SplitOptions", count="numSplits")
    data_operands = slice(1, 2)
    moves_data = True

    def infer(self, axis: Node, x: Node) -> TensorType:
        shape = create_symbolic_shape(x.rank)
        if axis.is_constant:
            position = normalize_axis(axis.require_int("axis"), x.rank)
            shape = replace_axis(x.shape, position, divide(x.shape[position], self.count))
        return TensorType.from_results(*[x.type.replace_shape(shape)] * self.count)

    def evaluate(self, xp: ArrayModule, axis: Array, x: Array) -> Array:
        return xp.split(x, self.count, axis.item())


@frozen_op
class SplitV(Op):
    count: int
    name = "SPLIT_V"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    options_table = OptionsTable("SplitVOptions", count="numSplits")
    moves_data = True

    def infer(self, x: Node, sizes: Node, axis: Node) -> TensorType:
        if not axis.is_constant:
            return TensorType.from_results(
                *(x.type.replace_shape(create_symbolic_shape(x.rank)) for _ in range(self.count))
            )
        position = normalize_axis(axis.require_int("axis"), x.rank)
        dim, lengths = x.shape[position], sizes.get_elements("sizes")
        if len(lengths) != self.count:
            raise DiagnosticError(f"got {len(lengths)} sizes for {self.count} results")
        if isinstance(dim, int) and sizes.ints is not None:
            lengths = self._compute_lengths(dim, sizes.ints)
        shapes = [replace_axis(x.shape, position, as_length(None if n == -1 else n)) for n in lengths]
        return TensorType.from_results(*map(x.type.replace_shape, shapes))

    @staticmethod
    def _compute_lengths(dim: int, sizes: tuple[int, ...]) -> tuple[int, ...]:
        lengths = tuple(dim - sum(sizes) - 1 if size == -1 else size for size in sizes)
        if sum(lengths) != dim or min(lengths) < 0:
            raise DiagnosticError(f"sizes {list(sizes)} do not add up to {dim}")
        return lengths

    def evaluate(self, xp: ArrayModule, x: Array, sizes: Array, axis: Array) -> Array:
        lengths = self._compute_lengths(x.shape[axis.item()], to_ints(sizes))
        return xp.split(x, list(itertools.accumulate(lengths[:-1])), axis.item())


@frozen_op
class Unpack(Op):
    count: int
    axis: int
    name = "UNPACK"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    options_table = OptionsTable("UnpackOptions", count="num", axis="axis")
    moves_data = True

    def infer(self, x: Node) -> TensorType:
        if not can_equal(x.shape[self.axis], self.count):
            raise DiagnosticError(f"axis {self.axis} of {x.type} does not have {self.count} elements")
        return TensorType.from_results(*[x.type.replace_shape(replace_axis(x.shape, self.axis))] * self.count)

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return [part.squeeze(self.axis) for part in xp.split(x, self.count, self.axis)]


@frozen_op
class Gather(Op):
    axis: int = 0  # neither is negative
    batch_dims: int = 0
    name = "GATHER"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    options_table = OptionsTable("GatherOptions", axis="axis", batch_dims="batchDims")
    moves_data = True

    def infer(self, x: Node, indices: Node) -> TensorType:
        require_dtype(indices, [I32, I64], "indices")
        batch = self.batch_dims
        if batch > min(self.axis, indices.rank) or not all(map(can_equal, x.shape[:batch], indices.shape)):
            raise DiagnosticError(
                f"{x.type} and indices {indices.type} do not share {batch} axes ahead of axis {self.axis}"
            )
        return x.type.replace_shape(replace_axis(x.shape, self.axis, *indices.shape[batch:]))

    def evaluate(self, xp: ArrayModule, x: Array, indices: Array) -> Array:
        check_indices(indices, x.shape[self.axis])
        batch, outer_shape = self.batch_dims, x.shape[: self.axis]
        if not batch:  # `take` would first copy a table that is not aligned
            return x[(*[slice(None)] * self.axis, indices, ...)]
        if x.shape[:batch] != indices.shape[:batch]:
            raise ValueError(f"shapes {x.shape} and {indices.shape} do not share {batch} axes")
        index_shape = (
            *indices.shape[:batch],
            *[1] * (self.axis - batch),
            math.prod(indices.shape[batch:]),
            *[1] * (x.ndim - self.axis - 1),
        )
        gathered = xp.take_along_axis(x, indices.reshape(index_shape), self.axis)
        return gathered.reshape((*outer_shape, *indices.shape[batch:], *x.shape[self.axis + 1 :]))
