"""TF1's 8-bit ops, whose integer tensors each have a float minimum and maximum that can change with each call.

LiteRT's quantization parameters are static, so these importers compute in float32 and round where TensorFlow does.
"""

from collections.abc import Sequence

import numpy as np

from batchconv.builder import Builder
from batchconv.decompositions.convolutions import Ints
from batchconv.decompositions.special_functions import round_away
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.dims import normalize_axis
from batchconv.ir.types import F32, I32, U8
from batchconv.ops import elementwise as ops
from batchconv.ops.linear import BatchMatMul
from batchconv.ops.reduce import MEAN, REDUCE_MAX, REDUCE_MIN
from batchconv.readers.tensorflow.importers import convolutions, layers, pools, resizes
from batchconv.readers.tensorflow.registry import importer

_MODES = ("MIN_COMBINED", "MIN_FIRST", "SCALED")
_OUTPUT = ("output", "output_min", "output_max")
_POOLED = ("output", "min_output", "max_output")
_OUT = ("out", "min_out", "max_out")
_Z = ("z", "min_z", "max_z")
_ACTIVATIONS = ("activations", "min_activations", "max_activations")
_MAX_EXACT_INT32 = 2**31 - 128  # the largest int32 that float32 represents


def _get_limits(dtype: DType) -> tuple[int, int]:
    if dtype.kind not in "iu":
        raise DiagnosticError(f"the dtype must be a quantized integer type; got {dtype}")
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def _compute_scale(b: Builder, low: Node, high: Node, dtype: DType) -> Node:
    min_level, max_level = _get_limits(dtype)
    return b.div(b.sub(high, low), max_level - min_level)


def _compute_inverse_scale(b: Builder, low: Node, high: Node, dtype: DType) -> Node:
    """Return the quantization levels per unit of the range [`low`, `high`], or 0 if the range is empty."""
    min_level, max_level = _get_limits(dtype)
    return b.div(max_level - min_level, b.select(b.emit(ops.EQUAL, low, high), np.inf, b.sub(high, low)))


def _compute_zero_point(b: Builder, low: Node, high: Node, dtype: DType) -> Node:
    if dtype == I32:  # subtracting from the int32 minimum would lose the offset to float32 rounding
        return b.mul(b.mul(b.add(low, high), -0.5), _compute_inverse_scale(b, low, high, dtype))
    return b.sub(_get_limits(dtype)[0], round_away(b, b.mul(low, _compute_inverse_scale(b, low, high, dtype))))


def _subtract_zero_point(b: Builder, x: Node, low: Node, high: Node) -> Node:
    return b.sub(b.cast(x, F32), _compute_zero_point(b, low, high, x.dtype))


def _dequantize_min_first(b: Builder, x: Node, low: Node, high: Node) -> Node:
    offset = b.select(b.emit(ops.EQUAL, low, high), low, 0)
    return b.add(b.mul(_subtract_zero_point(b, x, low, high), _compute_scale(b, low, high, x.dtype)), offset)


def _cast_saturating(b: Builder, levels: Node, dtype: DType) -> Node:
    min_level, max_level = _get_limits(dtype)
    return b.cast(b.clamp(levels, min_level, min(max_level, _MAX_EXACT_INT32)), dtype)


def _quantize_min_first(b: Builder, x: Node, low: Node, high: Node, dtype: DType) -> Node:
    levels = round_away(b, b.mul(x, _compute_inverse_scale(b, low, high, dtype)))
    return _cast_saturating(b, b.add(levels, _compute_zero_point(b, low, high, dtype)), dtype)


def _reshape_bounds(b: Builder, x: Node, axis: int, mode: str, *bounds: Node) -> Sequence[Node]:
    """Reshape `bounds` to broadcast along `axis` of `x`, or over all of `x` if `axis` is -1."""
    if mode not in _MODES:
        raise DiagnosticError(f"the mode {mode!r} is unknown")
    shape = [] if axis == -1 else [-1] + [1] * (x.rank - 1 - normalize_axis(axis, x.rank))
    return [b.reshape(bound, shape) for bound in bounds]


