"""Which files in an output directory batchconv wrote. A run replaces no other file unless `overwrite` is set."""

import json
import os
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from batchconv.batch import storage
from batchconv.batch.cache import Cache
from batchconv.batch.errors import RunError
from batchconv.batch.layout import (
    CACHE_DIRECTORY,
    HTML_REPORT,
    JSON_REPORT,
    JUNIT_REPORT,
    LAST_COMPLETE_REPORT,
    OUTPUT_INDEX,
)
from batchconv.batch.records import Job
from batchconv.batch.reports.json_report import read_report

_INDEX_VERSION = 1
_HEADER_BYTES = 1024
_MAX_LISTED_FILES = 8
_TFLITE_DESCRIPTION = b"\x09\0\0\0batchconv\0"  # as a FlatBuffers string
# Other tools use the same report names, possibly between two runs, so reports are identified by content.
_REPORT_HEADERS = {
    JSON_REPORT: rb'\A\{\s*"version":\s*\d+,\s*"converter":',
    JUNIT_REPORT: rb'<testsuites>\s*<testsuite name="batchconv"',
    HTML_REPORT: rb"<title>batchconv report</title>",
}


class OutputIndex:
    """The paths, relative to `directory`, of the existing files that runs have written there.

    `jobs` is the whole zoo, including jobs that filters leave out. Construction reads and never writes.
    """

    def __init__(self, directory: str, jobs: Sequence[Job]) -> None:
        self._directory, self._jobs = directory, jobs
        # List before reading the index: a concurrent run adds a path to the index before it creates the file.
        self.catalog = self._list_directory()
        existing = {job.output for job in jobs if self._is_present(job.output)}
        self._stored = self._read_index()
        recorded = self._infer_outputs() if self._stored is None else self._stored
        self._owned = {path for path in recorded if path in existing or self._is_present(path)}
        self._foreign = existing - self._owned

    def check_overwrites(self, jobs: Collection[Job]) -> None:
        """Raise `RunError` if running `jobs` would replace a file that no run wrote."""
        conflicts = [job.output for job in jobs if job.output in self._foreign and not job.policy.overwrite]
        if not all(job.policy.overwrite for job in jobs):
            conflicts += [name for name in _REPORT_HEADERS if self._is_present(name) and not self._is_report(name)]
        if conflicts:
            listed = ", ".join(conflicts[:_MAX_LISTED_FILES])
            if len(conflicts) > _MAX_LISTED_FILES:
                listed += f" and {len(conflicts) - _MAX_LISTED_FILES} more"
            raise RunError(
                f"the run would overwrite files in {self._directory} that `batchconv run` did not write: {listed}. "
                "Choose another output directory, or pass --overwrite to replace them."
            )

    def reserve(self, paths: Iterable[str]) -> None:
        """Record `paths` before workers create them, so that the outputs of a killed run are recognized."""
        self._owned |= set(paths) - self._foreign
        self._write_index()

    def commit(self, written_paths: Collection[str]) -> None:
        """Record `written_paths`, and release the reservations for which no file was created."""
        unconfirmed = self._owned.difference(written_paths)
        if unconfirmed:
            self.catalog = self._list_directory()
        self._owned = {*written_paths, *filter(self._is_present, unconfirmed)}
        self._write_index()

    def list_stale(self, failed_paths: Collection[str]) -> list[str]:
        """Return earlier outputs whose model has left the zoo, or whose path is among `failed_paths`."""
        return sorted(self._owned - {job.output for job in self._jobs}.difference(failed_paths))

    def _list_directory(self) -> storage.Catalog:
        catalog = storage.Catalog()
        catalog.preload(self._directory)
        return catalog

    def _is_present(self, path: str) -> bool:
        location = f"{self._directory}/{path}"
        return self.catalog.get_info(location) is not None if storage.is_remote(location) else os.path.lexists(location)

    def _is_report(self, name: str) -> bool:
        location = f"{self._directory}/{name}"
        info = self.catalog.get_info(location)
        return bool(info and info.size and not info.is_directory) and bool(
            re.search(_REPORT_HEADERS[name], storage.read_file(location, _HEADER_BYTES))
        )

    def _read_index(self) -> set[str] | None:
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            return set(json.loads(storage.read_file(f"{self._directory}/{OUTPUT_INDEX}"))["outputs"])
        return None

    def _write_index(self) -> None:
        if self._owned != self._stored:
            content = json.dumps({"version": _INDEX_VERSION, "outputs": sorted(self._owned)}, indent=0)
            storage.write_file(f"{self._directory}/{OUTPUT_INDEX}", [content.encode()])
            self._stored = set(self._owned)

    def _infer_outputs(self) -> set[str]:
        """Return the outputs that the reports and the cache attest, for a directory that has no index."""
        paths_by_name = {job.name: job.output for job in self._jobs}
        outputs, attempted_names = set(), set()
        for name in (JSON_REPORT, LAST_COMPLETE_REPORT):
            if self._is_present(name):
                with suppress(RunError, FileNotFoundError, IsADirectoryError):
                    report = read_report(f"{self._directory}/{name}")
                    outputs |= {model["output"] for model in report["models"] if model["output"]}
                    attempted_names |= {*report.get("unfinished", ()), *(model["name"] for model in report["models"])}
        for name, result in Cache(f"{self._directory}/{CACHE_DIRECTORY}").results.items():
            attempted_names.add(name)
            if result.status != "failed":
                outputs.add(paths_by_name.get(name, f"{name}.tflite"))
        # A model that failed or was interrupted may have an output of which neither record is left.
        candidates = {paths_by_name.get(name, f"{name}.tflite") for name in attempted_names} - outputs
        return outputs | set(filter(self._has_converter_mark, candidates))

    def _has_converter_mark(self, path: str) -> bool:
        """Return whether the file has the description that batchconv gives a TFLite model."""
        info = self.catalog.get_info(location := f"{self._directory}/{path}")
        return bool(info and info.size and not info.is_directory) and _TFLITE_DESCRIPTION in storage.read_file(location)
