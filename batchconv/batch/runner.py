"""Run a batch: plan the jobs, look them up in the cache, convert the misses, compare and report."""

import dataclasses
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from batchconv._utils.logs import Logger
from batchconv._utils.progress import ProgressCallback, TasksCompleted, TasksEnded, TasksStarted, TaskSummary, Waiting
from batchconv.batch import storage
from batchconv.batch.cache import Cache
from batchconv.batch.discovery import ModelFinder
from batchconv.batch.errors import RunError
from batchconv.batch.executors.executor import Executor
from batchconv.batch.executors.scheduler import PendingTask, Scheduler
from batchconv.batch.fingerprints import InputFiles, compute_config_digest
from batchconv.batch.layout import CACHE_DIRECTORY, HTML_REPORT, JUNIT_REPORT, STATE_DIRECTORY
from batchconv.batch.ownership import OutputIndex
from batchconv.batch.planner import plan_jobs, select_jobs
from batchconv.batch.records import FILE_OPTIONS, Job, Task, TaskResult
from batchconv.batch.reports.baseline import Baseline, Thresholds
from batchconv.batch.reports.html_report import render_html_report
from batchconv.batch.reports.json_report import Report, build_report, save_latest_results, write_json_report
from batchconv.batch.reports.junit import render_junit_xml
from batchconv.batch.storage import Catalog
from batchconv.batch.storage.lock import lock_directory

_JOB_WORKING_DIRECTORY = "/runtime_resources/working_dir_files/"
_MAX_SAMPLE_FILES = 64
_TEMPORARY_FILE = re.compile(r"\..+\.[0-9a-f]{12}\.partial")  # as `published` names them

_logger = Logger(__name__)


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    zoo: str  # `zoo`, `output_directory` and `baseline` are locations: see `storage.locate`
    output_directory: str
    baseline: str | None = None
    ray: str | None = None  # an address, or "local"; None for local processes
    jobs: int | None = None
    only: Sequence[str] = ()
    exclude: Sequence[str] = ()
    force: bool = False
    thresholds: Thresholds = field(default_factory=Thresholds)
    settings: Mapping[str, Any] = field(default_factory=dict)  # conversion options and policy fields


