"""The events that batch runs and calibration pass to a progress callback. Their display belongs to `cli/`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Waiting(NamedTuple):
    """The work is blocked on a lock or on cluster resources."""

    message: str


class TasksStarted(NamedTuple):
    """A stage of `task_count` tasks begins."""

    description: str
    task_count: int


class TaskSummary(NamedTuple):
    name: str
    status: str
    seconds: float


class TasksCompleted(NamedTuple):
    """`task_count` more tasks are complete. A batch run sends this several times a second, also with a count of 0."""

    task_count: int
    summaries: Sequence[TaskSummary] = ()  # empty if the tasks have no names


class TasksEnded(NamedTuple):
    """No more tasks complete. Sent once after `TasksStarted`, also if the stage is interrupted or fails."""


type ProgressEvent = Waiting | TasksStarted | TasksCompleted | TasksEnded
type ProgressCallback = Callable[[ProgressEvent], None]

_callback: ContextVar[ProgressCallback] = ContextVar("progress_callback", default=lambda event: None)


@contextmanager
def report_progress_to(callback: ProgressCallback) -> Iterator[None]:
    """Pass the events of `track_progress` in this thread to `callback`."""
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


def track_progress[T](items: Sequence[T], description: str) -> Iterator[T]:
    """Yield `items`, and report each as a completed task when the next one is requested."""
    on_progress = _callback.get()
    on_progress(TasksStarted(description, len(items)))
    try:
        for item in items:
            yield item
            on_progress(TasksCompleted(1))
    finally:
        on_progress(TasksEnded())