@importer("Dequantize")
def dequantize(
    b: Builder,
    x: Node,
    low: Node,
    high: Node,
    *,
    mode: str = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: DType = F32,
) -> Node:
    (low, high), (min_level, max_level) = _reshape_bounds(b, x, axis, mode, low, high), _get_limits(x.dtype)
    if mode == "MIN_FIRST":
        return b.cast(_dequantize_min_first(b, x, low, high), dtype)
    if mode == "MIN_COMBINED":
        return b.cast(b.add(b.mul(b.sub(b.cast(x, F32), min_level), _compute_scale(b, low, high, x.dtype)), low), dtype)
    scale = (
        b.maximum(b.div(low, min_level + narrow_range), b.div(high, max_level)) if min_level else b.div(high, max_level)
    )
    return b.cast(b.mul(b.cast(x, F32), scale), dtype)


@importer("QuantizeV2", outputs=_OUTPUT)
def quantize(
    b: Builder,
    x: Node,
    low: Node,
    high: Node,
    *,
    T: DType,
    mode: str = "MIN_COMBINED",
    round_mode: str = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    axis: int = -1,
    ensure_minimum_range: float = 0.01,
) -> list[Node]:
    (low, high), (min_level, max_level) = _reshape_bounds(b, x, axis, mode, low, high), _get_limits(T)
    min_width = b.mul(b.maximum(b.maximum(b.emit(ops.ABS, low), b.emit(ops.ABS, high)), 1), ensure_minimum_range)
    low = b.minimum(low, 0)
    high = b.maximum(b.maximum(high, b.add(low, min_width)), 0)
    if mode == "MIN_FIRST":
        y = _quantize_min_first(b, x, low, high, T)
    elif mode == "MIN_COMBINED":
        levels = b.mul(b.sub(b.clamp(x, low, high), low), _compute_inverse_scale(b, low, high, T))
        y = _cast_saturating(b, round_away(b, b.add(levels, min_level)), T)
    else:
        min_level += narrow_range
        sides = [
            (bound, b.binary(ops.GREATER, b.mul(bound, end), 0), end)
            for bound, end in ((low, min_level), (high, max_level))
        ]
        inverse_scale = b.minimum(
            *(b.select(used, b.div(end, bound), float(np.finfo(F32).max)) for bound, used, end in sides)
        )
        low, high = b.div(min_level, inverse_scale), b.div(max_level, inverse_scale)
        levels = b.mul(b.clamp(x, low, high), inverse_scale)
        y = _cast_saturating(b, b.emit(ops.ROUND, levels) if round_mode == "HALF_TO_EVEN" else round_away(b, levels), T)
    return [y, *(bound if axis == -1 else b.reshape(bound, [-1]) for bound in (low, high))]


@importer("RequantizationRange", outputs=("output_min", "output_max"))
def requantization_range(b: Builder, x: Node, low: Node, high: Node) -> list[Node]:
    minimum, maximum = (
        _dequantize_min_first(b, b.reduce(op, x, range(x.rank)), low, high) for op in (REDUCE_MIN, REDUCE_MAX)
    )
    return [b.minimum(minimum, 0), maximum]


@importer("Requantize", outputs=_OUTPUT)
def requantize(
    b: Builder, x: Node, low: Node, high: Node, new_low: Node, new_high: Node, *, out_type: DType = U8
) -> list[Node]:
    """Unlike the other ops, Requantize does not nudge the range to make zero exactly representable."""
    levels = b.mul(
        b.sub(_dequantize_min_first(b, x, low, high), new_low), _compute_inverse_scale(b, new_low, new_high, out_type)
    )
    return [
        _cast_saturating(b, b.emit(ops.FLOOR, b.add(levels, _get_limits(out_type)[0] + 0.5)), out_type),
        new_low,
        new_high,
    ]


@importer("QuantizeDownAndShrinkRange", outputs=_OUTPUT)
def shrink_range(b: Builder, x: Node, low: Node, high: Node, *, out_type: DType = U8) -> list[Node]:
    return requantize(b, x, low, high, *requantization_range(b, x, low, high), out_type=out_type)


