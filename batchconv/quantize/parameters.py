"""Converting ranges to scales and zero points."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, QuantizationParameters
from batchconv.ir.types import F32, I16, U8
from batchconv.ops.quantization import FakeQuant

MIN_SCALE = 1e-18  # the product of two is still a normal float32


class Range(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    def clamp_to(self, other: "Range") -> "Range":
        return Range(*(min(max(end, other.low), other.high) for end in self))

    @staticmethod
    def from_union(ranges: Sequence["Range"]) -> "Range":
        return Range(min(part.low for part in ranges), max(part.high for part in ranges)) if ranges else Range()


def get_integer_limits(dtype: DType) -> tuple[int, int]:
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


def create_per_tensor_quantization(scale: float, zero_point: int, narrow_range: bool = False) -> QuantizationParameters:
    return QuantizationParameters((float(F32.type(scale)),), (zero_point,), narrow_range=narrow_range)


def compute_range_quantization(range: Range, dtype: DType) -> QuantizationParameters:
    """Return parameters for `dtype` that cover `range` and represent zero exactly."""
    low, high = min(range.low, 0.0), max(range.high, 0.0)
    if high - low < MIN_SCALE * 65536:  # only zeros were observed
        low, high = -1.0, 1.0
    min_level, max_level = get_integer_limits(dtype)
    if dtype == I16:
        return create_per_tensor_quantization(max(-low, high) / max_level, 0)
    scale = (high - low) / (max_level - min_level)
    return create_per_tensor_quantization(scale, round(min_level - low / scale))


def get_representable_range(quant: QuantizationParameters, dtype: DType) -> Range:
    return Range(*((level - quant.zero_points[0]) * quant.scales[0] for level in get_integer_limits(dtype)))


def get_qat_range(op: FakeQuant) -> Range:
    return Range.from_union([Range(low * s, high * s) for s, low, high in zip(op.scales, op.lowest, op.highest)])


def get_qat_quantization(op: FakeQuant, dtype: DType) -> QuantizationParameters | None:
    """Return parameters with the levels of the per-tensor `op`, or None if `dtype` has too few levels."""
    (scale,), (lowest,), (highest,) = op.scales, op.lowest, op.highest
    min_level, max_level = get_integer_limits(dtype)
    zero_point = 0 if dtype == I16 else min_level + op.narrow_range - lowest
    if not min_level <= lowest + zero_point <= highest + zero_point <= max_level:
        return None
    quant = create_per_tensor_quantization(scale, zero_point, op.narrow_range)
    return quant._replace(range=op.range or get_qat_range(op)) if dtype == U8 else quant


def compute_stats_quantization(mean: float, deviation: float, dtype: DType) -> QuantizationParameters:
    min_level, max_level = get_integer_limits(dtype)
    if not min_level <= mean <= max_level or (dtype == I16 and mean):
        raise DiagnosticError(f"a mean of {mean} cannot be the zero point of {dtype}")
    return create_per_tensor_quantization(1 / deviation, math.floor(mean + 0.5))


def shift_zero_point(quant: QuantizationParameters, source: DType, target: DType) -> QuantizationParameters:
    """Return `quant` with its zero point shifted from the dtype `source` to `target`."""
    return quant._replace(
        zero_points=(quant.zero_points[0] + get_integer_limits(target)[0] - get_integer_limits(source)[0],)
    )


def widen_to_int16(quant: QuantizationParameters) -> QuantizationParameters:
    """Return int16 parameters that represent every level of the int8 `quant` exactly."""
    return create_per_tensor_quantization(quant.scales[0] / 128, 0)


def has_same_levels(a: QuantizationParameters | None, b: QuantizationParameters | None) -> bool:
    return a is not None and b is not None and a[:2] == b[:2]
