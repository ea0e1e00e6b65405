"""Transposed convolutions. Their operands are the result's shape, the weights, the input and the bias."""

from collections.abc import Sequence

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Cost, Node, Shape, TensorType, frozen_op
from batchconv.ir.dims import are_compatible, unify
from batchconv.ir.options_table import OptionsTable
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import F32, I32
from batchconv.ops.common import as_length, require_dtype, require_rank, to_ints
from batchconv.ops.convolution import CONV_3D_OPTIONS
from batchconv.ops.elementwise import ACTIVATION_FIELD
from batchconv.ops.linear import WeightedOp, matmul
from batchconv.ops.windows import (
    PADDING_FIELD,
    STRIDES_FIELD,
    Padding,
    Window,
    add_window_cost,
    compute_windowed_shape,
    create_windows,
    iterate_padded_taps,
)
from gpu_kernels import Array, ArrayModule


@frozen_op
class TransposedConvolution(WeightedOp):
    """The input gradient of a convolution from a tensor of `shape` to one with the shape of `x`."""

    data_operands = slice(1, 4)
    operand_indices = (2, 1, 3)
    rank = 0

    def get_windows(self, weights_shape: Shape) -> tuple[Window, ...]:
        raise NotImplementedError

    def infer(self, shape: Node, weights: Node, x: Node, bias: Node) -> TensorType:
        require_rank(x, self.rank, "input")
        require_rank(weights, self.rank, "filter")
        require_dtype(shape, [I32], "output shape")
        lengths = tuple(map(as_length, shape.get_elements("output shape")))
        if len(lengths) != self.rank:
            raise DiagnosticError(f"output shape must have {self.rank} entries; got {len(lengths)}")
        self._check_shapes(lengths, weights.shape, x.shape)
        return TensorType(
            x.dtype, unify((x.shape[0], *lengths[1:-1], self.infer_output_channels(x, weights, bias)), lengths)
        )

    def _check_shapes(self, shape: Shape, weights_shape: Shape, input_shape: Shape) -> None:
        if not are_compatible(
            compute_windowed_shape(shape, self.get_windows(weights_shape), weights_shape[-1]), input_shape
        ):
            raise DiagnosticError(
                f"output shape {list(shape)} and filter shape {list(weights_shape)} do not fit an input of shape "
                f"{list(input_shape)}"
            )

    def evaluate(self, xp: ArrayModule, shape: Array, weights: Array, x: Array, bias: Array) -> Array:
        dims, windows = to_ints(shape), self.get_windows(weights.shape)
        self._check_shapes(dims, weights.shape, x.shape)
        margins = [window.compute_padding(length) for window, length in zip(windows, dims[1:])]
        lengths = [length + sum(margin) for length, margin in zip(dims[1:], margins)]
        total = xp.zeros((dims[0], *lengths, dims[-1]), xp.promote_types(x.dtype, F32))
        matrices = xp.moveaxis(weights, self.channel_axis, -1).reshape(-1, x.shape[-1], dims[-1])
        for view, matrix in zip(iterate_padded_taps(total, windows, x.shape[1:-1]), matrices):
            view += matmul(xp, x, matrix)
        inner = [slice(before, before + length) for (before, _), length in zip(margins, dims[1:])]
        return self.apply_activation(xp, total[(slice(None), *inner)] + bias)

    def estimate_cost(self, shapes: Sequence[tuple[int, ...]], element_count: int) -> Cost:
        return add_window_cost(super().estimate_cost(shapes, element_count), shapes[2], self.get_windows(shapes[1]))


@frozen_op
class TransposeConv(TransposedConvolution):
    """Weights are [out, height, width, in]."""

    strides: tuple[int, ...] = (1, 1)
    padding: Padding = Padding.VALID
    name = "TRANSPOSE_CONV"
    scale_constraint = ScaleConstraint.INDEPENDENT
    options_table = OptionsTable(
        "TransposeConvOptions", activation=ACTIVATION_FIELD, padding=PADDING_FIELD, strides=STRIDES_FIELD
    )
    rank = 4

    def get_windows(self, weights_shape: Shape) -> tuple[Window, ...]:
        return create_windows(weights_shape[1:3], self.strides, (1, 1), self.padding)


@frozen_op
class Conv3DTranspose(TransposedConvolution):
    """Weights are [depth, height, width, out, in], as in TensorFlow."""

    strides: tuple[int, ...] = (1, 1, 1)
    dilations: tuple[int, ...] = (1, 1, 1)
    padding: Padding = Padding.VALID
    name = "CONV_3D_TRANSPOSE"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    options_table = CONV_3D_OPTIONS
    channel_axis = 3
    rank = 5

    def get_windows(self, weights_shape: Shape) -> tuple[Window, ...]:
        return create_windows(weights_shape[:3], self.strides, self.dilations, self.padding)
