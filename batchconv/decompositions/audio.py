"""Mfcc as matrix products."""

import numpy as np

from batchconv.builder.array_builder import Builder
from batchconv.ir import Node
from batchconv.ir.types import F32
from batchconv.ops.audio import Mfcc
from batchconv.ops.elementwise import ABS, GREATER, LOG, SQRT
from batchconv.ops.linear import BatchMatMul

_STEP_SLOPE = 2.0**40  # scales any positive difference from a bin edge to above 1


def emit_mfcc(b: Builder, op: Mfcc, spectrogram: Node, bin_count: int, sample_rate: Node) -> Node:
    if sample_rate.scalar is None:
        filterbank = _emit_filterbank(b, op, bin_count, b.cast(b.reshape(sample_rate, [1]), F32))
    else:
        filterbank = b.const(op.compute_filterbank(bin_count, sample_rate.scalar), F32)
    energies = b.emit(BatchMatMul(), b.emit(SQRT, spectrogram), filterbank)
    return b.emit(BatchMatMul(), b.emit(LOG, b.maximum(energies, op.floor)), b.const(op.compute_dct_matrix(), F32))


def _emit_filterbank(b: Builder, op: Mfcc, bin_count: int, sample_rate: Node) -> Node:
    """Compute `Mfcc.compute_filterbank` for a run-time `sample_rate`."""
    peaks, fft_length = op.compute_mel_peaks(), 2 * (bin_count - 1)
    bin_indices, peak_spacing = np.arange(bin_count)[:, None], peaks[1] - peaks[0]
    mels = b.emit(LOG, b.add(b.mul(sample_rate, b.const(bin_indices / fft_length / 700, F32)), 1))
    distances = b.emit(ABS, b.sub(b.mul(mels, 1 / peak_spacing), b.const(peaks[1:-1] / peak_spacing, F32)))
    # The test for the first used bin has no division, so that it is exact. Filters are 0 above the upper limit.
    lower_edges = b.mul(sample_rate, b.const(bin_indices - 0.5, F32))
    threshold = op.lower_frequency_limit * fft_length
    if b.target.supports_bool_arrays:
        heights = b.cast(b.binary(GREATER, lower_edges, threshold), F32)
    else:  # at most 0 for an unused bin
        heights = b.minimum(b.mul(b.sub(lower_edges, threshold), _STEP_SLOPE), 1)
    return b.maximum(b.sub(heights, distances), 0)
