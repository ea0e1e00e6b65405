"""Quantizing constants. Without calibration, each result is a lazy constant that the writer evaluates."""

import math

import numpy as np

from batchconv.builder import Builder
from batchconv.ir import DType, Node, QuantizationParameters
from batchconv.ir.types import F16, F32, I4, I8, U8
from batchconv.ops.convolution import DepthwiseConv2D
from batchconv.ops.linear import WeightedOp
from batchconv.ops.quantization import FakeQuant
from batchconv.quantize.parameters import (
    MIN_SCALE,
    Range,
    compute_range_quantization,
    get_integer_limits,
    get_qat_quantization,
)
from gpu_kernels import ArrayModule, Device, HostArray, LazyConstant, Step, to_device, to_host
from gpu_kernels.rounding import round_balanced, round_compensating

_JOB = "weight_ranges"
_FLOAT16_PEAKS = Range(2.0**-11, float(np.finfo(F16).max))  # below it, most values would be subnormal
MAX_COMPENSATED_ROUNDING_SIZE = 1 << 22
_MIN_SCALE_RATIO = 1e-9


def get_lazy_constant(constant: Node) -> LazyConstant:
    assert constant.constant_data is not None
    return LazyConstant.from_value(constant.constant_data)


def _reshape_for_axis(values: object, axis: int, rank: int) -> HostArray:
    array = np.asarray(values, F32)
    return array.reshape(()) if array.size == 1 else array.reshape(-1, *[1] * (rank - 1 - axis))


def _compute_max_magnitudes(lazy_constant: LazyConstant, axis: int | None, device: Device) -> HostArray:
    reduced_axes = tuple(other for other in range(len(lazy_constant.shape)) if other != axis)
    return device.reduce("max", lazy_constant.append_step(Step("abs", F32)), reduced_axes, _JOB).ravel()


def compute_weight_quantization(
    constant: Node, axis: int | None, dtype: DType, fake_quant: FakeQuant | None, device: Device
) -> QuantizationParameters | None:
    """Return symmetric int8 parameters along `axis`, or TOCO's 1 to 255 for uint8. None if a value is not finite."""
    lazy_constant = get_lazy_constant(constant)
    if dtype == U8:
        if fake_quant and not fake_quant.per_channel and (quant := get_qat_quantization(fake_quant, U8)):
            return quant
        ends = (device.reduce(end, lazy_constant, tuple(range(constant.rank)), _JOB).item() for end in ("min", "max"))
        if not (value_range := Range(*ends)).is_finite:
            return None
        low, high = min(value_range.low, 0), max(value_range.high, 0)
        scale = (
            max((high - low) / 254, MIN_SCALE) if high > low else compute_range_quantization(value_range, U8).scales[0]
        )
        return QuantizationParameters((float(F32.type(scale)),), (round(1 - low / scale),), 0, True, (low, high))
    peaks = _compute_max_magnitudes(lazy_constant, axis, device)
    if not np.isfinite(peaks).all():
        return None
    scales = np.maximum(peaks / 127, max(peaks.max() * _MIN_SCALE_RATIO, MIN_SCALE))
    if fake_quant and (not fake_quant.per_channel or fake_quant.axis == axis):
        # Where the QAT levels fit around a zero point of 0, reuse their scale, so that no weight changes.
        steps = np.asarray(fake_quant.scales)
        scales = np.where(peaks / steps < 127.5, steps, scales)
    return QuantizationParameters(
        tuple(scales.astype(F32).tolist()), (0,) * len(scales), axis if axis and len(scales) > 1 else 0, True
    )


def get_level_range(quant: QuantizationParameters, dtype: DType) -> tuple[int, int]:
    min_level, max_level = get_integer_limits(dtype)
    return min_level + quant.narrow_range, max_level


def quantize_lazily(
    lazy_constant: LazyConstant, quant: QuantizationParameters, dtype: DType, clips: bool = True
) -> LazyConstant:
    scales = _reshape_for_axis(quant.scales, quant.axis, len(lazy_constant.shape))
    lazy_constant = lazy_constant.append_step(Step("div", F32, scales)).append_step(Step("round", F32))
    if zero_point := quant.zero_points[0]:
        lazy_constant = lazy_constant.append_step(Step("add", F32, np.asarray(zero_point, F32)))
    for operation, level in zip(("maximum", "minimum"), get_level_range(quant, dtype)) if clips else ():
        lazy_constant = lazy_constant.append_step(Step(operation, F32, np.asarray(level, F32)))
    return lazy_constant.append_step(Step("cast", dtype))


