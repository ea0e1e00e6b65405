"""Fault injection for worker processes: opening MODEL triggers the fault that the file MODEL.fault names.

The worker first appends its process ID to MODEL.pids. `hang` lasts until the fault file is removed.
"""

import os
import resource
import signal
import sys
import time
from pathlib import Path


def _inject_fault(event, arguments):
    if event != "open" or not str(arguments[0]).endswith(".pb"):
        return
    fault = Path(f"{arguments[0]}.fault")
    if not fault.exists():
        return
    kind, *once = fault.read_text().split()
    with open(f"{arguments[0]}.pids", "a") as pids:
        pids.write(f"{os.getpid()}\n")
    if once:
        fault.unlink()
    if kind == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "bug":
        raise ZeroDivisionError("injected s3://user:hunter2@bucket")
    if kind == "exhaust":
        raise MemoryError
    if kind == "touch":
        os.utime(arguments[0], (1, 1))
    while kind == "hang" and fault.exists():
        time.sleep(0.05)


if any(argument.endswith("executors/worker.py") for argument in sys.orig_argv):
    sys.addaudithook(_inject_fault)
