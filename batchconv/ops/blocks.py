"""Ops that move blocks of an image into its batch or its channels, and back."""

import math

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Dim, Node, Op, SymbolicDim, TensorType, frozen_op
from batchconv.ir.dims import derive, divide, multiply_dims
from batchconv.ir.options_table import OptionsTable
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import I32
from batchconv.ops.common import as_length, require_dtype, require_rank, to_ints
from gpu_kernels import Array, ArrayModule


@frozen_op
class BatchBlocks(Op):
    """Takes an input, a block shape, and paddings or crops. The builtins support one or two spatial axes."""

    moves_data = True

    def get_block_geometry(self, x: Node, block: Node, margins: Node) -> tuple[list[Dim], list[Dim]]:
        """Return the block shape, and the total padding or crop of each axis."""
        require_dtype(block, [I32], "block shape")
        require_dtype(margins, [I32], "paddings or crops")
        lengths = list(map(as_length, block.get_elements("block shape")))
        amounts = list(map(as_length, margins.get_elements("paddings or crops")))
        if len(lengths) != x.rank - 2 or len(amounts) != 2 * len(lengths) or 0 in lengths or not lengths:
            raise DiagnosticError(f"block shape {lengths} and paddings or crops {amounts} do not fit input {x.type}")
        return lengths, [before + after for before, after in zip(amounts[::2], amounts[1::2])]

    def validate_block_shape(self, block: Array, margins: Array) -> tuple[int, ...]:
        if min(lengths := to_ints(block)) < 1 or margins.min() < 0:
            raise DiagnosticError(
                f"block shape {list(lengths)} must be positive, and paddings or crops {margins.tolist()} cannot be "
                "negative"
            )
        return lengths


@frozen_op
class SpaceToBatch(BatchBlocks):
    name = "SPACE_TO_BATCH_ND"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    is_channelwise = True

    def infer(self, x: Node, block: Node, paddings: Node) -> TensorType:
        lengths, margins = self.get_block_geometry(x, block, paddings)
        spatial = [divide(dim + margin, length) for dim, margin, length in zip(x.shape[1:], margins, lengths)]
        return x.type.replace_shape((x.shape[0] * multiply_dims(lengths), *spatial, x.shape[-1]))

    def evaluate(self, xp: ArrayModule, x: Array, block: Array, paddings: Array) -> Array:
        lengths = self.validate_block_shape(block, paddings)
        x = xp.pad(x, [(0, 0), *paddings.tolist(), (0, 0)])
        counts = [dim // length for dim, length in zip(x.shape[1:], lengths)]
        split = x.reshape(len(x), *(n for pair in zip(counts, lengths) for n in pair), x.shape[-1])
        last = split.ndim - 1
        transposed = split.transpose(*range(2, last, 2), 0, *range(1, last, 2), last)
        return transposed.reshape(len(x) * math.prod(lengths), *counts, x.shape[-1])


@frozen_op
class BatchToSpace(BatchBlocks):
    name = "BATCH_TO_SPACE_ND"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    is_channelwise = True

    def infer(self, x: Node, block: Node, crops: Node) -> TensorType:
        lengths, margins = self.get_block_geometry(x, block, crops)
        spatial = [_crop_dim(dim * length, margin) for dim, margin, length in zip(x.shape[1:], margins, lengths)]
        return x.type.replace_shape((divide(x.shape[0], multiply_dims(lengths)), *spatial, x.shape[-1]))

    def evaluate(self, xp: ArrayModule, x: Array, block: Array, crops: Array) -> Array:
        lengths = self.validate_block_shape(block, crops)
        count, batch = len(lengths), len(x) // math.prod(lengths)
        split = x.reshape(*lengths, batch, *x.shape[1:])
        transposed = split.transpose(
            count, *(a for axis in range(count) for a in (count + 1 + axis, axis)), 2 * count + 1
        )
        spatial = [dim * length for dim, length in zip(x.shape[1:], lengths)]
        crop_slices = [
            slice(before, before + as_length(dim - before - after))
            for (before, after), dim in zip(crops.tolist(), spatial)
        ]
        return transposed.reshape(batch, *spatial, x.shape[-1])[(slice(None), *crop_slices)]


def _crop_dim(length: Dim, margin: Dim) -> Dim:
    if isinstance(length, SymbolicDim) or isinstance(margin, SymbolicDim):
        return derive("crop", length, margin) if margin else length
    return as_length(length - margin)


@frozen_op
class DepthBlocks(Op):
    block: int
    moves_data = True

    def check(self, x: Node) -> None:
        require_rank(x, 4, "input")
        if self.block < 1:
            raise DiagnosticError(f"block size must be positive; got {self.block}")


@frozen_op
class SpaceToDepth(DepthBlocks):
    name = "SPACE_TO_DEPTH"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    options_table = OptionsTable("SpaceToDepthOptions", block="blockSize")

    def infer(self, x: Node) -> TensorType:
        self.check(x)
        (batch, height, width, channels), block = x.shape, self.block
        return x.type.replace_shape((batch, divide(height, block), divide(width, block), channels * block**2))

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        (batch, height, width, channels), block = x.shape, self.block
        split = x.reshape(batch, height // block, block, width // block, block * channels)
        return split.swapaxes(2, 3).reshape(batch, height // block, width // block, channels * block**2)


@frozen_op
class DepthToSpace(DepthBlocks):
    name = "DEPTH_TO_SPACE"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    options_table = OptionsTable("DepthToSpaceOptions", block="blockSize")

    def infer(self, x: Node) -> TensorType:
        self.check(x)
        (batch, height, width, channels), block = x.shape, self.block
        return x.type.replace_shape((batch, height * block, width * block, divide(channels, block**2)))

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        (batch, height, width, channels), block = x.shape, self.block
        split = x.reshape(batch, height, width, block, channels // block)
        return split.swapaxes(2, 3).reshape(batch, height * block, width * block, channels // block**2)
