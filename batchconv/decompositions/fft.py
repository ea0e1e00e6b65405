"""Fourier transforms over the last axes, of any length: the builtin where it applies, and otherwise matrix products."""

import math
from collections.abc import Sequence

import numpy as np

from batchconv.builder.array_builder import Builder, Size
from batchconv.decompositions.complex_numbers import Parts, get_real_and_imaginary, join, multiply
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import DType, Node
from batchconv.ir.types import F32
from batchconv.ops import elementwise as ops
from batchconv.ops.complex import Rfft2D
from batchconv.ops.linear import BatchMatMul
from gpu_kernels import HostArray

type Signal = tuple[Node, ...]  # a real part, and an imaginary one unless it is zero

_MAX_LENGTH = 1 << 22  # twiddle tables grow with the length, and a small file can declare any length
_MAX_MATRIX_LENGTH = 512  # longer transforms are factored, to avoid quadratic file size and cost
_MAX_COMPACT_MATRIX_LENGTH = 64  # the same limit, for a microcontroller's flash


def emit_fft(b: Builder, z: Node, lengths: Sequence[Size], inverse: bool = False) -> Node:
    return join(b, *_transform_axes(b, get_real_and_imaginary(b, z), lengths, 0, inverse))


def emit_rfft(b: Builder, x: Node, lengths: Sequence[Size]) -> Node:
    *outer, last = lengths
    uses_builtin = x.dtype == F32 and _is_power_of_two(last)
    if uses_builtin and len(outer) == 1 and (outer[0] == 1 or _is_power_of_two(outer[0])):
        return b.emit(Rfft2D(), x, b.to_vector(lengths))
    if uses_builtin:
        spectrum = b.squeeze(b.emit(Rfft2D(), b.expand_dims(x, -2), b.to_vector([1, last])), -2)
    else:
        spectrum = join(b, *_emit_dft(b, (x,), last, _count_bins(b, last), inverse=False))
    return (
        join(b, *_transform_axes(b, get_real_and_imaginary(b, spectrum), outer, 1, inverse=False))
        if outer
        else spectrum
    )


