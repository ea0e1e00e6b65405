"""A supervised child process for work that can crash, hang or exhaust memory. Messages are pickles on its pipes."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from batchconv._utils import child_process
from batchconv._utils.printing import redact_credentials

_CANCELLATION_POLL_SECONDS = 0.2
_EXIT_TIMEOUT_SECONDS = 5.0


class CancelledError(Exception):
    """The response is no longer needed."""


class ProcessExitError(Exception):
    """The child process exited without a response. `status` is None if it only closed its pipe."""

    def __init__(self, status: int | None) -> None:
        super().__init__(status)
        self.status = status

    @property
    def is_out_of_memory(self) -> bool:
        """Whether the process got a SIGKILL that its supervisor did not send, as the OOM killer does."""
        return sys.platform == "linux" and self.status == -signal.SIGKILL

    def __str__(self) -> str:
        if self.status is None:
            return "closed pipe"
        return (self.status < 0 and signal.strsignal(-self.status)) or f"exit status {self.status}"


class SupervisedProcess:
    """A Python process that ends on `stop`, when this object is collected, or when its parent exits. Not thread-safe.

    Args:
        script: A file that defines the generator `serve_requests(requests, *arguments)`, which yields responses.
        arguments: Passed to `serve_requests`.
        environment: Variables to set in addition to the inherited ones.
        process_group: Whether to start a session, so that Ctrl-C does not reach the process and its descendants are
            killed with it. Requires POSIX.
        scratch_directory: Removed on `stop`, and with `process_group` also if the parent is killed.
    """

    def __init__(
        self,
        script: str,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        *,
        process_group: bool = False,
        scratch_directory: str = "",
    ) -> None:
        self._parent_pid, self._process_group, self._is_ready = os.getpid(), process_group, False
        with ExitStack() as resources, ExitStack() as child_resources:
            self._log = resources.enter_context(tempfile.TemporaryFile(buffering=0))
            inherited_descriptors, watchdog_descriptor = [], ""
            if process_group:
                read_end, write_end = os.pipe()
                child_resources.callback(os.close, read_end)
                resources.callback(os.close, write_end)
                inherited_descriptors, watchdog_descriptor = [read_end], str(read_end)
            command = [sys.executable, "-P", child_process.__file__, script, watchdog_descriptor, scratch_directory]
            self.popen = subprocess.Popen(
                [*command, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pass_fds=inherited_descriptors,
                start_new_session=process_group,
                env={**os.environ, **environment},
            )
            self.stop = weakref.finalize(
                self, _stop_process, self.popen, self._parent_pid, process_group, scratch_directory, resources.pop_all()
            )

    def is_running(self) -> bool:
        """Return whether the process accepts requests. After a fork, only the original parent may use it."""
        return os.getpid() == self._parent_pid and self.popen.poll() is None

    def send(self, request: object) -> None:
        assert self.popen.stdin is not None
        with suppress(BrokenPipeError):  # `receive` reports the exit
            pickle.dump(request, self.popen.stdin, pickle.HIGHEST_PROTOCOL)
            self.popen.stdin.flush()

    def receive(self, timeout: float, cancelled: threading.Event | None = None) -> Any:
        """Return the next response. After any exception, the caller must `stop` the process.

        Raises:
            TimeoutError: No response arrived within `timeout` seconds, so the process was killed.
            CancelledError: `cancelled` was set, so the process was killed.
            ProcessExitError: The process exited by itself.
        """
        finished, kill_reasons = threading.Event(), list[Exception]()

        def kill_on_timeout() -> None:
            deadline = time.monotonic() + timeout
            while not finished.wait(min(_CANCELLATION_POLL_SECONDS, deadline - time.monotonic())):
                is_cancelled = cancelled is not None and cancelled.is_set()
                if is_cancelled or time.monotonic() >= deadline:
                    kill_reasons.append(CancelledError() if is_cancelled else TimeoutError())
                    _kill_process(self.popen, self._process_group)
                    return

        monitor = threading.Thread(target=kill_on_timeout, daemon=True)
        monitor.start()
        try:
            try:
                response = self._read_response()
            finally:
                finished.set()
                monitor.join()
        except (EOFError, pickle.UnpicklingError):
            if not kill_reasons:
                with suppress(subprocess.TimeoutExpired):
                    self.popen.wait(_EXIT_TIMEOUT_SECONDS)
                raise ProcessExitError(self.popen.returncode) from None
        if kill_reasons:
            raise kill_reasons[0]
        return response

    def _read_response(self) -> Any:
        assert self.popen.stdout is not None
        if not self._is_ready:  # skip what `sitecustomize` printed before stdout was redirected
            self._is_ready = any(line.endswith(child_process.READY_MARKER) for line in self.popen.stdout)
        return pickle.load(self.popen.stdout)

    def drain_log(self) -> str:
        """Return what the process wrote to stdout and stderr since the last call, with credentials redacted."""
        self._log.seek(0)
        text = self._log.read().decode(errors="replace")
        self._log.seek(0)  # the child shares this offset
        self._log.truncate()
        return redact_credentials(text)


def _kill_process(popen: "subprocess.Popen[bytes]", process_group: bool) -> None:
    if process_group:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(popen.pid, signal.SIGKILL)
    else:
        popen.kill()


def _stop_process(
    popen: "subprocess.Popen[bytes]", parent_pid: int, process_group: bool, scratch_directory: str, resources: ExitStack
) -> None:
    with resources:
        if os.getpid() == parent_pid:
            _kill_process(popen, process_group)
            popen.communicate()
            if scratch_directory:
                shutil.rmtree(scratch_directory, ignore_errors=True)
