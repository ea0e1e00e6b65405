"""Deciding whether one .tflite file is a safe replacement for another."""

from batchconv.comparison.comparator import compare_files
from batchconv.comparison.result import Change, ChangeKind, Comparison, OutputMeasurement, Thresholds

__all__ = ["Change", "ChangeKind", "Comparison", "OutputMeasurement", "Thresholds", "compare_files"]
