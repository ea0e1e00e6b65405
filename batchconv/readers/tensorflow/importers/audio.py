"""Audio feature extraction."""

from batchconv.builder import Builder
from batchconv.decompositions.audio import emit_mfcc
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ops.audio import AudioSpectrogram, Mfcc
from batchconv.readers.tensorflow.registry import importer


@importer("AudioSpectrogram")
def audio_spectrogram(b: Builder, x: Node, *, window_size: int, stride: int, magnitude_squared: bool = False) -> Node:
    return b.emit(AudioSpectrogram(window_size, stride, magnitude_squared), x)


@importer("Mfcc")
def mfcc(
    b: Builder,
    spectrogram: Node,
    sample_rate: Node,
    *,
    upper_frequency_limit: float = 4000,
    lower_frequency_limit: float = 20,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Node:
    op = Mfcc(upper_frequency_limit, lower_frequency_limit, filterbank_channel_count, dct_coefficient_count)
    custom_op_result = b.emit(op, spectrogram, sample_rate)
    if op.has_integer_limits:
        return custom_op_result
    if sample_rate.scalar is None or not isinstance(bin_count := spectrogram.shape[2], int):
        raise DiagnosticError(
            "non-integer frequency limits require a constant sample rate and a static bin count; got limits "
            f"{lower_frequency_limit} and {upper_frequency_limit}, and spectrogram {spectrogram.type}"
        )
    return emit_mfcc(b, op, spectrogram, bin_count, sample_rate)
