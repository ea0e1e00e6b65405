"""The difference between two series of tensors, accumulated so that memory does not depend on the sample count."""

import math

import numpy as np

from batchconv.ir.types import F64, FLOATS
from batchconv.quantize.accuracy import compute_sqnr_db
from batchconv.verify.comparison import Difference, compute_difference
from gpu_kernels import HostArray

_MAX_NOISE_RATIO = 1e15  # keeps decibels finite, which JSON requires


class ErrorStatistics:
    """For floats, noise is the squared error. For other dtypes, it is the number of elements that differ."""

    def __init__(self) -> None:
        self.sample_count = self.element_count = 0
        self.worst = Difference(0.0, "")
        self.max_absolute_error = 0.0
        self._noise = self._signal = self._sum = 0.0

    def add_sample(self, actual: HostArray, expected: HostArray) -> None:
        difference = compute_difference(actual, expected, strict=True)
        self.worst = max(self.worst, difference, key=lambda x: x.error)
        self.sample_count += 1
        if actual.shape != expected.shape:
            self.element_count += expected.size
            self._noise = self.max_absolute_error = math.inf
        elif expected.dtype in FLOATS or expected.dtype.kind == "c":
            finite = np.isfinite(expected)
            signal = expected[finite].astype(np.promote_types(expected.dtype, F64))
            errors = np.abs(actual[finite] - signal)
            self.element_count += signal.size
            self._signal += float(np.square(np.abs(signal)).sum())
            self._sum += float(signal.real.sum())
            is_comparable = math.isfinite(difference.error)
            self._noise += float(np.square(errors).sum()) if is_comparable else math.inf
            max_error = float(errors.max(initial=0)) if is_comparable else math.inf
            self.max_absolute_error = max(self.max_absolute_error, max_error)
        else:
            self.element_count += expected.size
            self._signal += expected.size
            if difference.error:
                self._noise += int(np.count_nonzero(actual != expected))
                self.max_absolute_error = math.inf

    def compute_snr_db(self, centered: bool = False) -> float:
        """With `centered`, the signal excludes its mean, since a large offset would mask any error."""
        signal = self._signal
        if centered and self.element_count > 1:
            signal -= self._sum**2 / self.element_count
        ratio = self._noise / signal if signal > 0 else math.inf if self._noise else 0.0
        return compute_sqnr_db(min(ratio, _MAX_NOISE_RATIO))
