"""The script of a worker process, which runs tasks in sequence for `task_runner.py`."""

import faulthandler
from collections.abc import Iterator
from typing import Any


def serve_requests(tasks: Iterator[Any], scratch_directory: str) -> Iterator[object]:
    faulthandler.enable()  # before the imports, which can crash too
    from batchconv._utils.logs import log_to_stderr
    from batchconv.batch.fingerprints import get_converter_version
    from batchconv.batch.task import run_task

    yield get_converter_version()  # signals readiness
    for task in tasks:
        with log_to_stderr(task.verbose):
            yield run_task(task, f"{scratch_directory}/copies")
