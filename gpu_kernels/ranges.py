"""Activation ranges on NumPy or CuPy: min/max reductions, and the search for a clipping threshold."""

import math

from gpu_kernels.table import Array, ArrayModule

_ROW_ELEMENTS = 1024
_CANDIDATE_COUNT = 25


def compute_channel_min_max(xp: ArrayModule, x: Array) -> Array:
    """Reduce `x`, [samples, rows, channels], to its minimum and maximum over the rows, [samples, 2, channels]."""
    samples, rows, channels = x.shape
    # A reduction across short rows is slow, so several rows are merged into one first.
    if (group_size := min(_ROW_ELEMENTS // channels, rows // 8)) > 1:
        grouped_rows = rows // group_size * group_size
        wide = x[:, :grouped_rows].reshape(samples, -1, group_size * channels)
        bounds = [bound.reshape(samples, group_size, channels) for bound in (wide.min(1), wide.max(1))]
        x = xp.concatenate([*bounds, x[:, grouped_rows:]], 1)
    return xp.stack([x.min(1), x.max(1)], 1)


def select_extreme_values(xp: ArrayModule, min_max: Array, count: int) -> Array:
    """Return the `count` lowest minima and highest maxima of each channel of `min_max`, [samples, 2, channels]."""
    ordered = xp.sort(min_max, axis=0)
    return xp.stack([ordered[:count, 0], ordered[-count:, 1]], 1)


def find_clipping_threshold(
    xp: ArrayModule, peaks: Array, negative_extent: float, level_count: int, values_per_peak: float
) -> float:
    """Return the upper bound of the range that minimizes the sum of squared rounding and clipping errors.

    `peaks` are the largest observed values, `negative_extent` is the length of the range below zero, and `level_count`
    is the number of quantization steps. `values_per_peak` is the number of rounded values that each peak represents.
    """
    max_peak = float(peaks.max())
    if not 0 < max_peak < math.inf:
        return max(max_peak, 0.0)
    fractions = xp.linspace(1, 0.4, _CANDIDATE_COUNT)
    tail = peaks[peaks > 0.4 * max_peak] / max_peak
    clipping_error = xp.square(xp.maximum(tail - fractions[:, None], 0)).sum(1)
    rounding_error = values_per_peak * xp.square((fractions + negative_extent / max_peak) / level_count) / 12
    return max_peak * float(fractions[(clipping_error + rounding_error).argmin()])
