"""The task that workers run: convert one model between two locations, unless its content matches the cache."""

import dataclasses
import json
import os
import shutil
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchconv import readers
from batchconv._utils.logs import Logger
from batchconv.api import convert_with_options
from batchconv.batch import storage
from batchconv.batch.fingerprints import InputFiles, compute_digest, compute_file_digest
from batchconv.batch.records import CacheEntry, Failure, Task, TaskResult
from batchconv.batch.storage import Catalog
from batchconv.diagnostics import ConversionError, Problem
from batchconv.file_errors import report_file_errors
from batchconv.options import Options
from batchconv.result import Result
from gpu_kernels import DeviceError

_UNREPORTED_FIELDS = ("output", "seconds", "passes", "side_files")
_MAX_PROBLEMS = 100

_logger = Logger(__name__)


class _InputsChangedError(Exception):
    pass


def run_task(task: Task, scratch_directory: str) -> TaskResult:
    """Run `task` and return its result, also for a failure. `scratch_directory` holds downloads, and is removed."""
    start = time.perf_counter()
    try:
        task_result = _Conversion(task, scratch_directory).run()
    except OSError as error:
        task_result = TaskResult.from_failure(
            "storage", "A file could not be read or written", storage.describe_error(error)
        )
    except _InputsChangedError:
        task_result = TaskResult.from_failure("storage", "The source files changed while the model was being converted")
    except MemoryError:
        task_result = TaskResult.from_failure("memory", "The conversion ran out of memory")
    except Exception as error:  # an internal error must fail only this model
        _logger.log_exception(f"Internal error while converting {task.source}", error)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"A bug in batchconv: {type(error).__name__} at {os.path.basename(frame.filename)}:{frame.lineno}"
        task_result = TaskResult.from_failure("bug", cause, str(error))
    if os.path.exists(scratch_directory):
        shutil.rmtree(scratch_directory, ignore_errors=True)
    task_result.seconds = time.perf_counter() - start
    return task_result


