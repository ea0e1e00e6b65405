"""The report as JUnit XML: a test case for each model."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from batchconv._utils.printing import sanitize_text
from batchconv.batch.reports.json_report import Report


def render_junit_xml(report: Report) -> bytes:
    regressions_by_name: dict[str, list[str]] = {}
    for regression in report["baseline"]["regressions"] if report["baseline"] else []:
        regressions_by_name.setdefault(regression["name"], []).append(regression["detail"])
    suites = Element("testsuites")
    suite = SubElement(suites, "testsuite", name="batchconv", time=str(report["seconds"]), timestamp=report["started"])
    for model in report["models"]:
        case = _add_test_case(suite, model["name"], model["seconds"] if model["attempts"] else 0)
        if model["status"] == "failed" and model["expected_failure"]:
            _add_result(case, "skipped", "expected failure", model["problems"])
        elif model["status"] == "failed":
            _add_result(
                case, "failure" if model["failure"] == "refused" else "error", model["failure"], model["problems"]
            )
        elif model["name"] in regressions_by_name:
            _add_result(case, "failure", "worse than the baseline", regressions_by_name[model["name"]])
    for name in report["unfinished"]:
        _add_result(
            _add_test_case(suite, name, 0),
            "error",
            "unfinished",
            ["The run was interrupted before this model finished."],
        )
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(sum(case.find(tag) is not None for case in suite)))
    indent(suites)
    content: bytes = tostring(suites, encoding="utf-8", xml_declaration=True)
    return content


def _add_test_case(suite: Element, name: str, seconds: float) -> Element:
    return SubElement(suite, "testcase", classname="batchconv", name=sanitize_text(name), time=f"{seconds:.3f}")


def _add_result(case: Element, tag: str, kind: str, lines: list[str]) -> None:
    SubElement(case, tag, type=kind, message=sanitize_text(lines[0])).text = "\n".join(map(sanitize_text, lines))
