"""Conversion between the integers of a quantized tensor and the real values that they represent."""

from batchconv.ir.types import F32, I4, I8, TensorType
from gpu_kernels import Array, ArrayModule


def _get_scales_and_zero_points(xp: ArrayModule, type: TensorType, rank: int) -> tuple[Array, Array]:
    quant = type.quant
    assert quant is not None
    if quant.block_scales is not None:
        return xp.repeat(xp.asarray(quant.block_scales, F32), quant.block_size, -1), 0
    shape = [-1 if axis == quant.axis and len(quant.scales) > 1 else 1 for axis in range(rank)]
    return xp.asarray(quant.scales, F32).reshape(shape), xp.asarray(quant.zero_points, F32).reshape(shape)


def dequantize_array(xp: ArrayModule, quantized: Array, type: TensorType) -> Array:
    if type.quant is None:
        return quantized
    scales, zero_points = _get_scales_and_zero_points(xp, type, quantized.ndim)
    real = quantized.astype(F32)
    if any(type.quant.zero_points):
        real -= zero_points
    real *= scales
    return real


def quantize_array(xp: ArrayModule, real: Array, type: TensorType) -> Array:
    if type.quant is None:
        return real
    scales, zero_points = _get_scales_and_zero_points(xp, type, real.ndim)
    low, high = (-8, 7) if type.dtype == I4 else (xp.iinfo(type.dtype).min, xp.iinfo(type.dtype).max)
    quantized = xp.asarray(real / scales)
    xp.rint(quantized, out=quantized)
    quantized += zero_points
    xp.clip(quantized, low, high, out=quantized)
    return quantized.astype(I8 if type.dtype == I4 else type.dtype)
