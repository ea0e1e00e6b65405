"""`report.json`, from which the other reports are rendered. docs/fleet.md describes its fields."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from batchconv._utils.printing import redact_credentials
from batchconv.batch import storage
from batchconv.batch.errors import RunError
from batchconv.batch.fingerprints import get_converter_version
from batchconv.batch.layout import JSON_REPORT, LAST_COMPLETE_REPORT
from batchconv.batch.records import FILE_OPTIONS, Job, TaskResult

REPORT_VERSION = 1

Report = dict[str, Any]
ModelEntry = dict[str, Any]  # an element of the report's `models`


def build_report(
    zoo: str,
    executor: str,
    start_time: float,
    jobs: Sequence[Job],
    results: Mapping[str, TaskResult],
    skipped: Mapping[str, str],
    filtered: bool = False,
) -> Report:
    models = [_build_entry(job, results[job.name]) for job in jobs if job.name in results]
    converted = [model for model in models if model["status"] == "converted"]
    work: dict[str, Counter[str]] = {}
    for model in converted:
        for kind, backends in model["work"].items():
            work.setdefault(kind, Counter()).update(backends)
    statuses = Counter(model["status"] for model in models)
    return {
        "version": REPORT_VERSION,
        "converter": get_converter_version(),
        "zoo": redact_credentials(zoo),
        "executor": executor,
        "complete": len(models) == len(jobs),
        "filtered": filtered,
        "started": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(start_time)),
        "seconds": round(time.time() - start_time, 3),
        "counts": {
            **{status: statuses[status] for status in ("converted", "cached", "failed")},
            "expected_failures": sum(model["status"] == "failed" and model["expected_failure"] for model in models),
            "unfinished": len(jobs) - len(models),
        },
        "nodes": Counter(model["node"] for model in models if model["attempts"] and model["node"]),
        "backends": Counter(model["backend"] for model in converted),
        "work": work,
        "unfinished": [job.name for job in jobs if job.name not in results],
        "skipped": {redact_credentials(location): reason for location, reason in skipped.items()},
        "stale": [],
        "baseline": None,
        "models": models,
    }


def _build_entry(job: Job, task_result: TaskResult) -> ModelEntry:
    failed, expected = task_result.status == "failed", job.policy.expect_failure
    if failed and isinstance(expected, str):
        expected = any(expected in problem for problem in task_result.problems)
    entry = {
        "name": job.name,
        "status": task_result.status,
        "source": redact_credentials(job.source),
        "output": None if failed else job.output,
        "options": {
            name: redact_credentials(value) if name in FILE_OPTIONS else value for name, value in job.options.items()
        },
        "problems": task_result.problems,
        "expected_failure": bool(expected),
        "seconds": round(task_result.seconds, 4),
        "attempts": task_result.attempts,
        "node": task_result.node,
    }
    if failed:
        return entry | {
            "failure": task_result.failure,
            "causes": task_result.causes,
            "missing_ops": task_result.missing_ops,
            "log": task_result.log,
        }
    return entry | task_result.result


def format_headline(report: Report) -> str:
    counts = report["counts"]
    text = f"{counts['converted']} converted, {counts['cached']} cached, {counts['failed']} failed"
    if counts["expected_failures"]:
        text += f" ({counts['expected_failures']} as expected)"
    return text if report["complete"] else f"Incomplete: {text}, {counts['unfinished']} unfinished"


def list_unexpected_failures(report: Report) -> list[ModelEntry]:
    return [model for model in report["models"] if model["status"] == "failed" and not model["expected_failure"]]


def rank_causes(models: Sequence[ModelEntry], field: str) -> list[tuple[str, list[ModelEntry]]]:
    """Return each value of `field` (`causes` or `missing_ops`) with its models, by descending model count."""
    blocked: dict[str, list[ModelEntry]] = {}
    for model in models:
        for item in model.get(field, ()):
            blocked.setdefault(item, []).append(model)
    return sorted(blocked.items(), key=lambda item: (-len(item[1]), item[0]))


def read_report(location: str) -> Report:
    """Read the report at `location`, which this release or an earlier one wrote."""
    try:
        report: Report = json.loads(storage.read_file(location))
        if report["version"] > REPORT_VERSION:
            raise RunError(f"{location} has version {report['version']}, which requires a newer batchconv")
        if "complete" in report and all({"name", "status", "output"} <= model.keys() for model in report["models"]):
            return report
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise RunError(f"{location} is not a batchconv report")


def read_latest_results(output_directory: str) -> Report:
    """Return the latest results in `output_directory`.

    An incomplete report is replaced by the last complete one, and a filtered report is merged with it.
    """
    report = read_report(f"{output_directory}/{JSON_REPORT}")
    if report["complete"] and not report.get("filtered"):
        return report
    try:
        previous = read_report(f"{output_directory}/{LAST_COMPLETE_REPORT}")
    except FileNotFoundError:
        return report
    if not report["complete"]:
        return previous
    return report | {"models": list({model["name"]: model for model in previous["models"] + report["models"]}.values())}


def _encode_report(report: Report) -> Iterator[bytes]:
    """Yield `report` as JSON with one line per model, which is fast to write and suits grep and diff."""
    yield b"{\n"
    for name, value in report.items():
        if name != "models":
            yield f' "{name}": {json.dumps(value)},\n'.encode()
    yield b' "models": ['
    for index, model in enumerate(report["models"]):
        yield f"{',' if index else ''}\n  {json.dumps(model, default=str)}".encode()
    yield b"\n ]\n}\n"


def save_latest_results(output_directory: str) -> None:
    """Save the results for `read_latest_results`, before report.json is replaced by one that omits some models."""
    with suppress(FileNotFoundError, RunError):
        storage.write_file(
            f"{output_directory}/{LAST_COMPLETE_REPORT}", _encode_report(read_latest_results(output_directory))
        )


def write_json_report(report: Report, output_directory: str) -> None:
    storage.write_file(f"{output_directory}/{JSON_REPORT}", _encode_report(report))
