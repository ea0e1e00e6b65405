import copy
import json
import shutil
import sys
from pathlib import Path

import pytest
import tensorflow as tf

from batchconv.batch.errors import RunError
from batchconv.batch.executors.scheduler import Scheduler
from batchconv.batch.reports.baseline import Baseline, Thresholds
from tests.batch.support import build_graph, write_files

STORED_REPORT = Path(__file__).parent / "stored/report-1.json"
Z = {"name": "z", "dtype": "float32", "shape": [1]}


def get_regression_kinds(comparison):
    return {(regression["name"], regression["kind"]) for regression in comparison["regressions"]}


def get_tensors(model, side):
    return model["signatures"]["serving_default"][side]


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda model: None, None),
        (lambda model: model.update(status="failed", problems=["broken"]), "failure"),
        (lambda model: model.update(status="failed", expected_failure=True), None),
        (lambda model: get_tensors(model, "inputs")[0].update(name="image"), "interface"),
        (lambda model: get_tensors(model, "outputs")[0].update(dtype="int8"), "interface"),
        (lambda model: get_tensors(model, "inputs")[0].update(shape=[-1, 8]), "interface"),
        (lambda model: get_tensors(model, "outputs").reverse(), "interface"),
        (lambda model: get_tensors(model, "outputs").pop(), "interface"),
        (lambda model: model["signatures"].clear(), "interface"),
        (lambda model: model["signatures"].update(more={}), None),
        (lambda model: model.update(min_runtime="2.10.0"), "runtime"),
        (lambda model: model.update(min_runtime="1.14.0"), None),
        (lambda model: model.update(bytes=model["bytes"] * 1.06), "size"),
        (lambda model: model.update(bytes=model["bytes"] * 1.04), None),
        (lambda model: model["verification"].update(error=0.002), "error"),
        (lambda model: model["verification"].update(error=0.0005), None),
    ],
)
def test_each_kind_of_regression_is_detected(tmp_path, change, kind):
    previous = json.loads(STORED_REPORT.read_text())
    previous["models"][0]["min_runtime"] = "2.9.0"
    get_tensors(previous["models"][0], "outputs").append(Z)
    write_files(tmp_path, {"report.json": json.dumps(previous)})
    current = copy.deepcopy(previous)
    change(current["models"][0])
    assert get_regression_kinds(Baseline(str(tmp_path), "", Thresholds()).compare(current, ())) == (
        {("a", kind)} if kind else set()
    )


def test_a_report_of_version_1_is_a_baseline(run, zoo, output_directory):
    write_files(zoo, {"a.pb": build_graph(name="image"), "odd.pb": build_graph(), "new.pb": build_graph()})
    result = run(zoo, output_directory, "--baseline", STORED_REPORT, "--max-size-growth", 9)
    assert result.status == 3
    assert ("a", "interface") in get_regression_kinds(result.report["baseline"])
    assert (result.report["baseline"]["fixed"], result.report["baseline"]["added"]) == (["odd"], ["new"])


@pytest.mark.parametrize(("text", "message"), [('{"version": 2}', "newer batchconv"), ("[1", "not a batchconv report")])
def test_an_unreadable_report_is_rejected(tmp_path, text, message):
    with pytest.raises(RunError, match=message):
        Baseline(str(write_files(tmp_path, {"report.json": text})), "", Thresholds())


def test_an_output_directory_is_its_own_baseline_after_a_killed_run(run, zoo, output_directory, monkeypatch):
    write_files(zoo, {"a.pb": build_graph(), "b.pb": build_graph()})
    assert run(zoo, output_directory, "--baseline", output_directory).status == 0
    write_files(zoo, {"a.pb": build_graph(op="Frobnicate")})
    assert (
        run(zoo, output_directory, "--ray", "nowhere").report["complete"] is True
    )  # rejected, so the previous report remains
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Scheduler, "iterate_results", sys.exit)
        run(zoo, output_directory, "--baseline", output_directory)
    assert json.loads((output_directory / "report.json").read_text())["complete"] is False
    result = run(zoo, output_directory, "--baseline", output_directory)
    assert (result.status, get_regression_kinds(result.report["baseline"])) == (3, {("a", "failure")})
    assert run(zoo, output_directory, "--baseline", output_directory).status == 1


def test_a_run_of_some_models_keeps_the_baseline_of_the_others(run, zoo, output_directory):
    write_files(zoo, {"a.pb": build_graph(), "b.pb": build_graph()})
    run(zoo, output_directory)
    assert run(zoo, output_directory, "--baseline", output_directory, "--only", "b").report["baseline"]["removed"] == []
    write_files(zoo, {"a.pb": build_graph(name="image")})
    assert get_regression_kinds(run(zoo, output_directory, "--baseline", output_directory).report["baseline"]) == {
        ("a", "interface")
    }


def test_files_converted_by_tensorflow_are_a_baseline(run, zoo, output_directory, tmp_path):
    write_files(
        zoo,
        {"nets/same.pb": build_graph(), "renamed.pb": build_graph(name="image"), "wider.pb": build_graph(width=512)},
    )
    converter = tf.compat.v1.lite.TFLiteConverter.from_frozen_graph(str(zoo / "nets/same.pb"), ["x"], ["y"])
    deployed = write_files(
        tmp_path / "app", dict.fromkeys(["same.tflite", "renamed.tflite", "wider.tflite"], converter.convert())
    )
    shutil.copy(deployed / "same.tflite", deployed / "gone.tflite")
    result = run(zoo, output_directory, "--baseline", deployed, "--max-size-growth", 1)
    assert result.status == 3
    assert get_regression_kinds(result.report["baseline"]) == {
        ("renamed", "interface"),
        ("wider", "interface"),
        ("wider", "size"),
    }
    assert (result.report["baseline"]["compared"], result.report["baseline"]["removed"]) == (3, ["gone"])
