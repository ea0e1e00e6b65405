"""The display of progress events: a bar on a terminal, and a line for each named task."""

import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from batchconv._utils.printing import sanitize_text
from batchconv._utils.progress import ProgressEvent, TasksCompleted, TasksEnded, TasksStarted, TaskSummary, Waiting

if TYPE_CHECKING:
    from rich.progress import Progress

_MAX_TASKS_LOGGED_INDIVIDUALLY = 200
_LOG_INTERVAL_SECONDS, _IDLE_LOG_INTERVAL_SECONDS = 10.0, 60.0


def print_notice(text: str) -> None:
    print(sanitize_text(text), file=sys.stderr, flush=True)


class ProgressDisplay:
    """With `heartbeat`, a stderr that is not a terminal gets a periodic line instead of the bar."""

    def __init__(self, *, heartbeat: bool = False) -> None:
        self._heartbeat = heartbeat
        self._task_count, self._completed_count, self._last_log_time = 0, 0, 0.0
        self._bar: Progress | None = None

    def handle_event(self, event: ProgressEvent) -> None:
        match event:
            case Waiting(message):
                print_notice(message)
            case TasksStarted(description, task_count):
                self._task_count, self._completed_count, self._last_log_time = task_count, 0, time.monotonic()
                if sys.stderr.isatty():
                    self._start_bar(description)
            case TasksCompleted(task_count, summaries):
                self._advance(task_count, summaries)
            case TasksEnded():
                self.close()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _start_bar(self, description: str) -> None:
        from rich import console, progress

        self.close()
        self._bar = progress.Progress(
            description,
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            transient=True,
        )
        self._bar_task_id = self._bar.add_task("", total=self._task_count)
        self._bar.start()

    def _advance(self, task_count: int, summaries: Sequence[TaskSummary]) -> None:
        for name, status, seconds in summaries:
            self._completed_count += 1
            if status == "failed" or self._task_count <= _MAX_TASKS_LOGGED_INDIVIDUALLY:
                self._log(f"{status} {name} ({seconds:.2f} s)")
        self._completed_count += task_count - len(summaries)
        interval = _LOG_INTERVAL_SECONDS if task_count else _IDLE_LOG_INTERVAL_SECONDS
        if self._bar:
            self._bar.update(self._bar_task_id, completed=self._completed_count)
        elif self._heartbeat and time.monotonic() - self._last_log_time > interval:
            self._log("running")

    def _log(self, text: str) -> None:
        print_notice(f"[{self._completed_count}/{self._task_count}] {text}")
        self._last_log_time = time.monotonic()
