"""Ops that run along an axis and keep the shape."""

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node, Op, TensorType, frozen_op
from batchconv.ir.dims import can_equal, normalize_axis
from batchconv.ir.options_table import OptionsTable
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import I32, I64
from batchconv.ops.common import check_indices, require_dtype, require_rank, to_ints
from gpu_kernels import Array, ArrayModule


@frozen_op
class Reverse(Op):
    """The runtime reverses only contiguous axes; `Builder.reverse` accepts any."""

    name = "REVERSE_V2"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    moves_data = is_view = True

    def infer(self, x: Node, axes: Node) -> TensorType:
        require_dtype(axes, [I32], "axes")
        require_rank(axes, 1, "axes")
        return x.type

    def evaluate(self, xp: ArrayModule, x: Array, axes: Array) -> Array:
        return xp.flip(x, to_ints(axes))


@frozen_op
class ReverseSequence(Op):
    """Reverses the first `lengths[i]` steps of each sample i."""

    sequence_axis: int  # neither is negative
    batch_axis: int = 0
    name = "REVERSE_SEQUENCE"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    options_table = OptionsTable("ReverseSequenceOptions", sequence_axis="seqDim", batch_axis="batchDim")
    moves_data = True

    def infer(self, x: Node, lengths: Node) -> TensorType:
        require_dtype(lengths, [I32, I64], "lengths")
        require_rank(lengths, 1, "lengths")
        if self.sequence_axis == self.batch_axis or not can_equal(lengths.shape[0], x.shape[self.batch_axis]):
            raise DiagnosticError(
                f"lengths {lengths.type}, sequence axis {self.sequence_axis} and batch axis {self.batch_axis} do not "
                f"fit input {x.type}"
            )
        return x.type

    def evaluate(self, xp: ArrayModule, x: Array, lengths: Array) -> Array:
        axes = (self.batch_axis, self.sequence_axis)
        steps, ends = xp.arange(x.shape[self.sequence_axis]), lengths[:, None]
        if lengths.size != x.shape[self.batch_axis]:
            raise ValueError(f"got {lengths.size} lengths for {x.shape[self.batch_axis]} samples")
        check_indices(lengths, steps.size + 1)
        sources = xp.where(steps < ends, ends - 1 - steps, steps)
        return xp.moveaxis(xp.moveaxis(x, axes, (0, 1))[xp.arange(lengths.size)[:, None], sources], (0, 1), axes)


@frozen_op
class Cumsum(Op):
    exclusive: bool = False
    reverse: bool = False
    name = "CUMSUM"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    is_linear = True
    options_table = OptionsTable("CumsumOptions", exclusive="exclusive", reverse="reverse")

    def infer(self, x: Node, axis: Node) -> TensorType:
        require_dtype(axis, [I32], "axis")
        normalize_axis(axis.require_int("axis") if axis.is_constant else 0, x.rank)
        return TensorType(x.dtype, x.shape)

    def evaluate(self, xp: ArrayModule, x: Array, axis: Array) -> Array:
        order = slice(None, None, -1 if self.reverse else 1)
        sums = xp.cumsum(xp.moveaxis(x, axis.item(), 0)[order], 0)
        if self.exclusive:
            sums = xp.concatenate([xp.zeros_like(sums[:1]), sums[:-1]])
        return xp.moveaxis(sums[order], 0, axis.item())
