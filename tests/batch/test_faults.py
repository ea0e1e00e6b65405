import signal
import threading

import psutil
import pytest

from batchconv.batch.errors import RunError
from batchconv.batch.executors import ray_node
from tests.batch.support import (
    assert_computes,
    build_graph,
    has_exited,
    read_faulted_pids,
    read_outputs,
    wait_until,
    write_files,
)


def test_each_fault_fails_one_model_and_is_not_cached(run, zoo, output_directory):
    faults = {
        "crash": "crash",
        "kill": "kill",
        "bug": "bug",
        "full": "exhaust",
        "flaky": "crash once",
        "moving": "touch once",
    }
    write_files(zoo, {f"{name}.pb": build_graph() for name in [*faults, "hang", "good"]})
    write_files(zoo, {f"{name}.pb.fault": fault for name, fault in (faults | {"hang": "hang"}).items()})
    write_files(zoo, {"zoo.yaml": "version: 1\nmodels: [., {source: hang.pb, timeout: 0.3, retries: 0}]"})
    result = run(zoo / "zoo.yaml", output_directory)
    assert result.status == 1
    assert {name: (model.get("failure"), model["attempts"]) for name, model in result.models.items()} == {
        "crash": ("crash", 2),
        "kill": ("memory", 2),
        "full": ("memory", 2),
        "hang": ("timeout", 1),
        "bug": ("bug", 1),
        "flaky": (None, 2),
        "moving": (None, 2),
        "good": (None, 1),
    }
    assert_computes(output_directory / "flaky.tflite")
    assert "5 of 8 to convert" in run(zoo / "zoo.yaml", output_directory, "--dry-run").text


def test_a_node_with_a_hung_mount_is_reported(zoo, monkeypatch):
    expectations, unblocked = (
        ray_node.NodeExpectations.from_locations([str(write_files(zoo, {"a.pb": "x"}) / "a.pb")]),
        threading.Event(),
    )
    monkeypatch.setattr(ray_node, "get_node_name", lambda: "far")
    monkeypatch.setattr(ray_node, "_READ_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(ray_node, "_compute_header_digest", lambda location: unblocked.wait(60))
    with pytest.raises(RunError, match=r"node far cannot access .*a\.pb \(no response"):
        ray_node.check_node(expectations)
    unblocked.set()


def start_blocked_run(start, zoo, output_directory, *flags):
    """Start a run that converts the larger model, and then blocks on the other."""
    write_files(zoo, {"done.pb": build_graph(width=16), "stuck.pb": build_graph(), "stuck.pb.fault": "hang"})
    driver = start(zoo, output_directory, "--jobs", 1, *flags)
    driver.wait_until(lambda: read_faulted_pids(zoo / "stuck.pb") and "converted done" in driver.log.read_text())
    return driver


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_is_incomplete_leaves_no_process_and_resumes(run, start, zoo, output_directory, number):
    driver = start_blocked_run(start, zoo, output_directory, "--no-verify")
    descendants = driver.list_descendants()
    driver.process.send_signal(number)
    result = driver.wait_for_result()
    assert result.report["complete"] is False
    assert "stuck" in result.report["unfinished"]
    if number != signal.SIGKILL:
        assert (result.status, result.statuses) == (130, {"done": "converted"})
        assert "Traceback" not in result.text
    wait_until(lambda: all(map(has_exited, descendants)))

    (zoo / "stuck.pb.fault").unlink()
    (output_directory / ".stuck.tflite.0123456789ab.partial").write_text("half")
    assert run(zoo, output_directory).statuses == {"done": "cached", "stuck": "converted"}
    assert set(read_outputs(output_directory)) == {"done.tflite", "stuck.tflite"}


def test_killing_a_worker_terminates_its_verifier(start, zoo, output_directory):
    driver = start_blocked_run(start, zoo, output_directory)
    worker = psutil.Process(read_faulted_pids(zoo / "stuck.pb")[0])
    children = worker.children(recursive=True)
    (verifier,) = [child for child in children if "verify" in " ".join(child.cmdline()[1:])]
    verifier.suspend()  # simulates a blocked kernel, which cannot react to EOF on stdin
    worker.kill()
    wait_until(lambda: all(map(has_exited, children)))
    (zoo / "stuck.pb.fault").unlink()
    assert driver.wait_for_result().models["stuck"]["attempts"] == 2


def test_a_second_run_waits_for_the_output_directory_lock(start, zoo, output_directory):
    first = start_blocked_run(start, zoo, output_directory, "--no-verify")
    second = start(zoo, output_directory, "--no-verify")
    second.wait_until(lambda: "Waiting" in second.log.read_text())
    (zoo / "stuck.pb.fault").unlink()
    assert first.process.wait() == 0
    assert second.wait_for_result().statuses == {"done": "cached", "stuck": "cached"}
