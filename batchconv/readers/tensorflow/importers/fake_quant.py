"""Quantization-aware training ops.

Each is decomposed in TensorFlow's order of operations, because a 1-ULP difference can round a weight to the next
level. A `FakeQuant` node records the quantization parameters if they are constant and a quantizer uses them.
"""

from typing import Any

import numpy as np

from batchconv.builder import Builder
from batchconv.decompositions.special_functions import round_half_up
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.dims import can_equal, normalize_axis
from batchconv.ir.types import F32
from batchconv.ops.elementwise import EQUAL, FLOOR, GREATER, LESS, ROUND
from batchconv.ops.quantization import FakeQuant
from batchconv.ops.reduce import REDUCE_MAX, REDUCE_MIN
from batchconv.options.quantization import INTEGER_MODES
from batchconv.readers.tensorflow.registry import importer


def _create_fake_quant_op(scale: Node, low: Node, high: Node, **fields: Any) -> FakeQuant | None:
    """Return the `FakeQuant` op for `scale` and the real range [`low`, `high`], or None unless all are constant."""
    if scale.value is None or low.value is None or high.value is None or scale.dtype != F32:
        return None
    scales, lows, highs = (array.ravel() for array in np.broadcast_arrays(scale.value, low.value, high.value))
    if not (np.isfinite(scales).all() and (scales > 0).all()):
        return None
    min_levels, max_levels = (tuple(np.rint(bounds / scales).astype(int).tolist()) for bounds in (lows, highs))
    return FakeQuant(tuple(scales.tolist()), min_levels, max_levels, **fields)


def _attach_fake_quant(b: Builder, op: FakeQuant | None, x: Node, rounded: Node) -> Node:
    """Return `rounded` (the fake-quantized `x`), or the equivalent `op` if it is a builtin or the quantizer uses it."""
    mode = b.context.options.quantize
    if op is None or not x.type.ranked:
        return rounded
    if rounded.is_constant:
        return b.emit(op, rounded) if mode in (*INTEGER_MODES, "dynamic") else rounded
    return b.emit(op, x) if op.is_builtin or mode in INTEGER_MODES else rounded


def _emit_fake_quant(b: Builder, x: Node, low: Node, high: Node, bits: int, narrow_range: bool, divides: bool) -> Node:
    if not 2 <= bits <= 16:
        raise DiagnosticError(f"num_bits must be from 2 to 16; got {bits}")
    lows, highs = low.value, high.value
    if lows is not None and highs is not None and not ((lows < highs) | ((lows == 0) & (highs == 0))).all():
        raise DiagnosticError(f"min must be less than max; max - min is {(highs - lows).min()}")
    min_level, max_level = int(narrow_range), 2**bits - 1
    # The range [0, 0] yields zeros, which any scale represents.
    empty = b.binary(EQUAL, low, high)
    width = b.select(empty, 1.0, b.sub(high, low))
    scale, inverse_scale = b.div(width, max_level - min_level), b.div(max_level - min_level, width)
    zero_point = round_half_up(b, b.clamp(b.sub(min_level, b.div(low, scale)), min_level, max_level))
    nudged_min, nudged_max = (
        b.mul(b.sub(min_level, zero_point), scale),
        b.select(empty, 0.0, b.mul(b.sub(max_level, zero_point), scale)),
    )
    shifted = b.sub(b.clamp(x, nudged_min, nudged_max), nudged_min)
    levels = b.sub(b.div(shifted, scale) if divides else b.mul(shifted, inverse_scale), b.sub(zero_point, min_level))
    rounded = b.mul(b.emit(FLOOR, b.add(levels, 0.5)), scale)
    trained_range = (
        None if None in (low.scalar, high.scalar) or low.scalar == high.scalar else (low.scalar, high.scalar)
    )
    axis = x.rank - 1 if low.rank else 0
    op = _create_fake_quant_op(
        scale, nudged_min, nudged_max, bits=bits, narrow_range=narrow_range, axis=axis, range=trained_range
    )
    return _attach_fake_quant(b, op, x, rounded)


