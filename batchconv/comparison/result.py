"""The thresholds and the result of a comparison."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple


class ChangeKind(StrEnum):
    SIGNATURES = "signatures"
    NAMES = "names"
    ORDER = "order"
    DTYPE = "dtype"
    SHAPE = "shape"
    QUANTIZATION = "quantization"
    METADATA = "metadata"
    RUNTIME = "runtime"
    SIZE = "size"
    DELEGATION = "delegation"
    OUTPUTS = "outputs"
    ACCURACY = "accuracy"
    EXECUTION = "execution"
    UNVERIFIED = "unverified"


INTERFACE_KINDS = frozenset(
    map(ChangeKind, ("signatures", "names", "order", "dtype", "shape", "quantization", "metadata"))
)
type Outcome = Literal["safe", "interface_break", "regression", "retrained", "unverified"]


class Thresholds(NamedTuple):
    min_snr: float = 20.0  # in dB, of the new outputs against the old ones, if either file is quantized
    max_accuracy_drop: float = 1.0  # in dB, against recorded outputs
    max_size_growth: float = 0.05  # a fraction of the old size


@dataclass(frozen=True)
class Change:
    """A difference that makes the new file no safe replacement, unless it is accepted."""

    kind: ChangeKind
    detail: str
    accepted: bool = False


@dataclass(frozen=True)
class OutputMeasurement:
    signature: str
    name: str
    input_source: str  # "recorded", "calibration" or "generated"
    sample_count: int
    snr_db: float  # of the new output against the old one
    old_accuracy_db: float | None = None  # against the recorded output
    new_accuracy_db: float | None = None


@dataclass(frozen=True)
class FileSummary:
    path: str
    bytes: int
    min_runtime: str


@dataclass(frozen=True)
class Comparison:
    old: FileSummary
    new: FileSummary
    changes: list[Change]
    outputs: list[OutputMeasurement]

    @property
    def outcome(self) -> Outcome:
        """The most severe category of the changes that are not accepted."""
        kinds = {change.kind for change in self.changes if not change.accepted}
        if kinds & INTERFACE_KINDS:
            return "interface_break"
        if kinds - {ChangeKind.OUTPUTS, ChangeKind.UNVERIFIED}:
            return "regression"
        if ChangeKind.OUTPUTS in kinds:
            return "retrained"
        return "unverified" if kinds or not self.outputs else "safe"
