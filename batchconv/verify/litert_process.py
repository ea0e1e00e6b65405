"""The client of the LiteRT subprocess. Each converting thread has one process, which is restarted if it exits."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from batchconv._utils.supervisor import ProcessExitError, SupervisedProcess
from batchconv.interpreter import Deadline
from batchconv.verify import limits, litert_worker
from batchconv.verify.litert_worker import Request

_FAILED_ALLOCATION = re.compile(r"bad_alloc|data != nullptr|failed to allocate", re.IGNORECASE)

InferenceOutputs = list[dict[str | int, Any]]


class RuntimeFailure(Exception):
    """LiteRT rejected the file, failed to run it, or crashed."""


def _translate_exit(error: ProcessExitError, log: str) -> Exception:
    if error.is_out_of_memory or _FAILED_ALLOCATION.search(log):
        return MemoryError()
    last_line = log.strip().rpartition("\n")[2][-200:]
    detail = f": {last_line}" if last_line and not last_line.startswith("INFO") else ""
    return RuntimeFailure(f"the LiteRT process crashed ({error}){detail}")


_local = threading.local()


def start_process() -> SupervisedProcess:
    """Return this thread's process, starting it if needed. An early call overlaps LiteRT's import with conversion."""
    process: SupervisedProcess | None = getattr(_local, "process", None)
    if process is None or not process.is_running():
        environment = {"OPENBLAS_NUM_THREADS": "1"}
        process = _local.process = SupervisedProcess(
            litert_worker.__file__, [str(limits.MAX_RUNTIME_BYTES)], environment
        )
    return process


class PendingRequest:
    """An asynchronous request. Use it as a context manager, and call `receive_outputs` at most once."""

    def __init__(self, request: Request | None, deadline: Deadline | None = None) -> None:
        """If `request` is None, the process releases its cached interpreters."""
        self._process, self._has_response = start_process(), False
        self._deadline = deadline if request and request.calls else None  # loading has its own timeout
        self._process.drain_log()
        self._process.send(request and tuple(request))

    def __enter__(self) -> "PendingRequest":
        return self

    def __exit__(self, *_: object) -> None:
        if not self._has_response:  # the unread response would be returned for the next request
            self._process.stop()

    def receive_outputs(self) -> InferenceOutputs:
        """Return the outputs.

        Raise `RuntimeFailure` for an invalid file, and `MemoryError` or `VerificationTimeoutError` at a limit.
        """
        timeout = self._deadline.get_remaining_seconds() if self._deadline else limits.TIMEOUT_SECONDS
        try:
            response: InferenceOutputs | str | MemoryError = self._process.receive(timeout)
        except TimeoutError:
            raise limits.VerificationTimeoutError from None
        except ProcessExitError as error:
            raise _translate_exit(error, self._process.drain_log()) from None
        self._has_response = True
        if isinstance(response, str):
            raise RuntimeFailure(response[-400:])
        if isinstance(response, MemoryError):
            raise response
        return response


@contextmanager
def enable_interpreter_reuse() -> Iterator[None]:
    """Share interpreters between stateless requests, and release them at the end, since they keep their files open."""
    _local.reuses_interpreters = True
    try:
        yield
    finally:
        _local.reuses_interpreters = False
        with suppress(RuntimeFailure, MemoryError, limits.VerificationTimeoutError), PendingRequest(None) as pending:
            pending.receive_outputs()


def can_reuse_interpreters() -> bool:
    return getattr(_local, "reuses_interpreters", False)


def run_request(request: Request, deadline: Deadline | None = None) -> InferenceOutputs:
    with PendingRequest(request, deadline) as pending:
        return pending.receive_outputs()