def round_weights_data_free(
    lazy_constant: LazyConstant, quant: QuantizationParameters, dtype: DType, channel_axis: int
) -> HostArray:
    """Round `lazy_constant` so that errors cancel within windows and rows.

    `channel_axis` is the output channel axis.
    """
    levels = np.moveaxis(
        lazy_constant.compute() / _reshape_for_axis(quant.scales, quant.axis, len(lazy_constant.shape)), channel_axis, 0
    )
    depth = levels.shape[-1] if channel_axis == 0 else 1
    rounded = round_balanced(np, np.ascontiguousarray(levels).reshape(len(levels), -1, depth)).reshape(levels.shape)
    stored: HostArray = np.clip(rounded + quant.zero_points[0], *get_level_range(quant, dtype)).astype(dtype)
    return np.moveaxis(stored, 0, channel_axis)


def convert_weights_to_float16(b: Builder, constant: Node) -> Node | None:
    """Return `constant` as float16, or None if its magnitude is outside float16's range."""
    lazy_constant = get_lazy_constant(constant)
    peak = _compute_max_magnitudes(lazy_constant, None, b.context.device).item()
    return (
        b.const(lazy_constant.append_step(Step("cast", F16)))
        if _FLOAT16_PEAKS.low <= peak <= _FLOAT16_PEAKS.high
        else None
    )


def quantize_weights_to_int4(b: Builder, constant: Node, block_size: int) -> Node | None:
    """Quantize `constant` [out, in] with a scale per `block_size` columns. None if float16 cannot hold the scales."""
    device, rows = b.context.device, get_lazy_constant(constant).shape[0]
    blocks = get_lazy_constant(constant).rearrange_elements(lambda array: array.reshape(rows, -1, block_size))
    low, high = (device.reduce(end, blocks, (2,), _JOB) for end in ("min", "max"))
    # Half a step beyond the outermost levels, -8 and 7, still rounds to them with no more error than any value has.
    scales = np.maximum(low / -8.5, high / 7.5)
    if not _FLOAT16_PEAKS.low / 8 <= scales.max() <= _FLOAT16_PEAKS.high / 2:
        return None
    # XNNPACK stores the scales as bfloat16, so round them to that precision.
    fractions, exponents = np.frexp(np.maximum(scales, np.finfo(F16).smallest_normal))
    scales = np.ldexp(np.ceil(fractions * 256) / 256, exponents).astype(F32)
    levels = blocks.append_step(Step("div", F32, scales)).append_step(Step("round", F32))
    levels = levels.append_step(Step("minimum", F32, np.asarray(7, F32))).append_step(
        Step("maximum", F32, np.asarray(-8, F32))
    )
    stored = device.evaluate(levels.append_step(Step("cast", I8))).reshape(rows, -1)
    stored &= 0xF
    quant = QuantizationParameters((), (), block_size=block_size, block_scales=scales[..., 0].astype(F16))
    return b.const(stored.view(I4), quant=quant)


def round_weights_with_calibration(
    xp: ArrayModule, op: WeightedOp, weights: HostArray, quant: QuantizationParameters, dtype: DType, patches: HostArray
) -> tuple[HostArray, HostArray]:
    """Round `weights` with error compensation on `patches`. Also return the mean error of each output channel."""
    scales, (min_level, max_level), zero_point = (
        xp.asarray(quant.scales, F32),
        get_level_range(quant, dtype),
        quant.zero_points[0],
    )
    rows, taps, channels = patches.shape
    depthwise = isinstance(op, DepthwiseConv2D)
    groups = channels if depthwise else channels // weights.shape[-1]
    inputs = xp.asarray(patches).reshape(rows, taps, groups, -1).transpose(0, 2, 1, 3).reshape(rows, groups, -1)
    # As [groups, in, out]. In both kinds of layer, output channels are ordered by group, then by `out`.
    levels = xp.moveaxis(to_device(xp, weights), op.channel_axis, -1) / scales
    moved_shape = levels.shape
    levels = levels.reshape(math.prod(moved_shape[:-1]), groups, -1).transpose(1, 0, 2)
    if weights.size <= MAX_COMPENSATED_ROUNDING_SIZE:
        rounded = round_compensating(
            xp, levels, inputs, F32.type(min_level - zero_point), F32.type(max_level - zero_point)
        )
    else:
        rounded = xp.clip(xp.rint(levels), min_level - zero_point, max_level - zero_point)
    mean_error = (inputs.mean(0)[:, None] @ (rounded - levels)).ravel() * scales
    stored = (rounded + zero_point if zero_point else rounded).astype(dtype).transpose(1, 0, 2).reshape(moved_shape)
    return to_host(xp.moveaxis(stored, -1, op.channel_axis)), to_host(mean_error)
