"""Run tasks in a supervised process, so that a crash, a hang or a memory kill fails only one attempt."""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Mapping

from batchconv._utils.supervisor import ProcessExitError, SupervisedProcess
from batchconv.batch.errors import RunError
from batchconv.batch.executors import worker
from batchconv.batch.fingerprints import get_converter_version
from batchconv.batch.records import Task, TaskResult

_START_TIMEOUT_SECONDS = 300.0
_MAX_SUMMARY_CHARACTERS = 600
_MAX_LOG_CHARACTERS = 1 << 20


class TaskRunner:
    """Owns one worker process, which is started on demand and restarted after it exits. Not thread-safe."""

    def __init__(self, environment: Mapping[str, str], node: str, stopping: threading.Event | None = None) -> None:
        self.environment, self._node, self._stopping = environment, node, stopping
        self._process: SupervisedProcess | None = None

    def run_task(self, task: Task) -> TaskResult:
        """Return the result of one attempt at `task`. Raises `CancelledError` once `stopping` is set."""
        start = time.perf_counter()
        try:
            task_result = self._send_task(task)
        except TimeoutError:
            cause = f"The conversion exceeded the timeout of {task.timeout:g} s"
            task_result = TaskResult.from_failure("timeout", cause, log=self.close())
        except ProcessExitError as error:
            task_result = _describe_worker_exit(error, self.close())
        except BaseException:  # a late result would be attributed to the next task
            self.close()
            raise
        task_result.node, task_result.seconds = self._node, task_result.seconds or time.perf_counter() - start
        task_result.log = task_result.log[-_MAX_LOG_CHARACTERS:]
        return task_result

    def close(self) -> str:
        """Stop the worker, and return the unread part of its log."""
        process, self._process = self._process, None
        if process is None:
            return ""
        try:
            return process.drain_log()
        finally:
            process.stop()

    def _send_task(self, task: Task) -> TaskResult:
        process = self._process if self._process and self._process.is_running() else self._start_worker()
        process.send(task)
        task_result: TaskResult = process.receive(task.timeout, self._stopping)
        task_result.log = process.drain_log()
        return task_result

    def _start_worker(self) -> SupervisedProcess:
        self.close()
        directory = tempfile.mkdtemp(prefix="batchconv-")
        environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **self.environment}
        self._process = process = SupervisedProcess(
            worker.__file__, [directory], environment, process_group=True, scratch_directory=directory
        )
        try:
            version = process.receive(_START_TIMEOUT_SECONDS, self._stopping)
        except ProcessExitError as error:
            if error.status is not None and error.status > 0:
                raise RunError(f"a worker cannot start on {self._node}: {_summarize_log(self.close())}") from None
            raise
        if version != get_converter_version():  # outputs would be cached under the previous version
            raise RunError(f"batchconv was changed on {self._node} during the run. Run the command again.")
        return process


def _describe_worker_exit(error: ProcessExitError, log: str) -> TaskResult:
    if error.is_out_of_memory:
        return TaskResult.from_failure("memory", "The worker was killed, most likely for lack of memory", log=log)
    return TaskResult.from_failure("crash", f"The worker crashed ({error})", _summarize_log(log), log)


def _summarize_log(log: str) -> str:
    _, fatal, stack = log.rpartition("Fatal Python error")
    summary = (fatal + stack)[:_MAX_SUMMARY_CHARACTERS] if fatal else log[-_MAX_SUMMARY_CHARACTERS:]
    return " ".join(summary.split())
