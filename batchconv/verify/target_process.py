"""The client of the subprocess that runs a file on its target's own runtime."""

import importlib.metadata
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import Any

from batchconv._utils.supervisor import ProcessExitError, SupervisedProcess
from batchconv.interpreter import Deadline
from batchconv.ir.fast_dataclass import fast_dataclass
from batchconv.verify import limits, target_worker
from batchconv.verify.input_generation import Feeds

# The name and the distribution of each target's runtime.
_RUNTIMES = {
    "gpu": ("LiteRT GPU accelerator", "ai-edge-litert"),
    "micro": ("TFLite Micro", "tflite-micro"),
    "ethos-u": ("Vela", "ethos-u-vela"),
}
_NO_GPU = re.compile(r"No adapters found|GPU accelerator could not be loaded|Failed to initialize WebGPU environment")
_INFORMATIONAL_LINE = re.compile(
    r"INFO|VERBOSE|[IW]0000|WARNING: |Warning: maxDynamic|\[RecordingMicro|ERROR: Following|\w+ operations will"
)
_MAX_MESSAGE_LENGTH = 400


class RuntimeUnavailableError(Exception):
    """The target's runtime is not installed."""


class TargetFailure(Exception):
    """The target's runtime rejected the file, failed to run it, or crashed."""


@fast_dataclass(frozen=False)
class TargetRun:
    """What a runtime reported about a file. A field is None or empty if the runtime does not report it."""

    runtime: str  # its name and version
    cpu_operator_count: int | None = None
    partition_count: int | None = None
    cpu_operators: list[tuple[str, str]] | None = None  # the code and the output tensor's name
    fallback_reasons: dict[str, str] = field(default_factory=dict)  # by operator code
    arena_bytes: int | None = None
    outputs: list[Feeds] = field(default_factory=list)  # of each call; the GPU's are flattened
    limit_error: Exception | None = None  # the timeout or `MemoryError` that ended the calls after loading


def get_runtime_name(target: str) -> str:
    """Return the name and version of the runtime of `target`. Raises `RuntimeUnavailableError` if it is missing."""
    name, distribution = _RUNTIMES[target]
    try:
        return f"{name} {importlib.metadata.version(distribution)}"
    except importlib.metadata.PackageNotFoundError:
        raise RuntimeUnavailableError(f"{name} is not installed (install batchconv's extra {target!r})") from None


def run_on_target(
    target: str, path: Path, calls: Sequence[Feeds] = (), output_types: Mapping[str, Any] = {}, npu: str = ""
) -> TargetRun:
    """Load the file at `path` in the runtime of `target`, and run `calls` on its first signature.

    Args:
        target: "gpu", "micro" or "ethos-u".
        path: A .tflite file.
        calls: The inputs of each call, by name and in the file's order.
        output_types: The (shape, dtype) of each output, by name and in the file's order.
        npu: Vela's accelerator configuration, such as "ethos-u85-256".

    Raises:
        RuntimeUnavailableError: The runtime, or a GPU driver, is not installed.
        TargetFailure: The runtime rejects the file.
        VerificationTimeoutError, MemoryError: A limit was reached while loading.
    """
    runtime, deadline = get_runtime_name(target), Deadline(limits.TIMEOUT_SECONDS, limits.VerificationTimeoutError)
    with tempfile.TemporaryDirectory(prefix="batchconv-") as directory:
        process = SupervisedProcess(target_worker.__file__, [directory], {"OPENBLAS_NUM_THREADS": "1"})
        try:
            process.send((target, str(path.absolute()), calls, output_types, npu))
            run = TargetRun(runtime, **_receive_response(process, deadline))
            try:
                run.outputs = _receive_response(process, deadline)
            except (limits.VerificationTimeoutError, MemoryError) as error:
                run.limit_error = error
            log = process.drain_log()
        finally:
            process.stop()
    if match := re.search(r"Arena allocation total (\d+) bytes", log):
        run.arena_bytes = int(match[1])
    run.fallback_reasons = _parse_fallback_reasons(log)
    return run


def _receive_response(process: SupervisedProcess, deadline: Deadline) -> Any:
    try:
        response = process.receive(deadline.get_remaining_seconds())
    except TimeoutError:
        raise limits.VerificationTimeoutError from None
    except ProcessExitError as error:
        response = MemoryError() if error.is_out_of_memory else f"the process crashed ({error})"
    if isinstance(response, MemoryError):
        raise response
    if not isinstance(response, str):
        return response
    if _NO_GPU.search(log := process.drain_log()):
        raise RuntimeUnavailableError("LiteRT's GPU accelerator found no GPU driver, such as Vulkan")
    # The runtimes write the cause to the log, not into the exception.
    causes = dict.fromkeys(line for line in map(str.strip, log.splitlines()) if not _INFORMATIONAL_LINE.match(line))
    raise TargetFailure("; ".join(filter(None, [*causes, response]))[-_MAX_MESSAGE_LENGTH:])


def _parse_fallback_reasons(log: str) -> dict[str, str]:
    """Return the reasons by operator code that the GPU accelerator or Vela logged."""
    gpu_lines = "".join(re.findall(r"not supported by GPU delegate:\n(.*?)\w+ operations will run", log, re.DOTALL))
    return dict(
        re.findall(r"^(?:CUSTOM )?(\w+): (.*)", gpu_lines, re.MULTILINE)
        + re.findall(r"operator: (\w+), ofm: .*\nReason: (.*?)(?: \(.*\))?$", log, re.MULTILINE)
    )