@importer("FakeQuantWithMinMaxArgs", any_rank=True)
def fake_quant_args(
    b: Builder, x: Node, *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Node:
    return _emit_fake_quant(b, x, b.const(min, F32), b.const(max, F32), num_bits, narrow_range, divides=False)


@importer("FakeQuantWithMinMaxVars", any_rank=True)
def fake_quant_vars(
    b: Builder, x: Node, low: Node, high: Node, *, num_bits: int = 8, narrow_range: bool = False
) -> Node:
    if low.rank or high.rank:
        raise DiagnosticError(f"min and max must be scalars; got {low.type} and {high.type}")
    return _emit_fake_quant(b, x, low, high, num_bits, narrow_range, divides=True)


@importer("FakeQuantWithMinMaxVarsPerChannel")
def fake_quant_per_channel(
    b: Builder, x: Node, low: Node, high: Node, *, num_bits: int = 8, narrow_range: bool = False
) -> Node:
    _require_per_channel_bounds(x, normalize_axis(-1, x.rank), low, high)
    return _emit_fake_quant(b, x, low, high, num_bits, narrow_range, divides=False)


def _require_per_channel_bounds(x: Node, axis: int, *bounds: Node) -> None:
    for bound in bounds:
        if bound.rank != 1 or not can_equal(bound.shape[0], x.shape[axis]):
            raise DiagnosticError(
                f"the range {bound.type} must have one value for each index on axis {axis} of {x.type}"
            )


@importer("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def quantize_and_dequantize(
    b: Builder,
    x: Node,
    low: Node,
    high: Node,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,  # -1 means per-tensor, not the last axis
) -> Node:
    if not 0 < num_bits < 62:
        raise DiagnosticError(f"num_bits must be from 1 to 61; got {num_bits}")
    if axis != -1:
        axis = normalize_axis(axis, x.rank)
    if not range_given:
        other_axes = [other for other in range(x.rank) if other != axis]
        low, high = (b.reduce(op, x, other_axes) if other_axes else x for op in (REDUCE_MIN, REDUCE_MAX))
    elif low.value is not None and high.value is not None and (low.value > high.value).any():
        raise DiagnosticError(
            f"input_min must not exceed input_max; input_max - input_min is {(high.value - low.value).min()}"
        )
    if axis != -1:
        _require_per_channel_bounds(x, axis, low, high)
        low, high = (b.expand_dims(bound, *range(1, x.rank - axis)) for bound in (low, high))
    min_level = int(narrow_range) - 2 ** (num_bits - 1) if signed_input else 0
    max_level = 2 ** (num_bits - signed_input) - 1

    def compute_inverse_scale(level: int, bound: Node) -> Node:
        return b.select(b.binary(GREATER, b.mul(bound, level), 0), b.div(level, bound), float(np.finfo(F32).max))

    # The bound that needs the larger scale determines it; the other bound is extended to the last level.
    from_low, from_high = compute_inverse_scale(min_level, low), compute_inverse_scale(max_level, high)
    use_low = b.binary(LESS, from_low, from_high)
    scale = b.select(use_low, b.div(low, min_level or 1), b.div(high, max_level))
    nudged_min, nudged_max = (
        b.select(use_low, low, b.mul(scale, min_level)),
        b.select(use_low, b.mul(scale, max_level), high),
    )
    levels = b.mul(b.clamp(x, nudged_min, nudged_max) if range_given else x, b.minimum(from_low, from_high))
    half_to_even = round_mode == "HALF_TO_EVEN"
    rounded = b.mul(b.emit(ROUND, levels) if half_to_even else round_half_up(b, levels), scale)
    fields = {"bits": num_bits, "narrow_range": narrow_range, "axis": max(axis, 0), "half_to_even": half_to_even}
    return _attach_fake_quant(
        b, _create_fake_quant_op(scale, nudged_min, nudged_max, **fields) if num_bits <= 16 else None, x, rounded
    )


@importer("QuantizeAndDequantizeV3")
def quantize_and_dequantize_v3(
    b: Builder,
    x: Node,
    low: Node,
    high: Node,
    num_bits: Node,
    *,
    signed_input: bool = True,
    range_given: bool = True,
    narrow_range: bool = False,
    axis: int = -1,
) -> Node:
    bits = num_bits.require_int("num_bits")
    return quantize_and_dequantize(
        b,
        x,
        low,
        high,
        signed_input=signed_input,
        num_bits=bits,
        range_given=range_given,
        narrow_range=narrow_range,
        axis=axis,
    )


@importer("QuantizeAndDequantize")
def quantize_and_dequantize_v1(
    b: Builder,
    x: Node,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    input_min: float = 0.0,
    input_max: float = 0.0,
) -> Node:
    low, high = b.const(input_min, x.dtype), b.const(input_max, x.dtype)
    return quantize_and_dequantize(
        b, x, low, high, signed_input=signed_input, num_bits=num_bits, range_given=range_given
    )
