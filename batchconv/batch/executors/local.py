"""The local executor: worker processes on this machine, each supervised by a thread."""

import os
import queue
import socket
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from batchconv._utils.supervisor import CancelledError
from batchconv.batch.executors.executor import Completion
from batchconv.batch.executors.task_runner import TaskRunner
from batchconv.batch.records import Batch

_MEMORY_FRACTION = 0.8


def count_usable_cores() -> int:
    cores = os.process_cpu_count() or 1
    with suppress(OSError, ValueError):  # the cgroup's CPU quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return cores


def get_usable_memory() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(memory * _MEMORY_FRACTION)


class LocalExecutor:
    """Starts batches in order, when a worker and enough memory are free. A batch above the limit runs alone."""

    def __init__(self, worker_count: int) -> None:
        self._queued_batches: deque[Batch] = deque()
        self._memory_limit, self._reserved_memory = get_usable_memory(), 0
        self._condition, self._stopping = threading.Condition(), threading.Event()
        self._completions: queue.SimpleQueue[Completion | Exception] = queue.SimpleQueue()
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, count_usable_cores() // worker_count))
        self._environment = {"OMP_NUM_THREADS": threads}
        self._threads = [threading.Thread(target=self._run_batches, daemon=True) for _ in range(worker_count)]
        for thread in self._threads:
            thread.start()

    def count_slots(self) -> int:
        return len(self._threads)

    def get_submission_limit(self) -> int:
        return 2 * self.count_slots()

    def submit(self, batch: Batch) -> None:
        with self._condition:
            self._queued_batches.append(batch)
            self._condition.notify_all()

    def wait(self, timeout: float) -> list[Completion]:
        completions: list[Completion] = []
        with suppress(queue.Empty):
            while True:
                completion = self._completions.get(not completions, timeout)
                if isinstance(completion, Exception):
                    raise completion
                completions.append(completion)
        return completions

    def close(self) -> None:
        with self._condition:
            self._stopping.set()
            self._condition.notify_all()
        for thread in self._threads:
            thread.join()

    def _run_batches(self) -> None:
        task_runner = TaskRunner(self._environment, socket.gethostname(), self._stopping)
        try:
            while True:
                batch = self._pop_batch()
                for task in batch.tasks:
                    if self._stopping.is_set():
                        return
                    self._completions.put((task.name, task_runner.run_task(task)))
                with self._condition:
                    self._reserved_memory -= batch.memory
                    self._condition.notify_all()
        except CancelledError:
            return
        except Exception as error:  # re-raised by `wait`
            self._completions.put(error)
        finally:
            task_runner.close()

    def _pop_batch(self) -> Batch:
        with self._condition:
            self._condition.wait_for(lambda: self._stopping.is_set() or self._can_start_next_batch())
            if self._stopping.is_set():
                raise CancelledError
            self._reserved_memory += self._queued_batches[0].memory
            return self._queued_batches.popleft()

    def _can_start_next_batch(self) -> bool:
        return bool(self._queued_batches) and (
            not self._reserved_memory or self._reserved_memory + self._queued_batches[0].memory <= self._memory_limit
        )
