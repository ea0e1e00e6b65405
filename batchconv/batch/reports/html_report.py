"""The report as one HTML page. Its script renders the embedded data as text nodes, never as markup."""

import base64
import hashlib
import json
import math
from collections.abc import Iterator
from importlib import resources
from typing import Any

from batchconv._utils.printing import sanitize_text
from batchconv.batch.reports.json_report import ModelEntry, Report, format_headline, rank_causes


def _read_asset(name: str) -> bytes:
    return (resources.files(__package__) / "assets" / name).read_bytes()


def _build_row(model: ModelEntry) -> dict[str, Any]:
    verification = model.get("verification", {})
    error = verification.get("error")
    failed = model["status"] == "failed"
    notes = [*model["problems"], *model.get("warnings", ()), *filter(None, [verification.get("note")])]
    if model["expected_failure"] and not failed:
        notes.insert(0, "The model converted despite expect_failure.")
    return {
        "name": sanitize_text(model["name"]),
        "status": "expected failure" if failed and model["expected_failure"] else model["status"],
        "kind": model.get("kind"),
        "bytes": model.get("bytes"),
        "seconds": model["seconds"],
        "operators": None if failed else sum(model["operators"].values()),
        "check": verification.get("status"),
        "error": error if error is not None and math.isfinite(error) else None,  # JSON has no NaN or infinity
        "runtime": model.get("min_runtime"),
        "notes": [sanitize_text(note) for note in notes],
    }


def render_html_report(report: Report) -> Iterator[bytes]:
    row_indices = {model["name"]: index for index, model in enumerate(report["models"])}
    data = {name: value for name, value in report.items() if name != "models"}
    data |= {"headline": format_headline(report), "rows": [_build_row(model) for model in report["models"]]}
    for field in ("causes", "missing_ops"):
        data[field] = [
            (sanitize_text(item), [row_indices[model["name"]] for model in models])
            for item, models in rank_causes(report["models"], field)
        ]
    script = _read_asset("report.js")
    page = _read_asset("report.html").replace(b"SCRIPT_DIGEST", base64.b64encode(hashlib.sha256(script).digest()))
    head, _, rest = page.partition(b"REPORT_DATA")
    yield head
    yield (
        json.dumps(data, separators=(",", ":")).replace("<", "\\u003c").encode()
    )  # so that no name can close the script element
    yield rest.replace(b"REPORT_SCRIPT", script)
