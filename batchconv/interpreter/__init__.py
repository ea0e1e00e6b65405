"""Graph evaluation with NumPy or CuPy, for constant folding, calibration, the accuracy guard and verification."""

from batchconv.interpreter.batching import BatchedValue
from batchconv.interpreter.interpreter import Interpreter, InvalidValues, Observer, OpaqueOpRunner
from batchconv.interpreter.limits import Deadline, ResourceLimitError, ResourceLimits

__all__ = [
    "BatchedValue",
    "Deadline",
    "Interpreter",
    "InvalidValues",
    "Observer",
    "OpaqueOpRunner",
    "ResourceLimitError",
    "ResourceLimits",
]
