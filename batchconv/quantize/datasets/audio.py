"""Decoding WAV files for an input that takes a waveform."""

import numpy as np

from batchconv.builder import RemarkLog
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Node
from batchconv.ir.types import FLOATS, I16
from gpu_kernels import HostArray


class AudioDecoder:
    """Decodes the files of one dataset, which must have one sample rate."""

    def __init__(self, remarks: RemarkLog) -> None:
        self._remarks = remarks
        self._first_file: tuple[str, int] | None = None  # its path and sample rate

    def decode_file(self, path: str, name: str, node: Node) -> HostArray:
        """Return mono frames in [-1, 1] or as int16, truncated or zero-padded to the length of the input `node`."""
        import soundfile

        time_axis = _find_time_axis(name, node)
        shape = [dim if isinstance(dim, int) else 1 for dim in node.shape]
        try:
            with open(path, "rb") as file:
                frames, sample_rate = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise DiagnosticError(f"cannot decode the audio: {error.error_string}") from error
        if not len(frames):
            raise DiagnosticError("the audio has no frames")
        first_path, first_rate = self._first_file = self._first_file or (path, sample_rate)
        if sample_rate != first_rate:
            raise DiagnosticError(
                f"the sample rate is {sample_rate} Hz, and that of {first_path!r} is {first_rate} Hz",
                "Resample the files to the model's rate.",
            )
        length = shape[time_axis] = shape[time_axis] if isinstance(node.shape[time_axis], int) else len(frames)
        if length != len(frames):
            self._remarks.warn(
                f"Calibration audio at {sample_rate} Hz was {'truncated' if length < len(frames) else 'zero-padded'} "
                f"to the {length} frames of input {name!r}. The model must take a waveform at that rate."
            )
        waveform = np.pad(frames[:length].mean(1), (0, max(length - len(frames), 0)))
        if node.dtype == I16:
            waveform = np.clip(np.rint(waveform * 32768), -32768, 32767)
        return waveform.astype(node.dtype).reshape(shape)


def _find_time_axis(name: str, node: Node) -> int:
    fixed_axes = [axis for axis, dim in enumerate(node.shape) if isinstance(dim, int) and dim != 1]
    unknown_axes = [axis for axis, dim in enumerate(node.shape) if not isinstance(dim, int)]
    axes = fixed_axes or unknown_axes[-1:]
    has_features = bool(fixed_axes) and any(unknown_axes)  # such as [batch, time, 40]
    if len(axes) != 1 or has_features or node.dtype not in (*FLOATS, I16):
        raise DiagnosticError(
            f"the sample is audio, and input {name!r} takes {node.type}, which is not a mono waveform",
            "Compute the model's features, and give them as .npy files.",
        )
    return axes[0]
