"""Model inspection: the contents that a file declares, and the result of a trial conversion."""

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from batchconv import readers
from batchconv.api import convert_with_options
from batchconv.diagnostics import ConversionError, Problem
from batchconv.file_errors import report_file_errors
from batchconv.inspection.contents import Contents, read_contents
from batchconv.options import Options
from batchconv.result import Signature, TargetReport

__all__ = ["Contents", "Inspection", "TrialResult", "inspect"]


@dataclass(frozen=True)
class TrialResult:
    """The file that a conversion would write."""

    bytes: int
    signatures: dict[str, Signature]
    operators: dict[str, int]
    min_runtime: str | None
    warnings: list[str]
    target: TargetReport | None = None


@dataclass(frozen=True)
class Inspection:
    path: str
    kind: str
    bytes: int
    contents: Contents
    problems: list[Problem]  # the diagnostics of the trial conversion
    converted: TrialResult | None


def inspect(path: str | os.PathLike[str], **options: Any) -> Inspection:
    """Describe the model at `path`, and try an unverified conversion to a temporary file.

    Args:
        path: The path of a model file or directory.
        **options: Keywords of `batchconv.convert`.

    Returns:
        The declared contents, with the trial conversion's result or diagnostics.

    Raises:
        ConversionError: `path` cannot be read as a model, or an option value is invalid.
    """
    trial_options = replace(Options.from_keywords(**options), verify=False)
    with report_file_errors(Path(path)):
        source = readers.identify(Path(path))
        contents, size = read_contents(source, trial_options), sum(file.stat().st_size for file in source.list_files())
    problems, trial_result = [], None
    with tempfile.TemporaryDirectory(prefix="batchconv-") as directory:
        try:
            result = convert_with_options(Path(path), Path(directory, "trial"), trial_options)
            trial_result = TrialResult(
                result.bytes, result.signatures, result.operators, result.min_runtime, result.warnings, result.target
            )
        except ConversionError as error:
            problems = list(error.problems)
    return Inspection(str(path), source.kind.value, size, contents, problems, trial_result)