class _Conversion:
    def __init__(self, task: Task, scratch_directory: str) -> None:
        self.task, self.scratch_directory = task, scratch_directory
        self.inputs = InputFiles.from_source(Catalog(), task.source, task.options)
        self.source = self._fetch_model()
        self.options: dict[str, Any] = task.options | {
            option: self._fetch_samples(location)
            if info.is_directory
            else self._fetch_file(location, f"{option}/{storage.get_file_name(location)}")
            for option, (location, info) in self.inputs.option_files.items()
        }
        self.output = (
            f"{scratch_directory}/output{os.path.splitext(task.output)[1]}"
            if storage.is_remote(task.output)
            else task.output
        )

    def _fetch_file(self, location: str, name: str) -> str:
        return storage.fetch_file(location, f"{self.scratch_directory}/{name}")

    def _fetch_samples(self, directory: str) -> str:
        if not storage.is_remote(directory):
            return directory
        for location in self.inputs.sample_files:
            self._fetch_file(location, "calibration" + location[len(directory) :])
        return f"{self.scratch_directory}/calibration"

    def _compute_option_digest(self, option: str) -> str:
        (location, info), path = self.inputs.option_files[option], self.options[option]
        if not info.is_directory:
            return compute_file_digest(path)
        names = [file[len(location) :] for file in self.inputs.sample_files]
        return compute_digest([(name, compute_file_digest(path + name)) for name in names])

    def _fetch_model(self) -> str:
        source = self.task.source
        if not storage.is_remote(source):
            return source
        copy = f"source/{storage.get_file_name(source)}"
        for location in self.inputs.model_files:
            self._fetch_file(location, copy if location == source else "source" + location[source.rindex("/") :])
        return f"{self.scratch_directory}/{copy}"

    def run(self) -> TaskResult:
        previous = self.task.previous
        try:
            cache_entry = self._compute_cache_entry()
        except ConversionError as error:
            return self._describe_failure(error, None)
        self._check_inputs()  # before publishing: a download during a re-export would mix two models
        if previous and previous.key == cache_entry.key and self._has_output_digest(previous.output_digest):
            return TaskResult("cached", cache_entry=self._add_output_identity(cache_entry, previous.output_digest))
        task_result = self._convert(cache_entry)
        self._check_inputs()
        return task_result

    def _check_inputs(self) -> None:
        current_inputs = InputFiles.from_source(Catalog(), self.task.source, self.task.options)
        if current_inputs.list_versions() != self.inputs.list_versions():
            raise _InputsChangedError

    def _list_model_files(self) -> list[str]:
        with report_file_errors(Path(self.source)):
            return [str(file) for file in readers.identify(Path(self.source)).list_files()]

    def _compute_cache_entry(self) -> CacheEntry:
        files, prefix_length = self._list_model_files(), len(os.path.dirname(self.source))
        contents = [(file[prefix_length:], compute_file_digest(file)) for file in files]
        contents += [(option, self._compute_option_digest(option)) for option in self.inputs.option_files]
        is_fingerprinted = storage.is_remote(self.task.source) or self.inputs.model_files.keys() >= set(files)
        stat_fingerprint = self.inputs.compute_stat_fingerprint(self.task.config_digest) if is_fingerprinted else None
        return CacheEntry(compute_digest([self.task.config_digest, contents]), stat_fingerprint)

    def _has_output_digest(self, digest: str | None) -> bool:
        if digest is None:  # a rejected model has no output
            return True
        try:
            return compute_file_digest(self._fetch_file(self.task.output, "previous-output")) == digest
        except OSError:
            return False

    def _add_output_identity(self, cache_entry: CacheEntry, digest: str | None) -> CacheEntry:
        info = Catalog().get_info(self.task.output) if digest else None
        return cache_entry._replace(
            output_digest=digest, output_stat_fingerprint=info.stat_fingerprint if info else None
        )

    def _convert(self, cache_entry: CacheEntry) -> TaskResult:
        try:
            result = convert_with_options(Path(self.source), Path(self.output), Options(**self.options))
        except ConversionError as error:
            return self._describe_failure(error, cache_entry)
        digest = compute_file_digest(self.output)
        if self.output != self.task.output:
            storage.upload_file(self.output, self.task.output)
        # A graph may reference a side file, such as a vocabulary, which the cache entry does not cover.
        is_covered = not result.side_files or {*result.side_files} <= {*map(os.path.realpath, self._list_model_files())}
        is_cacheable = is_covered and not result.verification.cut_short
        return TaskResult(
            "converted",
            _summarize_result(result),
            cache_entry=self._add_output_identity(cache_entry, digest) if is_cacheable else None,
        )

    def _describe_failure(self, error: ConversionError, cache_entry: CacheEntry | None) -> TaskResult:
        from batchconv.verify.limits import TransientLimitError
        from batchconv.verify.litert_process import RuntimeFailure

        groups: dict[tuple[str, str, str], list[Problem]] = {}
        for problem in error.problems:
            groups.setdefault((problem.origin.op, problem.reason, problem.hint), []).append(problem)
        listed = list(groups.items())[:_MAX_PROBLEMS]
        missing_ops = sorted({problem.origin.op for problem in error.problems if problem.kind == "missing_op"})
        # With a missing op, a problem of the signature is only advice on subgraph extraction.
        causes = [f"{op}: {reason}" for (op, reason, _), _ in listed if not (missing_ops and op == "signature")]
        chain = list(_iterate_causes(error))
        failure: Failure = "refused"
        if any(isinstance(cause, MemoryError) for cause in chain):
            failure = "memory"
        elif any(isinstance(cause, OSError) and cause.errno for cause in chain):  # h5py's format errors have none
            failure = "storage"
        is_cacheable = failure == "refused" and not (
            any(isinstance(cause, DeviceError | RuntimeFailure | TransientLimitError) for cause in chain)
            or any(problem.origin.name == self.output for problem in error.problems)
            or any("FromTextFile" in problem.origin.op for problem in error.problems)  # reads an untracked file
        )
        return TaskResult(
            "failed",
            failure=failure,
            problems=[self._restore_locations(str(ConversionError(problems))) for _, problems in listed],
            causes=list(dict.fromkeys(map(self._restore_locations, causes))),
            missing_ops=missing_ops,
            cache_entry=cache_entry if is_cacheable else None,
        )

    def _restore_locations(self, text: str) -> str:
        """Return `text` with the paths of local copies replaced by the user's locations."""
        copies = {self.source: self.task.source, self.output: self.task.output}
        copies |= {self.options[option]: location for option, (location, _) in self.inputs.option_files.items()}
        for copy, location in copies.items():
            text = text.replace(copy, location)
        return text


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _summarize_result(result: Result) -> dict[str, Any]:
    text = json.dumps(dataclasses.asdict(dataclasses.replace(result, passes=[])))
    summary = json.loads(text, parse_constant=lambda _: None)  # an exact output has infinite SQNR, which JSON lacks
    return {name: value for name, value in summary.items() if name not in _UNREPORTED_FIELDS}
