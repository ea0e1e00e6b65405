"""Error metrics and tolerances for comparing two tensors."""

from typing import NamedTuple

import numpy as np

from batchconv.ir import DType
from batchconv.ir.types import BF16, F16, F32, FLOATS, STRING
from gpu_kernels import HostArray

QUANTIZED_NOISE = 0.05  # between two integer implementations of one model
_ABSOLUTE_TOLERANCE = 1e-30
_MIN_SCALE = 1e-3  # so that rounding noise around zero is not used as the scale of the error


class Difference(NamedTuple):
    error: float  # relative to the maximum absolute expected value; infinite if the tensors cannot be compared
    description: str


def get_tolerance(dtypes: set[DType]) -> float:
    """Return the relative error that rounding can cause in a graph that computes in `dtypes`."""
    return 1e-1 if BF16 in dtypes else 2e-2 if F16 in dtypes else 1e-3


def compute_difference(actual: HostArray, expected: HostArray, strict: bool = False) -> Difference:
    """Compare `actual` with `expected`.

    Unless `strict`, ignore non-finite expected elements, on which kernels differ.
    """
    if actual.shape != expected.shape:
        return Difference(np.inf, f"the shape is {list(actual.shape)} instead of {list(expected.shape)}")
    if expected.dtype not in FLOATS and expected.dtype.kind != "c":
        if expected.dtype == STRING or expected.dtype.kind == "S":
            actual, expected = actual.astype("S"), expected.astype("S")
        count = int(np.count_nonzero(actual != expected))
        return Difference(np.inf if count else 0.0, f"{count} of {expected.size} values differ")
    common_dtype = np.promote_types(expected.dtype, F32)
    actual, expected = actual.astype(common_dtype, copy=False), expected.astype(common_dtype, copy=False)
    if not (finite := np.isfinite(expected)).all():
        if strict and not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return Difference(np.inf, "the infinities or NaNs differ")
        actual, expected = actual[finite], expected[finite]
    max_error = float(np.nan_to_num(np.abs(actual - expected).max(initial=0), nan=np.inf, posinf=np.inf))
    scale = float(np.abs(expected).max(initial=0))
    return Difference(
        max_error / max(scale, _MIN_SCALE),
        f"the maximum absolute error is {max_error:.3g} and the maximum absolute expected value is {scale:.3g}",
    )


def is_comparison_inconclusive(actual: HostArray, expected: HostArray, tolerance: float) -> bool:
    """Return whether a match within `tolerance` is inconclusive.

    It is if `expected` is near zero, nearly constant or saturated, or its small probabilities differ from `actual` in
    relative terms.
    """
    if not expected.size:
        return True
    actual, expected = actual.astype(F32, copy=False), expected.astype(F32, copy=False)
    low, high = float(expected.min()), float(expected.max())
    if max(-low, high) < _MIN_SCALE or (expected.size > 1 and high - low < tolerance * high):
        return True
    if low < 0 or high > 1:
        return False
    return bool(
        ((expected == 0) | (expected > 1 - tolerance)).all()
        or (np.abs(actual - expected) > tolerance * expected + _ABSOLUTE_TOLERANCE).any()
    )


def compute_relative_noise(actual: HostArray, expected: HostArray) -> Difference:
    """Return the error's norm relative to that of `expected`.

    In a quantized model, single elements can have large errors.
    """
    if actual.shape != expected.shape or expected.dtype.kind not in "iuf":
        return compute_difference(actual, expected)
    finite = np.isfinite(expected)
    signal = expected[finite].astype(np.float64)
    error = np.nan_to_num(np.linalg.norm(actual[finite] - signal), nan=np.inf, posinf=np.inf)
    ratio = float(error / max(float(np.linalg.norm(signal)), _MIN_SCALE))
    return Difference(ratio, f"the error norm is {ratio:.0%} of the expected norm")
