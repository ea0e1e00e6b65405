"""Running the command line in a subprocess with a memory limit."""

import contextlib
import io
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

from batchconv import cli

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [__name__, "pytest", "batchconv.readers.tensorflow.saved_model", "batchconv.conversion.verification"]
)


def _run(arguments, limits):
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name.upper()}"), (limit, limit))
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        return cli.main(arguments), printed.getvalue()


def run_cli(*arguments, **limits):
    """Run the command line with `arguments` and return its exit status and output. Uncaught exceptions propagate."""
    with ProcessPoolExecutor(1, _PROCESSES) as process:
        return process.submit(_run, list(map(str, arguments)), {"data": 2 << 30, "cpu": 60, **limits}).result()