def _build_product_outputs(b: Builder, total: Node, x: Node, y: Node, bounds: Sequence[Node]) -> list[Node]:
    """Return the accumulator `total` as int32, with the real range of int32 at the product of the operands' scales."""
    scale = b.mul(_compute_scale(b, bounds[0], bounds[1], x.dtype), _compute_scale(b, bounds[2], bounds[3], y.dtype))
    return [_cast_saturating(b, total, I32), *(b.mul(scale, end) for end in _get_limits(I32))]


def _subtract_zero_points(b: Builder, x: Node, y: Node, bounds: Sequence[Node]) -> tuple[Node, Node]:
    if len(bounds) != 4:
        raise DiagnosticError(
            f"expected 4 range operands, a minimum and a maximum for each of 2 inputs; got {len(bounds)}"
        )
    return _subtract_zero_point(b, x, bounds[0], bounds[1]), _subtract_zero_point(b, y, bounds[2], bounds[3])


@importer("QuantizedConv2D", outputs=_POOLED)
def conv_2d(
    b: Builder, x: Node, filters: Node, *bounds: Node, strides: Ints, padding: str, dilations: Ints = ()
) -> list[Node]:
    operands = _subtract_zero_points(b, x, filters, bounds)
    total = convolutions.conv_2d(b, *operands, strides=strides, padding=padding, dilations=dilations)
    return _build_product_outputs(b, total, x, filters, bounds)


@importer("QuantizedMatMul", outputs=_OUT)
def matmul(
    b: Builder, x: Node, y: Node, *bounds: Node, transpose_a: bool = False, transpose_b: bool = False
) -> list[Node]:
    return _build_product_outputs(
        b, b.emit(BatchMatMul(transpose_a, transpose_b), *_subtract_zero_points(b, x, y, bounds)), x, y, bounds
    )


@importer("QuantizedMul", outputs=_Z)
def multiply(b: Builder, x: Node, y: Node, *bounds: Node) -> list[Node]:
    return _build_product_outputs(b, b.mul(*_subtract_zero_points(b, x, y, bounds)), x, y, bounds)


def _add_quantized(b: Builder, x: Node, y: Node, bounds: Sequence[Node], headroom: int) -> list[Node]:
    magnitudes = b.emit(ops.ABS, b.stack([b.reshape(bound, []) for bound in bounds]))
    high = b.mul(b.reduce(REDUCE_MAX, magnitudes, [0]), 2**headroom)
    low = b.emit(ops.NEG, high)
    total = b.add(_dequantize_min_first(b, x, bounds[0], bounds[1]), _dequantize_min_first(b, y, bounds[2], bounds[3]))
    return [_quantize_min_first(b, total, low, high, I32), low, high]


@importer("QuantizedAdd", outputs=_Z)
def add(b: Builder, x: Node, y: Node, x_low: Node, x_high: Node, y_low: Node, y_high: Node) -> list[Node]:
    return _add_quantized(b, x, y, (x_low, x_high, y_low, y_high), headroom=14)


@importer("QuantizedBiasAdd", outputs=("output", "min_out", "max_out"))
def bias_add(b: Builder, x: Node, y: Node, x_low: Node, x_high: Node, y_low: Node, y_high: Node) -> list[Node]:
    return _add_quantized(b, x, y, (x_low, x_high, y_low, y_high), headroom=17)


@importer("QuantizedRelu", outputs=_ACTIVATIONS)
def relu(b: Builder, x: Node, low: Node, high: Node) -> list[Node]:
    return [b.maximum(x, _quantize_min_first(b, b.const(0, F32), low, high, x.dtype)), low, high]


@importer("QuantizedRelu6", outputs=_ACTIVATIONS)
def relu6(b: Builder, x: Node, low: Node, high: Node) -> list[Node]:
    return [b.clamp(x, *(_quantize_min_first(b, b.const(end, F32), low, high, x.dtype) for end in (0, 6))), low, high]


@importer("QuantizedReshape", outputs=_OUTPUT)
def reshape(b: Builder, x: Node, shape: Node, low: Node, high: Node) -> list[Node]:
    return [b.reshape(x, shape), low, high]


