"""What `batchconv run` prints at the end: the summary of a report, or the plan of a dry run."""

from collections.abc import Mapping, Sequence

from batchconv._utils.printing import sanitize_text
from batchconv.batch.layout import HTML_REPORT, JSON_REPORT
from batchconv.batch.records import Job, TaskResult
from batchconv.batch.reports.json_report import Report, format_headline, list_unexpected_failures, rank_causes

_MAX_LISTED_LINES = 20


def _truncate_lines(lines: Sequence[str], max_count: int = _MAX_LISTED_LINES) -> list[str]:
    return (
        [*lines[:max_count], f"  and {len(lines) - max_count} more, in the report"]
        if len(lines) > max_count
        else list(lines)
    )


def format_summary(report: Report, output_directory: str) -> str:
    failures = list_unexpected_failures(report)
    succeeded = [model for model in report["models"] if model["status"] != "failed"]
    lines = []
    for model in failures[:_MAX_LISTED_LINES]:
        lines += [f"Failed: {model['name']}", *_truncate_lines([f"  {problem}" for problem in model["problems"]], 5)]
    if len(failures) > _MAX_LISTED_LINES:
        lines.append(f"{len(failures) - _MAX_LISTED_LINES} more failed. The most frequent causes:")
        lines += _truncate_lines(
            [f"  {len(models):5}  {cause}" for cause, models in rank_causes(failures, "causes")], 10
        )
    if any(model["log"] for model in failures):
        lines.append(f"Worker logs, with tracebacks: the `log` of each failure in {output_directory}/{JSON_REPORT}")
    if missing_ops := rank_causes(failures, "missing_ops"):
        lines.append(
            "Missing ops, by models blocked: " + ", ".join(f"{op} ({len(item)})" for op, item in missing_ops[:10])
        )
    lines += _truncate_lines(
        [f"Expected to fail, but converted: {item['name']}" for item in succeeded if item["expected_failure"]]
    )
    lines += _truncate_lines([f"Skipped {location}: {reason}" for location, reason in report["skipped"].items()], 5)
    lines += _truncate_lines([f"Stale output of an earlier run: {path}" for path in report["stale"]])
    to_verify = [model for model in succeeded if model["options"].get("verify", True)]
    if unverified_count := sum(model["verification"]["status"] != "verified" for model in to_verify):
        lines.append(f"Written, but could not be verified: {unverified_count}")
    if warning_count := sum(bool(model["warnings"]) for model in succeeded):
        lines.append(f"With warnings: {warning_count}")
    if baseline := report["baseline"]:
        regressions = baseline["regressions"]
        regressed_count = len({regression["name"] for regression in regressions})
        lines.append(f"Compared {baseline['compared']} with the baseline: {regressed_count} worse")
        lines += _truncate_lines([f"  {regression['name']}: {regression['detail']}" for regression in regressions])
    lines.append(f"{format_headline(report)} in {report['seconds']:.1f} s. Report: {output_directory}/{HTML_REPORT}")
    return "\n".join(map(sanitize_text, lines))


def format_plan(jobs: Sequence[Job], cached_results: Mapping[str, TaskResult]) -> str:
    lines = []
    for job in jobs:
        task_result = cached_results.get(job.name)
        action = {"cached": "cached", "failed": "fails"}[task_result.status] if task_result else "convert"
        options = "".join(f" {name}={value}" for name, value in job.options.items())
        lines.append(f"{action:7}  {job.name}: {job.source} -> {job.output}{options}")
    lines.append(f"{len(jobs) - len(cached_results)} of {len(jobs)} to convert. Nothing was written.")
    return "\n".join(map(sanitize_text, lines))