class Run:
    """One batch conversion. Construction plans and validates the jobs, and writes nothing."""

    def __init__(self, request: RunRequest) -> None:
        self.request, self._start_time = request, time.time()
        self._state_directory = f"{request.output_directory}/{STATE_DIRECTORY}"
        self._check_output_directory()
        self._finder = ModelFinder(Catalog(), [request.output_directory, *filter(None, [request.baseline])])
        all_jobs = plan_jobs(request.zoo, request.settings, self._finder)
        self._check_inputs_are_preserved(all_jobs)
        self.jobs = select_jobs(all_jobs, request.only, request.exclude)
        self._all_jobs = all_jobs
        self._load_output_index()  # before the lock creates a file in the output directory
        self._unselected = {job.name for job in all_jobs} - {job.name for job in self.jobs}
        self.results: dict[str, TaskResult] = {}
        self._sample_files: dict[str, str] = {}  # one input file per directory, which every node must be able to read

    def _check_output_directory(self) -> None:
        output_directory = storage.resolve_location(self.request.output_directory)
        if _JOB_WORKING_DIRECTORY in output_directory + "/":
            raise RunError(
                f"the output directory {output_directory} is inside the job's temporary working directory, "
                "which Ray deletes. Use an absolute path on shared storage, or a URI."
            )
        if output_directory == storage.resolve_location(self.request.zoo):
            raise RunError(
                f"the output directory {output_directory} is the zoo itself, so outputs would be read as models"
            )
        if (info := Catalog().get_info(output_directory)) and not info.is_directory:
            raise RunError(f"the output directory {self.request.output_directory} is a file")

    def _check_inputs_are_preserved(self, jobs: list[Job]) -> None:
        output_directory = storage.resolve_location(self.request.output_directory)
        writers = {f"{output_directory}/{job.output}": job.name for job in jobs}
        suffixes = tuple({posixpath.splitext(output)[1] for output in writers})
        for job in jobs:
            for location in (job.source, *(job.options.get(option) or "" for option in FILE_OPTIONS)):
                if location.endswith(suffixes) and (writer := writers.get(storage.resolve_location(location))):
                    raise RunError(f"the output of {writer!r} would overwrite {location}, which {job.name!r} reads")

    def load_cached_results(self) -> None:
        """Fill `results` with the cache hits and unreadable sources, without converting or writing."""
        self._collect_cache_misses(
            Cache(f"{self.request.output_directory}/{CACHE_DIRECTORY}"), self._load_output_index().catalog
        )

    def execute(self, on_progress: ProgressCallback = lambda event: None) -> Report:
        """Convert the selected jobs, write the reports, and return the content of `report.json`.

        Args:
            on_progress: Receives each event in the calling thread. It may raise `KeyboardInterrupt` to stop the
                tasks; like Ctrl-C, that makes the run return a report whose `complete` is false.

        Raises:
            RunError: The baseline, the output directory or the cluster is unusable.
            OSError: The cache or a report cannot be read or written.
        """
        request = self.request
        waiting = Waiting(f"Another run is writing to {request.output_directory}. Waiting for it to end.")
        with lock_directory(self._state_directory, lambda: on_progress(waiting)) as check_lock:
            baseline = (
                Baseline(request.baseline, request.output_directory, request.thresholds) if request.baseline else None
            )
            cache = Cache(f"{self.request.output_directory}/{CACHE_DIRECTORY}")
            index = self._load_output_index()
            pending_tasks = self._collect_cache_misses(cache, index.catalog)
            if pending_tasks:
                index.reserve(job.output for job in self.jobs if job.name not in self.results)
                with suppress(KeyboardInterrupt), self._open_executor(len(pending_tasks), on_progress) as executor:
                    self._run_tasks(pending_tasks, executor, cache, check_lock, on_progress)
                check_lock()
                self._remove_temporary_files()
            cache.compact()
            report = self._build_report()
            index.commit([model["output"] for model in report["models"] if model["output"]])
            failed_names = {model["name"] for model in report["models"] if model["status"] == "failed"}
            report["stale"] = index.list_stale({job.output for job in self.jobs if job.name in failed_names})
            if baseline:
                report["baseline"] = baseline.compare(report, self._unselected)
            self._write_reports(report)
        return report

    def _write_reports(self, report: Report) -> None:
        directory = self.request.output_directory
        if report["filtered"] or not report["complete"]:
            save_latest_results(directory)
        write_json_report(report, directory)
        storage.write_file(f"{directory}/{JUNIT_REPORT}", [render_junit_xml(report)])
        storage.write_file(f"{directory}/{HTML_REPORT}", render_html_report(report))

    def _build_report(self) -> Report:
        executor = "ray" if self.request.ray else "local"
        skipped, filtered = self._finder.skipped, bool(self._unselected)
        return build_report(self.request.zoo, executor, self._start_time, self.jobs, self.results, skipped, filtered)

    def _load_output_index(self) -> OutputIndex:
        index = OutputIndex(self.request.output_directory, self._all_jobs)
        index.check_overwrites(self.jobs)
        return index

    def _collect_cache_misses(self, cache: Cache, outputs: Catalog) -> list[PendingTask]:
        """Record a result for each job whose stat fingerprints match the cache, and return the other jobs."""
        pending_tasks, verbose = [], _logger.is_debug_enabled()
        for job in self.jobs:
            try:
                inputs = InputFiles.from_source(self._finder.catalog, job.source, job.options)
            except OSError as error:
                self.results[job.name] = TaskResult.from_failure(
                    "storage", "A file could not be read", storage.describe_error(error)
                )
                continue
            config_digest, output = compute_config_digest(job.options), f"{self.request.output_directory}/{job.output}"
            # The cache does not cover graph dumps, which may have been deleted.
            previous = None if self.request.force or "dump_graphviz" in job.options else cache.results.get(job.name)
            cache_entry = previous.cache_entry if previous else None
            if (
                previous
                and cache_entry
                and cache_entry.stat_fingerprint
                and cache_entry.stat_fingerprint == inputs.compute_stat_fingerprint(config_digest)
            ):
                info = outputs.get_info(output)
                if previous.status == "failed" or (
                    info and info.stat_fingerprint and info.stat_fingerprint == cache_entry.output_stat_fingerprint
                ):
                    self.results[job.name] = _mark_cached(previous)
                    continue
            if len(self._sample_files) < _MAX_SAMPLE_FILES:
                self._sample_files |= {posixpath.dirname(file): file for file in inputs.files}
            task = Task(
                job.name, job.source, output, job.options, config_digest, job.policy.timeout, cache_entry, verbose
            )
            pending_tasks.append(PendingTask(task, inputs.size, job.policy.retries))
        return pending_tasks

    def _run_tasks(
        self,
        pending_tasks: list[PendingTask],
        executor: Executor,
        cache: Cache,
        check_lock: Callable[[], None],
        on_progress: ProgressCallback,
    ) -> None:
        try:
            on_progress(TasksStarted("Converting", len(pending_tasks)))
            self._write_reports(self._build_report())  # a killed run must not leave the previous run's reports
            for completed in Scheduler(pending_tasks, executor).iterate_results():
                check_lock()
                for name, task_result in completed:
                    if task_result.status == "cached":  # the same content with new stat fingerprints
                        previous = dataclasses.replace(cache.results[name], cache_entry=task_result.cache_entry)
                        self.results[name] = _mark_cached(previous)
                    else:
                        self.results[name] = task_result
                results = [(name, self.results[name]) for name, _ in completed]
                cache.record_results(results)
                summaries = [TaskSummary(name, result.status, result.seconds) for name, result in results]
                on_progress(TasksCompleted(len(summaries), summaries))
        finally:
            on_progress(TasksEnded())

    @contextmanager
    def _open_executor(self, task_count: int, on_progress: ProgressCallback) -> Iterator[Executor]:
        request = self.request
        with ExitStack() as stack:
            if request.ray is None:
                from batchconv.batch.executors.local import LocalExecutor, count_usable_cores

                yield stack.enter_context(closing(LocalExecutor(min(request.jobs or count_usable_cores(), task_count))))
                return
            from batchconv.batch.executors.ray_connection import connect_ray

            marker = f"{self._state_directory}/run-{os.urandom(8).hex()}"
            storage.write_file(marker, [os.urandom(16)])
            stack.callback(storage.remove_file, marker)
            stack.enter_context(connect_ray(request.ray, request.jobs))
            from batchconv.batch.executors.ray_executor import RayExecutor

            jobs = None if request.ray == "local" else request.jobs  # a private Ray already has that many CPUs
            yield stack.enter_context(
                closing(RayExecutor(jobs, marker, list(self._sample_files.values()), on_progress))
            )

    def _remove_temporary_files(self) -> None:
        """Remove the partial files and markers that killed workers and drivers of any run left behind."""
        catalog = Catalog()
        for name in catalog.list_children(self._state_directory):
            if name.startswith("run-"):
                storage.remove_file(f"{self._state_directory}/{name}")
        if not storage.is_remote(self.request.output_directory):
            for directory in {posixpath.dirname(f"{self.request.output_directory}/{job.output}") for job in self.jobs}:
                for name in catalog.list_children(directory):
                    if _TEMPORARY_FILE.fullmatch(name):
                        storage.remove_file(f"{directory}/{name}")


def _mark_cached(previous: TaskResult) -> TaskResult:
    return dataclasses.replace(previous, status="failed" if previous.status == "failed" else "cached", attempts=0)
