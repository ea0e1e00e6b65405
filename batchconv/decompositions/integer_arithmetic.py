"""Exact integer operations that LiteRT has no kernel for."""

import numpy as np

from batchconv.builder.array_builder import Builder
from batchconv.decompositions.assertions import assert_nonzero, assert_true
from batchconv.ir import Node
from batchconv.ir.types import F32, I32, I64
from batchconv.ops import elementwise as ops
from batchconv.ops.shape import Bitcast

_MAX_QUOTIENT = 2.0**63 - 2.0**39  # the largest float32 that fits int64


def apply_to_words(b: Builder, op: ops.Binary, x: Node, y: Node) -> Node:
    """Apply the bitwise `op` to the two 32-bit words of the 64-bit operands `x` and `y`."""
    return b.emit(Bitcast(x.dtype), b.emit(op, b.emit(Bitcast(I32), x), b.emit(Bitcast(I32), y)))


def bitwise_and(b: Builder, x: Node, y: Node) -> Node:
    """Use (x & y) + ((x ^ y) >> 1) = floor((x + y) / 2), which can be computed without overflow."""
    if x.dtype.itemsize == 8:
        return b.emit(Bitcast(x.dtype), bitwise_and(b, b.emit(Bitcast(I32), x), b.emit(Bitcast(I32), y)))
    dtype, x, y = x.dtype, b.cast(x, I32), b.cast(y, I32)
    half_x, half_y, half_difference = (b.binary(ops.RIGHT_SHIFT, v, 1) for v in (x, y, b.emit(ops.BITWISE_XOR, x, y)))
    carry = b.mul(b.binary(ops.FLOOR_MOD, x, 2), b.binary(ops.FLOOR_MOD, y, 2))
    return b.cast(b.sub(b.add(b.add(half_x, half_y), carry), half_difference), dtype)


def bitwise_or(b: Builder, x: Node, y: Node) -> Node:
    return b.emit(ops.BITWISE_XOR, b.emit(ops.BITWISE_XOR, x, y), bitwise_and(b, x, y))


def emit_power_of_two(b: Builder, exponent: Node, max_exponent: int) -> Node:
    """Return 2 ** `exponent` in its dtype, after clamping it to [0, `max_exponent`] as TensorFlow's shifts do."""
    powers = b.const((np.uint64(1) << np.arange(max_exponent + 1, dtype=np.uint64)).astype(exponent.dtype))
    return b.gather(powers, b.cast(b.clamp(exponent, 0, max_exponent), I32))


def power(b: Builder, x: Node, exponent: Node) -> Node:
    """Exponentiation by squaring, with one step for each possible bit of `exponent`."""
    max_bits = 8 * x.dtype.itemsize - 1
    result = b.const(1, x.dtype)
    if exponent.dtype.kind == "i":
        reason = "an integer cannot be raised to a negative exponent"
        result = assert_true(b, result, b.binary(ops.GREATER_EQUAL, exponent, 0), reason)
    for bit in range(
        max_bits if (exponent_value := exponent.value) is None else int(exponent_value.max(initial=1)).bit_length()
    ):
        low_bits = b.binary(ops.FLOOR_MOD, exponent, 2 << bit) if bit < max_bits - 1 else exponent
        result = b.mul(result, b.select(b.binary(ops.GREATER_EQUAL, low_bits, 1 << bit), x, 1))
        x = b.mul(x, x)
    return result


def divide_int64(b: Builder, x: Node, y: Node, toward_zero: bool) -> Node:
    """Long division. Each float32 estimate determines about 22 bits, so three leave a remainder smaller than `y`."""
    divisor, remainder, digits = b.cast(assert_nonzero(b, y), F32), x, []
    for _ in range(3):
        estimate = b.emit(ops.ROUND, b.div(b.cast(remainder, F32), divisor))
        digits.append(b.cast(b.minimum(estimate, _MAX_QUOTIENT), I64))
        remainder = b.sub(remainder, b.mul(digits[-1], y))
    nearest = b.add(b.add(digits[0], digits[1]), digits[2])
    # The sign of the exact quotient minus `nearest`.
    error_sign = b.mul(b.emit(ops.SIGN, b.cast(remainder, F32)), b.emit(ops.SIGN, divisor))
    if toward_zero:
        overshot = b.binary(ops.LESS, b.mul(error_sign, b.cast(nearest, F32)), 0)
        return b.add(nearest, b.cast(b.select(overshot, error_sign, 0), I64))
    return b.add(nearest, b.cast(b.minimum(error_sign, 0), I64))
