"""All checks of two files, in order."""

import math
import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from batchconv.comparison.deployment import find_metadata_changes, find_requirement_changes, find_target_changes
from batchconv.comparison.inputs import load_user_inputs
from batchconv.comparison.interface import find_interface_changes, match_signatures
from batchconv.comparison.model_file import ModelFile
from batchconv.comparison.outputs import OutputComparison
from batchconv.comparison.result import Change, ChangeKind, Comparison, OutputMeasurement, Thresholds
from batchconv.diagnostics import ConversionError, Origin, Problem, format_names, suggest_close_match
from batchconv.options import Options

OPTION_NAMES = ("recorded", "calibration", "normalize", "target", "accelerator")


def compare_files(
    old_path: str | os.PathLike[str],
    new_path: str | os.PathLike[str],
    *,
    accept: Collection[str] = (),
    thresholds: Thresholds = Thresholds(),  # noqa: B008
    **options: Any,
) -> Comparison:
    """Compare the interface, metadata, requirements and outputs of two .tflite files.

    Args:
        old_path: The deployed file.
        new_path: The file that would replace it.
        accept: The `ChangeKind` values that do not affect the outcome. A comparison of no output is never safe.
        thresholds: The differences that are tolerated.
        **options: The keywords `recorded`, `calibration`, `normalize`, `target` and `accelerator` of
            `batchconv.convert`. Data uses the old file's names.

    Returns:
        The changes, the measurements of each output, and the outcome.

    Raises:
        ConversionError: A file cannot be read, or an option value is invalid.
    """
    if unknown_names := [name for name in options if name not in OPTION_NAMES]:
        raise TypeError(f"there is no comparison option {format_names(unknown_names)}")
    settings = Options(**options)
    if problems := list(_find_option_problems(settings, accept, thresholds)):
        raise ConversionError(problems)
    old, new = ModelFile(Path(old_path)), ModelFile(Path(new_path))
    pairs, inputs = match_signatures(old, new), load_user_inputs(old.model, settings)
    changes = [
        *find_interface_changes(old, new, pairs),
        *find_metadata_changes(old, new),
        *find_requirement_changes(old, new, thresholds.max_size_growth),
    ]
    if settings.target != "cpu":
        changes += find_target_changes(old, new, settings, thresholds.max_size_growth)
    measurements: list[OutputMeasurement] = []
    for pair in pairs:
        comparison = OutputComparison(old, new, pair, thresholds)
        changes += comparison.find_changes(inputs[pair.old.key])
        measurements += comparison.measurements
    changes = [replace(change, accepted=change.kind in accept) for change in changes]
    if not measurements:
        changes.append(Change(ChangeKind.UNVERIFIED, "no output was compared, and --accept does not apply to that"))
    return Comparison(old.summary, new.summary, changes, measurements)


def _find_option_problems(options: Options, accept: Collection[str], thresholds: Thresholds) -> Iterator[Problem]:
    kinds = [kind.value for kind in ChangeKind]
    for kind in accept:
        if kind not in kinds:
            yield Problem(
                Origin("accept", "option"), f"{kind!r} is no kind of change", suggest_close_match(kind, kinds)
            )
    for name, value in thresholds._asdict().items():
        if not 0 <= value < math.inf:
            yield Problem(Origin(name, "option"), f"expected a finite, non-negative number; got {value}")
    if options.normalize is not None and options.calibration is None:
        yield Problem(Origin("normalize", "option"), "normalize applies to calibration images, but calibration=None")
    if options.accelerator is not None and options.target != "ethos-u":
        reason = f"accelerator requires target='ethos-u', but target={options.target!r}"
        yield Problem(Origin("accelerator", "option"), reason)
