"""The records that the planner, the workers and the reports exchange."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from batchconv._utils.printing import redact_credentials

# Options that name a file or directory, whose content is part of a conversion.
FILE_OPTIONS = ("calibration", "recorded", "match", "labels")

Status = Literal["converted", "cached", "failed"]
Failure = Literal["refused", "bug", "storage", "crash", "timeout", "memory", "lost"]


class ExecutionPolicy(NamedTuple):
    """The settings of a job that do not affect the content of its output."""

    timeout: float = 900.0  # seconds for one attempt
    retries: int = 1
    expect_failure: bool | str = False  # a string must also occur in one of the problems
    overwrite: bool = False  # whether the output may replace a file that no run wrote


class Job(NamedTuple):
    """One output file to produce."""

    name: str
    source: str
    options: dict[str, Any]
    policy: ExecutionPolicy
    output: str = ""  # relative to the output directory; assigned once all names are known


class CacheEntry(NamedTuple):
    """Identifies a result's inputs and output. Unchanged stat fingerprints make reading the files unnecessary."""

    key: str  # the digest of the configuration and the input content
    stat_fingerprint: str | None
    output_digest: str | None = None
    output_stat_fingerprint: str | None = None


class Task(NamedTuple):
    """A job with absolute locations and its previous cache entry, as sent to a worker."""

    name: str
    source: str
    output: str
    options: dict[str, Any]
    config_digest: str  # the digest of the converter and the options
    timeout: float
    previous: CacheEntry | None
    verbose: bool = False  # whether the worker logs debug records


class Batch(NamedTuple):
    """Tasks that one worker runs in sequence, with the resources that the largest of them requires."""

    tasks: list[Task]
    memory: int
    gpu: bool


@dataclass(slots=True)
class TaskResult:
    status: Status
    result: dict[str, Any] = field(default_factory=dict)  # the fields of `batchconv.Result` that reports keep
    failure: Failure | None = None
    problems: list[str] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)  # the problems without the names of files and nodes
    missing_ops: list[str] = field(default_factory=list)
    seconds: float = 0.0
    node: str | None = None
    attempts: int = 1  # 0 for a cache hit
    cache_entry: CacheEntry | None = None  # None if the result must not be cached
    log: str = ""  # the worker's redacted output; never cached

    def __post_init__(self) -> None:
        self.problems, self.causes = [*map(redact_credentials, self.problems)], [*map(redact_credentials, self.causes)]

    @staticmethod
    def from_failure(failure: Failure, cause: str, detail: str = "", log: str = "") -> "TaskResult":
        return TaskResult("failed", failure=failure, problems=[f"{cause}. {detail}".strip()], causes=[cause], log=log)
