"""Estimating by how much the values of unseen inputs may exceed the calibrated range."""

import math

import numpy as np

from batchconv.quantize.calibration import TensorStatistics
from batchconv.quantize.parameters import Range

_TARGET_SAMPLE_COUNT = 2000  # a range should cover the maximum of this many samples
_MIN_TAIL_COUNT, _MAX_TAIL_COUNT = 3, 16
_PRIOR_TAIL_INDEX = 0.3  # for a single sample
_LIGHT_TAIL_INDEX = 0.05  # for each decimal digit of a tensor's size
_MIN_VALUES_FOR_SIGN = 32  # this many values of one sign rule out the other
_NORMAL_PEAK = 4.0  # in standard deviations
_MIN_LIMIT = 1.5
_MIN_CAP, _MAX_CAP = 6.0, 16.0


def add_headroom(bounds: Range, observed: TensorStatistics, input_headroom: float) -> Range:
    """Widen `bounds` by the same margin at both ends, except for an end that the tensor's sign fixes.

    `input_headroom` is the largest estimate among the graph's inputs. Heavy tails mostly come from there, so it
    limits the factor to that multiple of what normally distributed values need.
    """
    low_estimate_of_peak = max(math.sqrt(2 * math.log(observed.element_count)) - 1, 1)  # in standard deviations
    limit = max(_NORMAL_PEAK / low_estimate_of_peak, _MIN_LIMIT) * input_headroom
    margin = (min(estimate_headroom(observed), limit) - 1) * max(map(abs, bounds))
    has_fixed_sign = observed.element_count >= _MIN_VALUES_FOR_SIGN
    low = bounds.low if has_fixed_sign and bounds.low >= 0 else bounds.low - margin
    high = bounds.high if has_fixed_sign and bounds.high <= 0 else bounds.high + margin
    return Range(low, high)


def estimate_headroom(observed: TensorStatistics) -> float:
    """Return the factor, at least 1, by which to widen the range of a tensor.

    The largest per-sample magnitudes are fitted with a Pareto tail (Hill's estimator, plus one standard error), which
    is extrapolated to `_TARGET_SAMPLE_COUNT` samples. Bounded values, such as pixels, have equal maxima and get none.
    """
    peaks = np.sort(np.abs(observed.min_max).max((1, 2)))[::-1]
    peaks = peaks[peaks > 0][: min(max(len(peaks) // 2, _MIN_TAIL_COUNT), _MAX_TAIL_COUNT) + 1]
    if not peaks.size or not np.isfinite(peaks).all() or observed.observation_count >= _TARGET_SAMPLE_COUNT:
        return 1.0
    tail_index = _PRIOR_TAIL_INDEX
    if tail_count := len(peaks) - 1:
        tail_index = float(np.log(peaks[:-1] / peaks[-1]).mean()) * (1 + 1 / math.sqrt(tail_count))
    # In a large tensor, a coarser scale costs more than clipping one element does, unless the tail is heavy.
    size = observed.element_count / observed.observation_count
    size_digits = min(math.log10(size), 3)
    tail_index = max(tail_index - _LIGHT_TAIL_INDEX * size_digits, 0) / max(size_digits / 1.5, 1)
    # The maximum of a few values varies widely under any distribution, so it is weak evidence of a heavy tail.
    cap = min(max(size / 2, _MIN_CAP), _MAX_CAP)
    return math.exp(min(tail_index * math.log(_TARGET_SAMPLE_COUNT / observed.observation_count), math.log(cap)))
