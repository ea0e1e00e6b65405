import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from batchconv.batch.records import ExecutionPolicy, Job, TaskResult
from batchconv.batch.reports.html_report import render_html_report
from batchconv.batch.reports.json_report import build_report
from batchconv.batch.reports.junit import render_junit_xml
from batchconv.cli.run_summary import format_summary

UNSAFE_NAME = "</script><img src=x> & REPORT_SCRIPT \x1b[31m\udcff"
ESCAPED_NAME = "</script><img src=x> & REPORT_SCRIPT \\x1b[31m\\udcff"


def make_success(size, error=0.0):
    verification = {"status": "verified", "error": error}
    result = {"bytes": size, "work": {}, "backend": "numpy", "operators": {}, "warnings": []}
    return TaskResult("converted", result | {"verification": verification}, seconds=0.5)


def make_failure(*ops):
    causes = [f"{op}: this op is not supported" for op in ops]
    return TaskResult("failed", failure="refused", problems=causes, causes=causes, missing_ops=list(ops))


@pytest.fixture
def report():
    results = {
        "small": make_success(900),
        UNSAFE_NAME: make_success(5000, float("inf")),
        "large": make_success(2_000_000),
    }
    results |= {"one": make_failure("Rare", "Usual"), "two": make_failure("Usual"), "known": make_failure("Usual")}
    results["hung"] = TaskResult.from_failure("timeout", "Timeout")
    jobs = [Job(name, "/zoo", {}, ExecutionPolicy(expect_failure=name == "known"), "x") for name in [*results, "left"]]
    return build_report("/zoo", "local", 0, jobs, results, {})


def test_junit(report):
    report["baseline"] = {"regressions": [{"name": "large", "kind": "size", "detail": "the file size grew"}]}
    (suite,) = ElementTree.fromstring(render_junit_xml(report))
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["8", "3", "2", "1"]
    tags = {case.get("name"): [child.tag for child in case] for case in suite}
    assert [tags[name] for name in (ESCAPED_NAME, "large", "known")] == [[], ["failure"], ["skipped"]]


def test_the_summary(report):
    report["models"][3]["name"] = UNSAFE_NAME
    text = format_summary(report, "/out")
    assert f"Failed: {ESCAPED_NAME}" in text
    assert "by models blocked: Usual (2), Rare (1)" in text
    assert "Incomplete: 3 converted, 0 cached, 4 failed (1 as expected), 1 unfinished" in text


def test_the_html_report_escapes_names_and_is_self_contained(report):
    page = b"".join(render_html_report(report)).decode()
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1], parse_constant=pytest.fail)
    assert data["rows"][1]["name"] == ESCAPED_NAME
    assert data["missing_ops"] == [["Usual", [3, 4, 5]], ["Rare", [3]]]
    assert not re.search(r"<img|<link|<script src|https?:", page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_html_report_renders_and_sorts_in_a_browser(report, tmp_path):
    # The Content-Security-Policy allows only the page's own script, so the copy with a click script omits it.
    page = b"".join(render_html_report(report)).decode()
    sorting_page = re.sub("<meta http-equiv[^>]*>", "", page) + "<script>COLUMNS[3].heading.firstChild.click()</script>"

    def render_model_names(text):
        (tmp_path / "report.html").write_text(text)
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
        command = ["chromium", *flags.split(), "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
        command += [f"--user-data-dir={tmp_path / 'profile'}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        command += ["--dump-dom", (tmp_path / "report.html").as_uri()]
        dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
        assert 'class="bar"' in dom
        return [html.unescape(name) for name in re.findall('<td class="name">([^<]*)</td>', dom)]

    assert render_model_names(page) == ["one", "two", "hung", "known", "small", ESCAPED_NAME, "large"]
    assert render_model_names(sorting_page)[:3] == ["large", ESCAPED_NAME, "small"]
