import logging
import re
import subprocess
import sys

import numpy as np
import pytest

import batchconv
from batchconv._utils.progress import TasksCompleted, TasksEnded, TasksStarted, report_progress_to
from batchconv.cli import main
from tests.batch.support import make_environment
from tests.graphs import node, placeholder, write

PASS_LINE = re.compile(r"^pass fuse_ops: \d+\.\d ms$", re.MULTILINE)


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "m.pb", placeholder("x", 1, 2), node("y", "Relu", "x"))


@pytest.mark.parametrize("command", ["convert", "tflite_convert", "toco"])
def test_verbose_prints_each_pass_for_one_command_only(command, capsys):
    flags = "--graph_def_file=m.pb --output_file=m.tflite --input_arrays=x --output_arrays=y"
    arguments = [command, *("m.pb -o m.tflite" if command == "convert" else flags).split(), "--no-verify"]
    assert main([*arguments, "--verbose"]) == 0
    assert len(PASS_LINE.findall(capsys.readouterr().err)) == 1
    assert main(arguments) == 0
    assert capsys.readouterr().err == ""


def test_the_library_logs_without_installing_a_handler(caplog):
    with caplog.at_level(logging.DEBUG, "batchconv"):
        batchconv.convert("m.pb", "m.tflite", verify=False)
    (record,) = [record for record in caplog.records if PASS_LINE.match(record.message)]
    assert record.name == "batchconv.passes.pass_manager"
    assert not logging.getLogger("batchconv").handlers


def run_program(program):
    command = [sys.executable, "-c", program, "convert", "m.pb", "-o", "m.tflite"]
    return subprocess.run(command, capture_output=True, text=True, env=make_environment())


def test_convert_does_not_import_logging():
    completed = run_program("import sys; from batchconv.cli import main; main(); print('logging' in sys.modules)")
    assert completed.stdout.split()[-1] == "False"


def test_an_internal_error_has_a_redacted_traceback():
    completed = run_program("""
from batchconv.cli import convert, main
def raise_error(arguments):
    raise KeyError("https://host/m.pb?signature=hunter2")
convert.run = raise_error
main()
""")
    assert completed.returncode == 1
    assert "in raise_error" in completed.stderr and "KeyError: 'https://host/m.pb?***'" in completed.stderr
    assert "hunter2" not in completed.stderr


def test_calibration_reports_progress_to_the_callback(monkeypatch):
    monkeypatch.setattr("batchconv.quantize.calibration._MIN_TRACKED_COST", 0)
    np.savez("samples.npz", x=np.random.default_rng(0).normal(size=(4, 1, 2)).astype(np.float32))
    events = []
    with report_progress_to(events.append):
        batchconv.convert("m.pb", "m.tflite", quantize="int8", calibration="samples.npz", verify=False)
    task_count = events[0].task_count
    assert events == [TasksStarted("Calibrating", task_count), *[TasksCompleted(1)] * task_count, TasksEnded()]
