"""What is known of a float64 tensor's values, and of the error with which float32 arithmetic computes them.

Errors are relative, in units of float32's rounding error, 2**-24. A function returns None where it finds no bound.
"""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchconv.ir import DType
from batchconv.ir.types import BF16, BOOL, C64, F16, F32
from gpu_kernels import HostArray

FLOAT32_MAX, FLOAT32_MIN = (2 - 2**-23) * 2.0**127, 2.0**-126  # smaller values are flushed to zero
MAX_ERROR = 8  # four units in the last place, as float32's own transcendental kernels have

_MAX_CONTIGUOUS_INTEGER = 2**24
_NEGLIGIBLE = 2.0**-26  # a term of this relative size does not change a float32 sum


class Bounds(NamedTuple):
    """The defaults describe an arbitrary float64 tensor, such as an input."""

    min_magnitude: float = 0.0  # of the nonzero values
    max_magnitude: float = math.inf  # of the finite values; infinite if they are arbitrary
    error: float = 1  # of the values within float32's range, once they are in float32
    is_exact: bool = True  # whether the converted model has the source's float64 values
    is_integer: bool = False
    is_nonnegative: bool = False
    is_nonzero: bool = False

    @property
    def may_overflow(self) -> bool:
        return self.max_magnitude > FLOAT32_MAX

    @property
    def may_underflow(self) -> bool:
        return self.min_magnitude < FLOAT32_MIN

    @property
    def is_in_range(self) -> bool:
        return not (self.may_overflow or self.may_underflow)

    @property
    def is_float32(self) -> bool:
        """Whether float32 holds every value exactly."""
        return self.is_in_range and not self.error


def compute_dtype_bounds(dtype: DType) -> Bounds:
    if dtype in (F16, BF16, F32, C64):
        return Bounds(FLOAT32_MIN, 65504.0 if dtype == F16 else FLOAT32_MAX, error=0)
    if dtype.kind not in "biu":
        return Bounds()
    maximum = 1.0 if dtype == BOOL else float(np.iinfo(dtype).max + 1)
    error = int(maximum > _MAX_CONTIGUOUS_INTEGER)
    return Bounds(1, maximum, error, is_integer=True, is_nonnegative=dtype.kind != "i")


def compute_constant_bounds(value: HostArray) -> Bounds:
    magnitudes = np.abs(value[np.isfinite(value) & (value != 0)])
    return Bounds(
        float(magnitudes.min(initial=FLOAT32_MAX)),
        float(magnitudes.max(initial=0)),
        error=int(not np.array_equal(value.astype(F32), value, equal_nan=True)),
        is_integer=bool((value % 1 == 0).all()),
        is_nonnegative=bool((value >= 0).all()),
        is_nonzero=bool(value.all()),
    )


def join(operands: Sequence[Bounds]) -> Bounds:
    """The bounds of a tensor whose elements are zeros or elements of the operands."""
    return Bounds(
        min(x.min_magnitude for x in operands),
        max(x.max_magnitude for x in operands),
        max(x.error for x in operands),
        all(x.is_exact for x in operands),
        all(x.is_integer for x in operands),
        all(x.is_nonnegative for x in operands),
    )


def make_result_bounds(
    min_magnitude: float, max_magnitude: float, error: float, is_nonnegative: bool, is_nonzero: bool = False
) -> Bounds:
    """The bounds of a value that float32 arithmetic computes."""
    max_magnitude = min(max_magnitude, sys.float_info.max)
    bounds = Bounds(min_magnitude, max_magnitude, error, is_nonnegative=is_nonnegative, is_nonzero=is_nonzero)
    return bounds._replace(is_exact=bounds.is_float32)


def _compute_integer_bounds(max_magnitude: float, *operands: Bounds) -> Bounds | None:
    """The bounds of a sum or product of integers, if float32 computes it exactly."""
    if max_magnitude > _MAX_CONTIGUOUS_INTEGER or not all(x.is_integer and x.is_float32 for x in operands):
        return None
    return Bounds(1, max_magnitude, 0, is_integer=True, is_nonnegative=all(x.is_nonnegative for x in operands))


def negate(x: Bounds) -> Bounds:
    return x._replace(is_nonnegative=False)


def add(x: Bounds, y: Bounds) -> Bounds | None:
    max_magnitude = x.max_magnitude + y.max_magnitude
    if integers := _compute_integer_bounds(max_magnitude, x, y):
        return integers
    is_nonnegative = x.is_nonnegative and y.is_nonnegative
    if (x.error or y.error) and not is_nonnegative:  # cancellation amplifies the operands' errors without limit
        return None
    # A nonzero sum is at least the spacing of float32 values around either nonzero term.
    lower_bounds = [term.min_magnitude for term in (x, y) if term.is_nonzero] or [min(x.min_magnitude, y.min_magnitude)]
    min_magnitude = max(lower_bounds) * (1 if is_nonnegative else _NEGLIGIBLE)
    for term, other in ((x, y), (y, x)):
        if term.may_overflow and other.max_magnitude > FLOAT32_MAX * _NEGLIGIBLE:
            return None
        if term.may_underflow and not (other.is_nonzero and other.min_magnitude * _NEGLIGIBLE > FLOAT32_MIN):
            return None
    return make_result_bounds(min_magnitude, max_magnitude, max(x.error, y.error) + 1, is_nonnegative)


def multiply(x: Bounds, y: Bounds) -> Bounds | None:
    max_magnitude = x.max_magnitude * y.max_magnitude
    if integers := _compute_integer_bounds(max_magnitude, x, y):
        return integers
    for factor, other in ((x, y), (y, x)):  # the other factor must not bring a lost value back into range
        if factor.may_overflow and not (other.is_nonzero and other.min_magnitude >= 1):
            return None
        if factor.may_underflow and other.max_magnitude > 1:
            return None
    error = x.error + y.error + (not (_is_power_of_two(x) or _is_power_of_two(y)))
    is_nonnegative, is_nonzero = x.is_nonnegative and y.is_nonnegative, x.is_nonzero and y.is_nonzero
    return make_result_bounds(x.min_magnitude * y.min_magnitude, max_magnitude, error, is_nonnegative, is_nonzero)


def _is_power_of_two(x: Bounds) -> bool:
    return x.min_magnitude == x.max_magnitude and math.frexp(x.max_magnitude)[0] == 0.5


def divide(x: Bounds, y: Bounds) -> Bounds | None:
    if not y.is_in_range or not y.max_magnitude or (x.may_underflow and not y.is_nonzero):
        return None
    error = y.error + (not _is_power_of_two(y))  # of the reciprocal, by which rewrite rules may multiply
    return multiply(
        x, make_result_bounds(1 / y.max_magnitude, 1 / y.min_magnitude, error, y.is_nonnegative, y.is_nonzero)
    )


def compute_square(x: Bounds) -> Bounds | None:
    result = multiply(x, x)
    return result and result._replace(is_nonnegative=True)


def compute_square_root(x: Bounds) -> Bounds | None:
    if not x.is_in_range:
        return None
    return make_result_bounds(
        math.sqrt(x.min_magnitude), math.sqrt(x.max_magnitude), x.error / 2 + 2, True, x.is_nonzero
    )


def add_terms(x: Bounds, count: float) -> Bounds | None:
    """The sum of at most `count` elements of `x`, in any order."""
    if count <= 2:
        return add(x, x)
    if integers := _compute_integer_bounds(x.max_magnitude * count, x):
        return integers
    if not (x.is_nonnegative and x.is_in_range):
        return None
    return make_result_bounds(x.min_magnitude, x.max_magnitude * count, x.error + count - 1, True)
