"""The functions that run in a Ray worker: the shared storage check, and batches of tasks."""

import os
import socket
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from batchconv.batch import storage
from batchconv.batch.errors import RunError
from batchconv.batch.executors.loopback import restore_home
from batchconv.batch.executors.task_runner import TaskRunner
from batchconv.batch.fingerprints import compute_digest, get_converter_version
from batchconv.batch.records import Task, TaskResult

_HEADER_BYTES = 4096
_READ_TIMEOUT_SECONDS = 120.0
_REPORT_INTERVAL_SECONDS = 0.2
_SHARED_STORAGE_HINT = (
    "Put the zoo and OUT on storage that every node mounts at the same path, or use URIs such as s3://."
)


class NodeExpectations(NamedTuple):
    """The converter version and file content on the driver, which every node must match."""

    converter: str
    header_digests: dict[str, str]  # a digest of the size and the first bytes, by location

    @staticmethod
    def from_locations(locations: list[str]) -> "NodeExpectations":
        return NodeExpectations(
            get_converter_version(),
            {file: expected_digest for file in locations if (expected_digest := _compute_header_digest(file))},
        )


def _compute_header_digest(location: str) -> str | None:
    info = storage.Catalog().get_info(location)
    try:
        return (
            compute_digest([info.size, storage.read_file(location, _HEADER_BYTES).hex()])
            if info and info.size
            else None
        )
    except PermissionError:
        return None


def get_node_name() -> str:
    import ray

    return f"{socket.gethostname()}/{ray.get_runtime_context().get_node_id()[:8]}"


def check_node(expectations: NodeExpectations) -> None:
    restore_home()
    if get_converter_version() != expectations.converter:
        raise RunError(
            f"node {get_node_name()} has batchconv {get_converter_version()}, "
            f"but the driver has {expectations.converter}"
        )
    reader = ThreadPoolExecutor(1)  # a hung mount blocks forever, and no task timeout applies yet
    for location, expected_digest in expectations.header_digests.items():
        try:
            actual_digest, detail = reader.submit(_compute_header_digest, location).result(_READ_TIMEOUT_SECONDS), ""
        except OSError as error:
            actual_digest, detail = None, f" ({error.strerror or f'no response in {_READ_TIMEOUT_SECONDS:g} s'})"
        if actual_digest != expected_digest:
            problem = "reads different content from" if actual_digest else "cannot access"
            raise RunError(f"node {get_node_name()} {problem} {location}{detail}. {_SHARED_STORAGE_HINT}")


class _WorkerState:
    """The state that a Ray worker keeps between batches."""

    expectations: NodeExpectations | None = None
    task_runner: TaskRunner | None = None


def run_batch(tasks: list[Task], expectations: NodeExpectations) -> Iterator[list[TaskResult]]:
    """Yield the results of `tasks` in order, in groups: a Ray message costs as much as converting a small model."""
    if _WorkerState.expectations != expectations:  # the autoscaler adds nodes after the first check
        check_node(expectations)
        _WorkerState.expectations = expectations
    environment = {name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES",) if name in os.environ}
    if _WorkerState.task_runner is None or _WorkerState.task_runner.environment != environment:
        if _WorkerState.task_runner is not None:
            _WorkerState.task_runner.close()
        _WorkerState.task_runner = TaskRunner(environment, get_node_name())
    with ThreadPoolExecutor(1) as thread:
        futures = deque(thread.submit(_WorkerState.task_runner.run_task, task) for task in tasks)
        while futures:
            wait([futures[-1]], _REPORT_INTERVAL_SECONDS)
            finished = []
            while futures and futures[0].done():
                finished.append(futures.popleft().result())
            if finished:
                yield finished
