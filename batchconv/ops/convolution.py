"""Convolutions and pools."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Cost, Node, Shape, TensorType, frozen_op
from batchconv.ir.dims import can_equal
from batchconv.ir.options_table import Elements, OptionsTable
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import F32
from batchconv.ops.common import require_rank
from batchconv.ops.elementwise import ACTIVATION_FIELD, Activated
from batchconv.ops.linear import Affine, matmul
from batchconv.ops.windows import (
    DILATIONS_FIELD,
    PADDING_FIELD,
    STRIDES_FIELD,
    Padding,
    Window,
    add_window_cost,
    compute_windowed_shape,
    create_windows,
    extract_patches,
    iterate_taps,
)
from gpu_kernels import Array, ArrayModule


@frozen_op
class Convolution(Affine):
    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    padding: Padding = Padding.VALID

    def get_windows(self, weights_shape: Shape) -> tuple[Window, ...]:
        return create_windows(weights_shape[1:3], self.strides, self.dilations, self.padding)

    def infer(self, x: Node, weights: Node, bias: Node) -> TensorType:
        require_rank(x, 4, "input")
        require_rank(weights, 4, "filter")
        self.check_channels(x.shape, weights.shape)
        channels = self.infer_output_channels(x, weights, bias)
        return TensorType(x.dtype, compute_windowed_shape(x.shape, self.get_windows(weights.shape), channels))

    def check_channels(self, shape: Shape, weights_shape: Shape) -> None:
        if not self.supports_channels(shape, weights_shape):
            raise DiagnosticError(
                f"filter of shape {list(weights_shape)} does not fit the {shape[3]} channels of the input"
            )

    def supports_channels(self, shape: Shape, weights_shape: Shape) -> bool:
        raise NotImplementedError


@frozen_op
class Conv2D(Convolution):
    """Weights are [out, height, width, in]. An input with a multiple of `in` channels makes it a grouped one."""

    name = "CONV_2D"
    scale_constraint = ScaleConstraint.INDEPENDENT
    options_table = OptionsTable(
        "Conv2DOptions",
        activation=ACTIVATION_FIELD,
        padding=PADDING_FIELD,
        strides=STRIDES_FIELD,
        dilations=DILATIONS_FIELD,
    )

    def supports_channels(self, shape: Shape, weights_shape: Shape) -> bool:
        input_channels, group_channels, filter_count = shape[3], weights_shape[3], weights_shape[0]
        if isinstance(input_channels, int) and isinstance(group_channels, int) and isinstance(filter_count, int):
            return (
                min(input_channels, group_channels) > 0
                and input_channels % group_channels == 0
                and filter_count % (input_channels // group_channels) == 0
            )
        return True

    def evaluate(self, xp: ArrayModule, x: Array, weights: Array, bias: Array) -> Array:
        self.check_channels(x.shape, weights.shape)
        input_patches = extract_patches(xp, x, self.get_windows(weights.shape))
        channels, groups = weights.shape[3], x.shape[3] // weights.shape[3]
        results = []
        for group, filters in enumerate(weights.reshape(groups, -1, math.prod(weights.shape[1:]))):
            columns = input_patches[..., group * channels : (group + 1) * channels].reshape(
                *input_patches.shape[:3], filters.shape[1]
            )
            results.append(matmul(xp, columns, filters.T))
        total = xp.concatenate(results, -1) if groups > 1 else results[0]
        total += bias
        return self.apply_activation(xp, total)

    def estimate_cost(self, shapes: Sequence[tuple[int, ...]], element_count: int) -> Cost:
        return _add_patch_matrix_cost(super().estimate_cost(shapes, element_count), shapes, self.get_windows(shapes[1]))


@frozen_op
class DepthwiseConv2D(Convolution):
    """Weights are [1, height, width, in * multiplier]."""

    multiplier: int = 1
    name = "DEPTHWISE_CONV_2D"
    scale_constraint = ScaleConstraint.INDEPENDENT
    options_table = OptionsTable(
        "DepthwiseConv2DOptions",
        activation=ACTIVATION_FIELD,
        padding=PADDING_FIELD,
        strides=STRIDES_FIELD,
        dilations=DILATIONS_FIELD,
        multiplier="depthMultiplier",
    )
    channel_axis = 3

    def supports_channels(self, shape: Shape, weights_shape: Shape) -> bool:
        return can_equal(shape[3] * self.multiplier, weights_shape[3])

    def evaluate(self, xp: ArrayModule, x: Array, weights: Array, bias: Array) -> Array:
        self.check_channels(x.shape, weights.shape)
        x, weights = (array.astype(xp.promote_types(x.dtype, F32), copy=False) for array in (x, weights))
        x = xp.repeat(x, self.multiplier, -1) if self.multiplier > 1 else x
        patches = extract_patches(xp, x, self.get_windows(weights.shape))
        batch, height, width, *window_shape, channels = patches.shape
        if xp is np and patches.size and 1 < channels <= 64 and patches.strides[2] == channels * patches.strides[5]:
            # einsum is slow if its inner loop is short, so the width axis is merged into the channel axis.
            rows = patches.transpose(0, 1, 3, 4, 2, 5).reshape(batch, height, *window_shape, width * channels)
            total = xp.einsum("nhijc,ijc->nhc", rows, xp.tile(weights[0], width))
            total = total.reshape(batch, height, width, channels)
        else:
            total = xp.einsum("nhwijc,ijc->nhwc", patches, weights[0])
        return self.apply_activation(xp, total + bias)

    def estimate_cost(self, shapes: Sequence[tuple[int, ...]], element_count: int) -> Cost:
        cost = super().estimate_cost(shapes, element_count)  # einsum does not use BLAS, so each product counts in full
        return add_window_cost(cost._replace(work=cost.product_count), shapes[0], self.get_windows(shapes[1]))


CONV_3D_OPTIONS = OptionsTable(
    "Conv3DOptions",
    activation=ACTIVATION_FIELD,
    padding=PADDING_FIELD,
    strides=Elements("strideD", "strideH", "strideW"),
    dilations=Elements("dilationDFactor", "dilationHFactor", "dilationWFactor"),
)


@frozen_op
class Conv3D(Affine):
    """Weights are [depth, height, width, in, out], as in TensorFlow."""

    strides: tuple[int, ...] = (1, 1, 1)
    dilations: tuple[int, ...] = (1, 1, 1)
    padding: Padding = Padding.VALID
    name = "CONV_3D"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    options_table = CONV_3D_OPTIONS
    channel_axis = 4

    def get_windows(self, weights_shape: Shape) -> tuple[Window, ...]:
        return create_windows(weights_shape[:3], self.strides, self.dilations, self.padding)

    def infer(self, x: Node, weights: Node, bias: Node) -> TensorType:
        require_rank(x, 5, "input")
        require_rank(weights, 5, "filter")
        if not can_equal(x.shape[4], weights.shape[3]):
            raise DiagnosticError(f"filter {weights.type} does not fit the {x.shape[4]} channels of the input")
        channels = self.infer_output_channels(x, weights, bias)
        return TensorType(x.dtype, compute_windowed_shape(x.shape, self.get_windows(weights.shape), channels))

    def evaluate(self, xp: ArrayModule, x: Array, weights: Array, bias: Array) -> Array:
        pairs = zip(iterate_taps(xp, x, self.get_windows(weights.shape)), weights.reshape(-1, *weights.shape[3:]))
        return self.apply_activation(xp, sum((matmul(xp, tap, matrix) for tap, matrix in pairs), bias))

    def estimate_cost(self, shapes: Sequence[tuple[int, ...]], element_count: int) -> Cost:
        return _add_patch_matrix_cost(super().estimate_cost(shapes, element_count), shapes, self.get_windows(shapes[1]))


def _add_patch_matrix_cost(cost: Cost, shapes: Sequence[tuple[int, ...]], windows: Sequence[Window]) -> Cost:
    """Return `cost` plus that of the im2col matrix, in which NumPy or LiteRT stores each input patch as a row."""
    x, _, bias = shapes
    return add_window_cost(cost._replace(scratch_size=cost.product_count // max(math.prod(bias), 1)), x, windows)


@frozen_op
class Pool2D(Activated):
    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: Padding
    options_table = OptionsTable(
        "Pool2DOptions",
        activation=ACTIVATION_FIELD,
        padding=PADDING_FIELD,
        strides=STRIDES_FIELD,
        size=Elements("filterHeight", "filterWidth"),
    )

    @property
    def windows(self) -> tuple[Window, ...]:
        return create_windows(self.size, self.strides, (1, 1), self.padding)

    def infer(self, x: Node) -> TensorType:
        require_rank(x, 4, "input")
        return TensorType(x.dtype, compute_windowed_shape(x.shape, self.windows, x.shape[3]))

    def estimate_cost(self, shapes: Sequence[tuple[int, ...]], element_count: int) -> Cost:
        return add_window_cost(Cost(element_count * math.prod(self.size)), shapes[0], self.windows)

    def compute_average(self, xp: ArrayModule, x: Array) -> Array:
        x = x.astype(xp.promote_types(x.dtype, F32), copy=False)
        counts = sum(iterate_taps(xp, xp.ones((1, *x.shape[1:3], 1), x.dtype), self.windows))
        return sum(iterate_taps(xp, x, self.windows)) / counts


@frozen_op
class MaxPool2D(Pool2D):
    name = "MAX_POOL_2D"
    scale_constraint = ScaleConstraint.SELECTS_INPUT
    is_channelwise = True

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        lowest = xp.iinfo(x.dtype).min if x.dtype.kind in "iu" else -xp.inf
        result = functools.reduce(xp.fmax, iterate_taps(xp, x, self.windows, lowest))
        # TensorFlow's kernel skips NaN, and starts from the lowest finite value.
        return self.apply_activation(xp, xp.fmax(result, xp.finfo(F32).min) if x.dtype == F32 else result)


@frozen_op
class AveragePool2D(Pool2D):
    """Padding does not count toward an average."""

    name = "AVERAGE_POOL_2D"
    scale_constraint = ScaleConstraint.SAME_AS_INPUT
    is_channelwise = True

    def is_global(self, x: Node) -> bool:
        """Return whether the only window covers all of `x`."""
        return self.size == x.shape[1:3] and all(w.count(n) == 1 for w, n in zip(self.windows, self.size))

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return self.apply_activation(xp, self.compute_average(xp, x))


@frozen_op
class L2Pool2D(Pool2D):
    """The root of the mean square."""

    name = "L2_POOL_2D"
    scale_constraint = ScaleConstraint.UNQUANTIZED

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        return self.apply_activation(xp, xp.sqrt(self.compute_average(xp, x * x)))