@importer("QuantizedMaxPool", outputs=_POOLED)
def max_pool(b: Builder, x: Node, low: Node, high: Node, *, ksize: Ints, strides: Ints, padding: str) -> list[Node]:
    return [pools.max_pool(b, x, ksize=ksize, strides=strides, padding=padding), low, high]


@importer("QuantizedAvgPool", outputs=_POOLED)
def average_pool(b: Builder, x: Node, low: Node, high: Node, *, ksize: Ints, strides: Ints, padding: str) -> list[Node]:
    mean = pools.average_pool(b, b.cast(x, F32), ksize=ksize, strides=strides, padding=padding)
    # so that an integral mean is not truncated to mean - 1
    nudge = b.mul(b.emit(ops.SIGN, mean), 0.5 / float(np.prod(ksize)))
    return [b.cast(b.add(mean, nudge), x.dtype), low, high]


@importer("QuantizedResizeBilinear", outputs=("resized_images", "out_min", "out_max"))
def resize_bilinear(
    b: Builder,
    x: Node,
    size: Node,
    low: Node,
    high: Node,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> list[Node]:
    y = resizes.resize_bilinear(b, x, size, align_corners=align_corners, half_pixel_centers=half_pixel_centers)
    return [y if x.dtype == F32 else _cast_saturating(b, round_away(b, y), x.dtype), low, high]


@importer("QuantizedConcat", outputs=_OUTPUT)
def concat(b: Builder, axis: Node, *operands: Node) -> list[Node]:
    count = len(operands) // 3
    values, lows, highs = operands[:count], operands[count : 2 * count], operands[2 * count :]
    low = b.minimum(b.reduce(REDUCE_MIN, b.stack(lows), [0]), 0)
    high = b.reduce(REDUCE_MAX, b.stack(highs), [0])
    if _get_limits(dtype := values[0].dtype)[0]:
        high = b.maximum(b.emit(ops.ABS, low), b.emit(ops.ABS, high))
        low = b.emit(ops.NEG, high)
    parts = [
        _quantize_min_first(b, _dequantize_min_first(b, *part), low, high, dtype) for part in zip(values, lows, highs)
    ]
    return [b.concat(parts, axis.require_int("axis")), low, high]


@importer("QuantizedBatchNormWithGlobalNormalization", outputs=("result", "result_min", "result_max"))
def batch_norm(b: Builder, *operands: Node, variance_epsilon: float, scale_after_normalization: bool) -> list[Node]:
    if len(operands) != 15:
        raise DiagnosticError(f"expected 15 operands, 5 tensors with a minimum and a maximum each; got {len(operands)}")
    reals = [_dequantize_min_first(b, *operands[start : start + 3]) for start in range(0, 15, 3)]
    y = layers.global_batch_norm(
        b, *reals, variance_epsilon=variance_epsilon, scale_after_normalization=scale_after_normalization
    )
    low, high = b.const(-(2**20), F32), b.const(2**20, F32)
    return [_quantize_min_first(b, y, low, high, I32), low, high]


@importer("QuantizedInstanceNorm", outputs=("y", "y_min", "y_max"))
def instance_norm(
    b: Builder,
    x: Node,
    low: Node,
    high: Node,
    *,
    output_range_given: bool = False,
    given_y_min: float = 0.0,
    given_y_max: float = 0.0,
    variance_epsilon: float = 1e-5,
    min_separation: float = 1e-3,
) -> list[Node]:
    real = _dequantize_min_first(b, x, low, high)
    centered = b.sub(real, b.reduce(MEAN, real, [1, 2], keep_dims=True))
    variance = b.reduce(MEAN, b.emit(ops.SQUARE, centered), [1, 2], keep_dims=True)
    y = b.mul(centered, b.emit(ops.RSQRT, b.add(variance, variance_epsilon)))
    if output_range_given:
        low, high = b.const(given_y_min, F32), b.const(given_y_max, F32)
    else:
        low, high = (b.reduce(op, y, range(y.rank)) for op in (REDUCE_MIN, REDUCE_MAX))
    high = b.maximum(high, b.add(low, min_separation))
    return [_quantize_min_first(b, y, low, high, x.dtype), low, high]
