"""Compare a run with a previous run, or with a directory of deployed `.tflite` files."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from batchconv._utils.printing import redact_credentials
from batchconv.batch import storage
from batchconv.batch.errors import RunError
from batchconv.batch.layout import JSON_REPORT
from batchconv.batch.reports.json_report import ModelEntry, Report, read_latest_results, read_report

Regression = tuple[str, str]  # a kind and its detail


class Thresholds(NamedTuple):
    size_growth: float = 0.05  # a fraction of the baseline's file size
    error_growth: float = 0.001  # a fraction of the largest expected value, like the verification error


class Baseline:
    """The baseline is read on construction, so `location` may be the run's own `output_directory`."""

    def __init__(self, location: str, output_directory: str, thresholds: Thresholds) -> None:
        self._location, self._output_directory, self._thresholds = location, output_directory, thresholds
        catalog = storage.Catalog()
        info = catalog.get_info(location)
        self._is_tflite_directory = bool(
            info and info.is_directory and JSON_REPORT not in catalog.list_children(location)
        )
        if info is None:
            raise RunError(f"the baseline {location} does not exist")
        if self._is_tflite_directory:
            from batchconv.batch.reports.tflite_baseline import describe_directory

            self._previous_models = describe_directory(location)
            if not self._previous_models and storage.resolve_location(location) != storage.resolve_location(
                output_directory
            ):
                raise RunError(f"the baseline {location} contains neither a {JSON_REPORT} nor .tflite files")
            return
        report = read_latest_results(location) if info.is_directory else read_report(location)
        self._previous_models = {model["name"]: model for model in report["models"]}

    def compare(self, report: Report, unselected: Collection[str]) -> dict[str, Any]:
        models = {model["name"]: model for model in report["models"]}
        omitted_names = [*unselected, *report["unfinished"]]
        baseline_names = self._match_names(models, omitted_names)
        regressions, fixed = [], []
        for name, model in models.items():
            if name in baseline_names:
                previous = self._previous_models[baseline_names[name]]
                if previous["status"] == "failed" and model["status"] != "failed":
                    fixed.append(name)
                for kind, detail in self._find_regressions(previous, model):
                    regressions.append({"name": name, "kind": kind, "detail": detail})
        return {
            "location": redact_credentials(self._location),
            "compared": len(models.keys() & baseline_names.keys()),
            "regressions": regressions,
            "fixed": fixed,
            "added": [name for name in models if name not in baseline_names],
            "removed": sorted(self._previous_models.keys() - set(baseline_names.values())),
        }

    def _match_names(self, models: Mapping[str, ModelEntry], omitted_names: Collection[str]) -> dict[str, str]:
        """Map job names to baseline names. A deployed file is matched by path, or else by its unique file name."""
        names = [*models, *omitted_names]
        baseline_names = {name: name for name in names if name in self._previous_models}
        if self._is_tflite_directory:
            for name, model in models.items():
                if (stem := (model["output"] or "").removesuffix(".tflite")) in self._previous_models:
                    baseline_names[name] = stem
            current_by_file = _group_by_unique_file_name([name for name in names if name not in baseline_names])
            baseline_by_file = _group_by_unique_file_name(self._previous_models.keys() - set(baseline_names.values()))
            baseline_names |= {
                name: baseline_by_file[file] for file, name in current_by_file.items() if file in baseline_by_file
            }
        return baseline_names

    def _find_regressions(self, previous: ModelEntry, model: ModelEntry) -> Iterator[Regression]:
        if previous["status"] == "failed":
            return
        if model["status"] == "failed":
            if not model["expected_failure"]:
                yield "failure", f"the conversion now fails: {model['problems'][0]}"
            return
        if self._is_tflite_directory and model["output"].endswith(".tflite"):
            from batchconv.batch.reports.tflite_baseline import describe_for_comparison

            model = describe_for_comparison(previous, f"{self._output_directory}/{model['output']}")
        for detail in _find_interface_changes(previous.get("signatures", {}), model["signatures"]):
            yield "interface", detail
        before, after = previous.get("min_runtime"), model.get("min_runtime")
        if before and after and _parse_version(after) > _parse_version(before):
            yield "runtime", f"the minimum runtime rose from {before} to {after}"
        before, after = previous.get("bytes"), model["bytes"]
        if before and after > before * (1 + self._thresholds.size_growth):
            yield "size", f"the file size grew by {after / before - 1:.1%}, from {before:,} to {after:,} bytes"
        before, after = (entry.get("verification", {}).get("error") for entry in (previous, model))
        if before is not None and after is not None and after > before + self._thresholds.error_growth:
            yield "error", f"the verification error rose from {before:.3g} to {after:.3g}"


def _group_by_unique_file_name(names: Collection[str]) -> dict[str, str]:
    counts = Counter(map(posixpath.basename, names))
    return {posixpath.basename(name): name for name in names if counts[posixpath.basename(name)] == 1}


def _parse_version(version: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", version)), 0, 0, 0][:3]


def _find_interface_changes(previous: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    for key, signature in previous.items():
        if key not in current:
            yield f"the signature {key!r} was removed"
            continue
        qualifier = f" of {key!r}" if len(previous) > 1 else ""
        for side in ("inputs", "outputs"):
            before, after = (
                {tensor["name"]: tensor for tensor in interface[side]} for interface in (signature, current[key])
            )
            if list(before) != list(after):
                change = "changed order" if before.keys() == after.keys() else "changed"
                yield f"the {side}{qualifier} {change} from {list(before)} to {list(after)}"
            for name in filter(after.__contains__, before):
                for attribute in ("dtype", "shape"):
                    if (old := before[name][attribute]) != (new := after[name][attribute]):
                        yield f"the {attribute} of {side[:-1]} {name!r}{qualifier} changed from {old} to {new}"
