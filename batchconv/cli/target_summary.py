"""The target report, as `convert` and `inspect` print it."""

from collections.abc import Iterator

from batchconv.diagnostics import format_names
from batchconv.result import TargetReport


def format_target_report(report: TargetReport) -> Iterator[str]:
    facts = [f"{report.operator_count} operators"]
    if report.accelerator:
        count = report.operator_count - report.cpu_operator_count
        facts = [f"{count} of {facts[0]} on the {report.accelerator}"]
        facts.append(f"{report.partition_count} partition{'s' * (report.partition_count != 1)}")
    if report.arena_bytes is not None:
        facts.append(f"an arena of {report.arena_bytes:,} bytes")
    if report.activation_bytes is not None:
        facts[-1] += f" ({report.activation_bytes:,} for activations)"
    if report.extra_arithmetic:
        facts.append(f"tiled with {report.extra_arithmetic:+.1%} multiplications")
    if report.runtime is None:
        facts.append("predicted without the target's runtime")
    else:
        facts.append(f"{'checked' if report.error is None else 'verified'} with {report.runtime}")
    yield f"  target {report.name}: {', '.join(facts)}"
    if report.note:
        yield f"    note: {report.note}"
    yield from (f"    {change}" for change in report.interface_changes)
    groups: dict[tuple[str, str], list[str]] = {}
    for operator in report.cpu_operators:
        groups.setdefault((operator.operator, operator.reason), []).append(operator.node)
    for (code, reason), names in groups.items():
        yield f"    on the CPU: {len(names)} {code} ({format_names(list(dict.fromkeys(names)))}): {reason}"