def emit_real_valued_rfft(b: Builder, x: Node, lengths: Sequence[int]) -> Parts:
    """Like `emit_rfft`, without the builtin. Shorter transforms are factored too, to keep the matrices small."""
    *outer, last = lengths
    is_factored = last > _MAX_COMPACT_MATRIX_LENGTH and _is_power_of_two(last)
    spectrum = (_emit_factored_dft if is_factored else _emit_dft)(b, (x,), last, last // 2 + 1, inverse=False)
    real, imaginary = _transform_axes(b, spectrum, outer, 1, inverse=False)
    return real, imaginary


def emit_irfft(b: Builder, z: Node, lengths: Sequence[Size]) -> Node:
    """Each bin that is not self-conjugate also represents its conjugate, which doubles its real part."""
    *outer, last = lengths
    bins = _count_bins(b, last)
    signal = _transform_axes(
        b, tuple(_resize_last_axis(b, part, bins) for part in get_real_and_imaginary(b, z)), outer, 1, inverse=True
    )
    is_self_conjugate = b.binary(ops.EQUAL, b.emit(ops.FLOOR_MOD, b.mul(b.arange(bins), 2), b.to_scalar(last)), 0)
    counts = b.select(is_self_conjugate, b.const(1, signal[0].dtype), 2)
    return _emit_dft(b, tuple(b.mul(part, counts) for part in signal), last, last, inverse=True)[0]


def _is_power_of_two(length: Size) -> bool:
    return isinstance(length, int) and length > 1 and length.bit_count() == 1


def _count_bins(b: Builder, length: Size) -> Size:
    return length // 2 + 1 if isinstance(length, int) else b.add(b.binary(ops.FLOOR_DIV, length, 2), 1)


def _transform_axes(b: Builder, signal: Signal, lengths: Sequence[Size], skipped: int, inverse: bool) -> Signal:
    """Transforms the axes that come before the last `skipped`."""
    for axis, length in enumerate(lengths, -len(lengths) - skipped):
        moved = _emit_dft(b, tuple(b.move_axis(part, axis, -1) for part in signal), length, length, inverse)
        signal = tuple(b.move_axis(part, -1, axis) for part in moved)
    return signal


def _resize_last_axis(b: Builder, x: Node, length: Size) -> Node:
    """Truncate or pad the last axis of `x` to `length`."""
    input_length = b.get_dim(x, -1)
    if input_length == length:
        return x
    if isinstance(input_length, int) and isinstance(length, int) and input_length > length:
        return b.narrow(x, -1, None, length)
    x = b.pad(x, [(0, 0)] * (x.rank - 1) + [(0, b.maximum(b.sub(b.to_scalar(length), b.to_scalar(input_length)), 0))])
    return x if x.shape[-1] == length else b.slice(x, [0] * x.rank, [-1] * (x.rank - 1) + [length])


def _emit_complex_constant(b: Builder, values: HostArray, dtype: DType) -> Parts:
    return b.const(values.real.astype(dtype)), b.const(values.imag.astype(dtype))


def _compute_roots_of_unity(exponents: HostArray, order: int, inverse: bool) -> HostArray:
    """Powers of a root of unity. Those on the axes are exact, so that a real bin has an angle of exactly 0 or pi."""
    table = np.exp((2j if inverse else -2j) * np.pi * np.arange(order) / order).round(15) + 0.0
    return np.asarray(table[exponents % order])


def _emit_dft(b: Builder, signal: Signal, length: Size, count: Size, inverse: bool) -> Parts:
    """Return the first `count` DFT bins of the last axis, which is truncated or padded to `length`."""
    input_length, dtype = signal[0].shape[-1], signal[0].dtype
    if isinstance(length, int) and isinstance(count, int):
        if length > _MAX_MATRIX_LENGTH:
            return _emit_factored_dft(b, signal, length, count, inverse)
        rows: Size = min(input_length, length) if isinstance(input_length, int) else length
        roots = _compute_roots_of_unity(np.outer(range(rows), range(count)), length, inverse)  # type: ignore[arg-type]
        matrix = _emit_complex_constant(b, roots / length if inverse else roots, dtype)
    else:
        rows, size = length, b.cast(b.to_scalar(length), dtype)
        exponents = b.emit(
            ops.FLOOR_MOD, b.mul(b.expand_dims(b.arange(length), 1), b.arange(count)), b.to_scalar(length)
        )
        angles = b.mul(b.cast(exponents, dtype), b.div(math.tau if inverse else -math.tau, size))
        cosines, sines = b.emit(ops.COS, angles), b.emit(ops.SIN, angles)
        matrix = (b.div(cosines, size), b.div(sines, size)) if inverse else (cosines, sines)
    real, *imaginary = (
        [_multiply_by_matrix(b, _resize_last_axis(b, part, rows), factor) for factor in matrix] for part in signal
    )
    if not imaginary:
        return real[0], real[1]
    return b.sub(real[0], imaginary[0][1]), b.add(real[1], imaginary[0][0])


def _multiply_by_matrix(b: Builder, x: Node, matrix: Node) -> Node:
    if x.rank == 1:
        return b.squeeze(_multiply_by_matrix(b, b.expand_dims(x, 0), matrix), 0)
    return b.emit(BatchMatMul(), x, matrix)


def _emit_factored_dft(b: Builder, signal: Signal, length: int, count: int, inverse: bool) -> Parts:
    if length > _MAX_LENGTH:
        raise DiagnosticError(f"a transform of {length:,} points exceeds the limit of {_MAX_LENGTH:,}")
    batch = b.get_dims(signal[0])[:-1]
    rows = tuple(b.reshape(_resize_last_axis(b, part, length), [b.multiply_sizes(batch), length]) for part in signal)
    factor = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    spectrum = (
        _emit_cooley_tukey(b, rows, factor, length // factor, inverse)
        if factor > 1
        else _emit_bluestein(b, rows, length, inverse)
    )
    real, imaginary = (b.reshape(_resize_last_axis(b, part, count), [*batch, count]) for part in spectrum)
    return real, imaginary


def _emit_cooley_tukey(b: Builder, rows: Signal, first: int, second: int, inverse: bool) -> Signal:
    def swap_axes(signal: Signal) -> Signal:
        return tuple(b.transpose(part, (0, 2, 1)) for part in signal)

    batch, length = b.get_dim(rows[0], 0), first * second
    inner = _emit_dft(
        b, swap_axes(tuple(b.reshape(part, [batch, first, second]) for part in rows)), first, first, inverse
    )
    twiddles = _emit_complex_constant(
        b, _compute_roots_of_unity(np.outer(range(second), range(first)), length, inverse), rows[0].dtype
    )
    outer = _emit_dft(b, swap_axes(multiply(b, inner, twiddles)), second, second, inverse)
    return tuple(b.reshape(part, [batch, length]) for part in swap_axes(outer))


def _emit_bluestein(b: Builder, rows: Signal, length: int, inverse: bool) -> Signal:
    """Compute a prime-length DFT as a convolution with a chirp, using power-of-two transforms."""
    dtype, padded = rows[0].dtype, 1 << (2 * length - 2).bit_length()
    chirp = _compute_roots_of_unity(np.arange(length) ** 2, 2 * length, inverse)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    factors = _emit_complex_constant(b, chirp, dtype)
    chirped = multiply(b, (rows[0], rows[1]), factors) if rows[1:] else tuple(b.mul(rows[0], f) for f in factors)
    response = _emit_complex_constant(b, np.fft.fft(kernel) / (length if inverse else 1), dtype)
    product = multiply(b, _emit_dft(b, chirped, padded, padded, inverse=False), response)
    return multiply(b, _emit_dft(b, product, padded, length, inverse=True), factors)
