"""The two resizes that are builtins. Their operands are the images and the new height and width."""

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node, Op, TensorType, frozen_op
from batchconv.ir.dims import is_static
from batchconv.ir.options_table import OptionsTable
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import F32, I32
from batchconv.ops.common import as_length, require_dtype, require_rank, to_ints
from gpu_kernels import Array, ArrayModule


@frozen_op
class Resize(Op):
    align_corners: bool = False
    half_pixel_centers: bool = False

    def infer(self, x: Node, size: Node) -> TensorType:
        require_rank(x, 4, "input")
        require_dtype(size, [I32], "size")
        lengths = tuple(map(as_length, size.get_elements("size")))
        if len(lengths) != 2 or 0 in lengths:
            raise DiagnosticError(f"size must be a positive height and width; got {list(lengths)}")
        if self.align_corners and self.half_pixel_centers:
            raise DiagnosticError("align_corners and half_pixel_centers cannot both be true")
        return x.type.replace_shape((x.shape[0], *lengths, x.shape[3]))

    def compute_coordinates(self, xp: ArrayModule, input_length: int, output_length: int) -> Array:
        """Return the input coordinate of each output pixel, in float32, whose rounding determines ties."""
        if min(input_length, output_length) < 1:
            raise DiagnosticError(f"an axis of length {input_length} cannot be resized to {output_length}")
        inset = self.align_corners and output_length > 1
        scale = np.float32(input_length - inset) / np.float32(output_length - inset)
        return (xp.arange(output_length, dtype=F32) + 0.5 * self.half_pixel_centers) * scale


@frozen_op
class ResizeBilinear(Resize):
    name = "RESIZE_BILINEAR"
    scale_constraint = ScaleConstraint.SAME_AS_INPUT
    is_channelwise = True
    options_table = OptionsTable(
        "ResizeBilinearOptions", align_corners="alignCorners", half_pixel_centers="halfPixelCenters"
    )

    def evaluate(self, xp: ArrayModule, x: Array, size: Array) -> Array:
        for axis, output_length in zip((1, 2), to_ints(size)):
            last = x.shape[axis] - 1
            coordinates = xp.clip(
                self.compute_coordinates(xp, last + 1, output_length) - 0.5 * self.half_pixel_centers, 0, last
            )
            low, high = (xp.take(x, index.astype(I32), axis) for index in (xp.floor(coordinates), xp.ceil(coordinates)))
            x = low + (high - low) * (coordinates - xp.floor(coordinates)).reshape(-1, *[1] * (3 - axis))
        return x


@frozen_op
class ResizeNearestNeighbor(Resize):
    name = "RESIZE_NEAREST_NEIGHBOR"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    is_channelwise = True
    options_table = OptionsTable(
        "ResizeNearestNeighborOptions", align_corners="alignCorners", half_pixel_centers="halfPixelCenters"
    )
    moves_data = True

    def compute_source_indices(self, xp: ArrayModule, input_length: int, output_length: int) -> Array:
        coordinates = self.compute_coordinates(xp, input_length, output_length).astype(np.float64)
        return xp.minimum(xp.floor(coordinates + 0.5 * self.align_corners), input_length - 1).astype(I32)

    def is_8_bit_kernel_exact(self, x: Node, result: Node) -> bool:
        """Return whether the 8-bit kernel selects TensorFlow's pixels.

        Without either flag, it uses fixed-point steps.
        """
        if self.align_corners or self.half_pixel_centers:
            return True
        if not is_static(input_size := x.shape[1:3]) or not is_static(output_size := result.shape[1:3]):
            return False
        return all(
            np.array_equal(
                np.minimum(np.arange(n) * ((input_length << 16) // n + 1) >> 16, input_length - 1),
                self.compute_source_indices(np, input_length, n),
            )
            for input_length, n in zip(input_size, output_size)
        )

    def evaluate(self, xp: ArrayModule, x: Array, size: Array) -> Array:
        for axis, output_length in zip((1, 2), to_ints(size)):
            x = xp.take(x, self.compute_source_indices(xp, x.shape[axis], output_length), axis)
        return x
