"""The two audio front ends that LiteRT ships as custom operators."""

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Builtin, Node, Op, SymbolicDim, TensorType, frozen_op
from batchconv.ir.dims import derive
from batchconv.ir.traits import ScaleConstraint
from batchconv.ir.types import F64, I32
from batchconv.ops.common import require_dtype, require_rank
from batchconv.ops.custom import encode_flexbuffer_map
from gpu_kernels import Array, ArrayModule, HostArray


@frozen_op
class AudioSpectrogram(Op):
    """From [samples, channels] to [channels, frames, bins], through a periodic Hann window."""

    window_size: int
    stride: int
    magnitude_squared: bool = False
    name = "AudioSpectrogram"
    scale_constraint = ScaleConstraint.UNQUANTIZED

    @property
    def fft_length(self) -> int:
        return 1 << (self.window_size - 1).bit_length()

    def _count_frames(self, samples: int) -> int:
        return max((samples - self.window_size) // self.stride + 1, 0)

    def compute_window(self, xp: ArrayModule) -> Array:
        return 0.5 - 0.5 * xp.cos(2 * np.pi * xp.arange(self.window_size) / self.window_size)

    def infer(self, x: Node) -> TensorType:
        require_rank(x, 2, "input")
        if self.window_size < 2 or self.stride < 1:
            raise DiagnosticError(
                f"window_size must be at least 2 and stride at least 1; got {self.window_size} and {self.stride}"
            )
        samples, channels = x.shape
        frames = derive(self, samples) if isinstance(samples, SymbolicDim) else self._count_frames(samples)
        return TensorType(x.dtype, (channels, frames, self.fft_length // 2 + 1))

    def evaluate(self, xp: ArrayModule, x: Array) -> Array:
        offsets = xp.arange(self.window_size)
        frames = x.T[:, xp.arange(self._count_frames(len(x)))[:, None] * self.stride + offsets]
        spectrum = xp.fft.rfft(frames * self.compute_window(xp), self.fft_length)
        return xp.abs(spectrum) ** (2 if self.magnitude_squared else 1)

    def encode(self) -> Builtin:
        return Builtin(self.name, custom_options=encode_flexbuffer_map(vars(self)))


@frozen_op
class Mfcc(Op):
    """Takes a squared spectrogram and the sample rate. The runtime reads the two limits as integers."""

    upper_frequency_limit: float = 4000
    lower_frequency_limit: float = 20
    filterbank_channel_count: int = 40
    dct_coefficient_count: int = 13
    name = "Mfcc"
    scale_constraint = ScaleConstraint.UNQUANTIZED
    floor = 1e-12  # the minimum argument of the logarithm

    @property
    def has_integer_limits(self) -> bool:
        return self.upper_frequency_limit % 1 == self.lower_frequency_limit % 1 == 0

    def infer(self, spectrogram: Node, rate: Node) -> TensorType:
        require_rank(spectrogram, 3, "spectrogram")
        require_dtype(rate, [I32], "sample rate")
        ordered = 0 <= self.lower_frequency_limit < self.upper_frequency_limit
        if not ordered or not 1 <= self.dct_coefficient_count <= self.filterbank_channel_count:
            raise DiagnosticError(
                f"frequency limits ({self.lower_frequency_limit}, {self.upper_frequency_limit}) must be non-negative "
                f"and increasing, and dct_coefficient_count ({self.dct_coefficient_count}) must be between 1 and "
                f"filterbank_channel_count ({self.filterbank_channel_count})"
            )
        return TensorType(spectrogram.dtype, (*spectrogram.shape[:2], self.dct_coefficient_count))

    def compute_mel_peaks(self) -> HostArray:
        """Return the lower limit, the centre of each filter and the upper limit, on the mel scale."""
        low, high = self.lower_frequency_limit, self.upper_frequency_limit
        return np.linspace(np.log1p(low / 700), np.log1p(high / 700), self.filterbank_channel_count + 2)

    def compute_filterbank(self, bins: int, rate: int) -> HostArray:
        """Return the [bins, channels] matrix of triangular filters, evenly spaced on the mel scale."""
        low, high = self.lower_frequency_limit, self.upper_frequency_limit
        if bins < 2 or rate < 1 or int(high / (spacing := rate / 2 / (bins - 1))) >= bins:
            raise DiagnosticError(f"{bins} bins at a sample rate of {rate} do not reach {high} Hz")
        peaks = self.compute_mel_peaks()
        bin_indices = np.arange(bins)[:, None]
        heights = 1 - np.abs(np.log1p(bin_indices * spacing / 700) - peaks[1:-1]) / (peaks[1] - peaks[0])
        used = (bin_indices >= int(1.5 + low / spacing)) & (bin_indices <= int(high / spacing))
        return np.asarray(np.maximum(heights, 0) * used)

    def compute_dct_matrix(self) -> HostArray:
        """Return the [channels, coefficients] DCT matrix."""
        count = self.filterbank_channel_count
        angles = np.outer(np.arange(count) + 0.5, np.arange(self.dct_coefficient_count)) * np.pi / count
        return np.asarray(np.sqrt(2 / count) * np.cos(angles))

    def evaluate(self, xp: ArrayModule, spectrogram: Array, rate: Array) -> Array:
        energies = xp.sqrt(spectrogram.astype(F64)) @ xp.asarray(
            self.compute_filterbank(spectrogram.shape[2], rate.item())
        )
        return xp.log(xp.maximum(energies, self.floor)) @ xp.asarray(self.compute_dct_matrix())

    def encode(self) -> Builtin:
        return Builtin(self.name, custom_options=encode_flexbuffer_map({key: int(n) for key, n in vars(self).items()}))
