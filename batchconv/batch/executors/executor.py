"""The interface between the scheduler and an executor."""

from typing import Protocol

from batchconv.batch.records import Batch, TaskResult

# A task's name and its result, or None if it was returned without an attempt. One for each submitted task.
Completion = tuple[str, TaskResult | None]


class Executor(Protocol):
    def count_slots(self) -> int:
        """Return the number of batches that can run concurrently."""

    def get_submission_limit(self) -> int:
        """Return the maximum number of submitted, unfinished batches."""

    def submit(self, batch: Batch) -> None: ...

    def wait(self, timeout: float) -> list[Completion]:
        """Return the new completions as soon as there is one, or an empty list after `timeout` seconds."""

    def close(self) -> None:
        """Cancel the unfinished tasks."""
