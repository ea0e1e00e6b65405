"""The script that runs in a `SupervisedProcess`. It imports only the standard library, to start quickly."""

import importlib.machinery
import os
import pickle
import sys
import threading
import time
import types
from collections.abc import Iterator
from typing import Any

READY_MARKER = b"batchconv child process ready\n"

# Only the parent holds the write end of the watchdog's stdin. When the parent exits for any reason, the watchdog
# kills this process group, even if this process is blocked with the GIL held.
_WATCHDOG_SCRIPT = 'read -r _; rm -rf -- "$1"; kill -s KILL 0'


def _exit_with_parent(parent_pid: int) -> None:
    """Poll for the parent's exit, since EOF on stdin goes unnoticed while a request runs."""
    while os.getppid() == parent_pid:
        time.sleep(1)
    os._exit(1)


def _read_requests() -> Iterator[Any]:
    stream = os.fdopen(0, "rb")
    while stream.peek(1):
        yield pickle.load(stream)


def main(script: str, watchdog_descriptor: str, scratch_directory: str, *arguments: str) -> None:
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints goes to the log
    responses.write(READY_MARKER)
    if watchdog_descriptor:
        import subprocess

        command = ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "batchconv-watchdog", scratch_directory]
        _watchdog = subprocess.Popen(command, stdin=int(watchdog_descriptor))
    else:
        threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    # Loaded by path, so that the packages that contain the script are not imported.
    module = sys.modules["__worker__"] = types.ModuleType("__worker__")
    importlib.machinery.SourceFileLoader(module.__name__, script).exec_module(module)
    for response in module.serve_requests(_read_requests(), *arguments):
        sys.stdout.flush()
        pickle.dump(response, responses, pickle.HIGHEST_PROTOCOL)
        responses.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
