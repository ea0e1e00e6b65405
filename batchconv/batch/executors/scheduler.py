"""Task ordering, batching, resource requests and retries, shared by both executors."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from batchconv._utils.logs import Logger
from batchconv.batch.executors.executor import Executor
from batchconv.batch.records import Batch, Task, TaskResult

_MEGABYTE = 1 << 20
_BASE_MEMORY = 192 * _MEGABYTE  # a worker and its verifier
_BATCH_BYTES, _BATCH_MODELS = 8 * _MEGABYTE, 32
_BATCHES_PER_SLOT = 4  # batches shrink toward the end, so that workers finish together
_RETRY_MEMORY_FACTOR = 4
_MAX_WORKER_LOSSES = 8  # node losses have their own limit, since the model is rarely the cause
_RETRYABLE_FAILURES = ("crash", "timeout", "memory", "storage")
_GPU_CALIBRATION_BYTES, _GPU_FOLDING_BYTES = 8 * _MEGABYTE, 4096 * _MEGABYTE
_WAIT_SECONDS = 0.2
_MAX_REPORTED_LOG_CHARACTERS = 20_000

_logger = Logger(__name__)


@dataclass(slots=True)
class PendingTask:
    task: Task
    size: int  # the total size of the input files, in bytes
    retries: int
    attempts: int = 0
    loss_count: int = 0
    memory_factor: int = 1

    @property
    def memory(self) -> int:
        """The bytes to reserve, rounded up to a power of two because Ray keeps a queue per distinct request."""
        options = self.task.options
        # Weights are memory-mapped. Running the model adds copies: the reference, the output and LiteRT's packing.
        copies = 4 if options.get("verify", True) or options.get("calibration") else 1
        return self.memory_factor << (_BASE_MEMORY + copies * self.size - 1).bit_length()

    @property
    def benefits_from_gpu(self) -> bool:
        options = self.task.options
        threshold = _GPU_CALIBRATION_BYTES if options.get("calibration") else _GPU_FOLDING_BYTES
        device = options.get("device", "auto")
        return bool(device == "cuda" or (device == "auto" and self.size >= threshold))


def _forward_worker_log(name: str, task_result: TaskResult) -> None:
    """Log the worker's output, and keep its end in `task_result` only if the report needs it to explain a failure."""
    for line in task_result.log.splitlines():
        _logger.debug("%s: %s", name, line)
    is_reported = task_result.failure not in (None, "refused")
    task_result.log = task_result.log[-_MAX_REPORTED_LOG_CHARACTERS:] if is_reported else ""


class Scheduler:
    def __init__(self, pending_tasks: Iterable[PendingTask], executor: Executor) -> None:
        self._executor = executor
        self._pending_tasks = {pending.task.name: pending for pending in pending_tasks}
        self._queue = sorted((-pending.size, name) for name, pending in self._pending_tasks.items())  # a heap
        self._outstanding_by_task: dict[str, set[str]] = {}  # the unfinished tasks of each submitted task's batch
        self._submitted_count = 0

    def iterate_results(self) -> Iterator[list[tuple[str, TaskResult]]]:
        """Yield the new final results by job name after each poll, even if there are none, so a caller can stop."""
        while self._pending_tasks:
            while self._queue and self._submitted_count < self._executor.get_submission_limit():
                self._submit_batch(self._pop_batch())
            completions = self._executor.wait(_WAIT_SECONDS)
            yield [
                (name, task_result)
                for name, task_result in completions
                if self._handle_completion(name, task_result) and task_result
            ]

    def _pop_batch(self) -> list[PendingTask]:
        max_length = min(_BATCH_MODELS, len(self._queue) // (_BATCHES_PER_SLOT * self._executor.count_slots()))
        batch = [self._pending_tasks[heapq.heappop(self._queue)[1]]]
        size = batch[0].size
        while self._queue and len(batch) < max_length and not batch[0].attempts:
            candidate = self._pending_tasks[self._queue[0][1]]
            size += candidate.size
            if size > _BATCH_BYTES or candidate.attempts or candidate.benefits_from_gpu != batch[0].benefits_from_gpu:
                break
            heapq.heappop(self._queue)
            batch.append(candidate)
        return batch

    def _submit_batch(self, batch: list[PendingTask]) -> None:
        names = {pending.task.name for pending in batch}
        self._outstanding_by_task.update(dict.fromkeys(names, names))
        self._submitted_count += 1
        memory = max(pending.memory for pending in batch)
        self._executor.submit(Batch([pending.task for pending in batch], memory, batch[0].benefits_from_gpu))

    def _handle_completion(self, name: str, task_result: TaskResult | None) -> bool:
        """Return whether `task_result` is final. Otherwise the task is queued again."""
        outstanding = self._outstanding_by_task.pop(name)
        outstanding.remove(name)
        self._submitted_count -= not outstanding
        pending = self._pending_tasks[name]
        if task_result is not None:
            _forward_worker_log(name, task_result)
        if task_result is None or self._record_attempt(pending, task_result):
            heapq.heappush(self._queue, (-pending.size, name))
            return False
        task_result.attempts = pending.attempts
        del self._pending_tasks[name]
        return True

    @staticmethod
    def _record_attempt(pending: PendingTask, task_result: TaskResult) -> bool:
        """Count the attempt that produced `task_result`, and return whether to retry."""
        pending.attempts += 1
        if task_result.failure == "lost":
            pending.loss_count += 1
            return pending.loss_count < _MAX_WORKER_LOSSES
        if task_result.failure in ("memory", "crash"):  # a failed allocation often ends in a crash
            pending.memory_factor *= _RETRY_MEMORY_FACTOR
        return task_result.failure in _RETRYABLE_FAILURES and pending.attempts - pending.loss_count <= pending.retries
