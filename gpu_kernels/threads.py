"""A minimal thread pool. `concurrent.futures` would add 10% to start-up time, and allocate a future for every tile."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence

_MAX_THREADS = 16


def get_default_thread_count() -> int:
    """Return OMP_NUM_THREADS, which Ray sets to a task's CPU allocation, or else the number of usable cores."""
    if (setting := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(setting):
        return int(setting)
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(core_count, _MAX_THREADS)


def run_tasks[T](tasks: Sequence[Callable[[], T]], threads: int) -> list[T]:
    """Run `tasks` on at most `threads` threads and return their results in order.

    After an exception no task starts, and it is raised when the running tasks have finished.
    """
    pending, results, errors = deque(enumerate(tasks)), dict[int, T](), list[BaseException]()

    def run_worker() -> None:
        while not errors:
            try:
                index, task = pending.popleft()
            except IndexError:
                return
            try:
                results[index] = task()
            except BaseException as error:
                errors.append(error)

    workers = [threading.Thread(target=run_worker) for _ in range(min(threads, len(tasks)) - 1)]
    for thread in workers:
        thread.start()
    try:
        run_worker()
    finally:
        pending.clear()
        for thread in workers:
            thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(tasks))]
