"""Reading .tflite files."""

from batchconv.readers.tflite.model import read
from batchconv.readers.tflite.runtime import compute_min_runtime

__all__ = ["compute_min_runtime", "read"]
