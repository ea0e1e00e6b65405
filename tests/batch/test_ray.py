"""On a real Ray, which listens on loopback only. The test that removes a node comes last."""

import ipaddress
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import batchconv
from batchconv.batch.executors.loopback import create_loopback_environment
from tests.batch.support import (
    FAULTS_DIRECTORY,
    ROOT,
    TIMEOUT_SECONDS,
    RunResult,
    assert_computes,
    build_graph,
    find_free_port,
    has_exited,
    make_environment,
    read_faulted_pids,
    read_outputs,
    run_process,
    wait_until,
    write_files,
)

NAMES = [f"m{seed:02}" for seed in range(40)]


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # a short path, since sockets go there
        port, env = find_free_port(), make_environment(**create_loopback_environment(Path(home)), RAY_TMPDIR=home)
        command = [sys.executable, "-P", Path(__file__).with_name("three_nodes.py"), str(port)]
        with run_process(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env, cwd=home
        ) as process:
            cluster_info = json.loads(process.stdout.readline())
            env["RAY_ADDRESS"] = cluster_info["address"]
            yield SimpleNamespace(process=process, env=env, dashboard=f"http://127.0.0.1:{port}", **cluster_info)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The bytes of each model, converted alone."""
    directory = write_files(tmp_path_factory.mktemp("alone"), build_models())
    for name in NAMES:
        batchconv.convert(directory / f"{name}.pb", directory / f"{name}.tflite", verify=False)
    return read_outputs(directory)


def build_models():
    return {f"{name}.pb": build_graph(seed) for seed, name in enumerate(NAMES)}


def start_and_stall(start, cluster, zoo, output_directory):
    """Start a run, wait until it has converted some models and every node is blocked, and return it and the workers."""
    blocked_names = NAMES[10:]
    write_files(zoo, build_models() | {f"{name}.pb.fault": "hang" for name in blocked_names})
    driver = start(zoo, output_directory, "--no-verify", env=cluster.env)

    def find_blocked_workers():
        processes = [psutil.Process(pid) for name in blocked_names for pid in read_faulted_pids(zoo / f"{name}.pb")]
        return len(processes) == 3 and "converted" in driver.log.read_text() and processes

    return driver, driver.wait_until(find_blocked_workers)


def remove_faults(zoo):
    for fault in zoo.glob("*.fault"):
        fault.unlink()


def assert_complete(result, output_directory, expected):
    assert (result.status, result.report["executor"], result.report["complete"]) == (0, "ray", True), result.text
    assert read_outputs(output_directory) == expected


def test_tasks_of_killed_workers_are_retried(start, cluster, zoo, output_directory, expected):
    driver, (first, second, _) = start_and_stall(start, cluster, zoo, output_directory)
    first.kill()
    second.parent().kill()  # Ray's own worker
    wait_until(lambda: has_exited(second))
    remove_faults(zoo)
    result = driver.wait_for_result()
    assert_complete(result, output_directory, expected)
    assert len(result.report["nodes"]) == 3
    assert sum(model["attempts"] > 1 for model in result.models.values()) >= 2


def test_a_killed_driver_resumes(start, cluster, zoo, output_directory, expected):
    driver, workers = start_and_stall(start, cluster, zoo, output_directory)
    driver.process.kill()
    assert driver.wait_for_result().report["complete"] is False
    wait_until(lambda: all(map(has_exited, workers)))
    remove_faults(zoo)
    result = start(zoo, output_directory, "--no-verify", env=cluster.env).wait_for_result()
    assert_complete(result, output_directory, expected)
    assert result.report["counts"]["cached"] >= driver.log.read_text().count("converted") > 0


def test_faults_and_gpu_requests(start, cluster, zoo, output_directory):
    manifest = """
    version: 1
    defaults: {retries: 0, verify: false}
    models:
      - crash.pb
      - {source: hang.pb, timeout: 0.3}
      - {source: good.pb, variants: {cpu: , a: {device: cuda}, b: {device: cuda}}}
    """
    write_files(zoo, dict.fromkeys(["crash.pb", "hang.pb", "good.pb"], build_graph()) | {"zoo.yaml": manifest})
    write_files(zoo, {"crash.pb.fault": "crash", "hang.pb.fault": "hang"})
    result = start(zoo / "zoo.yaml", output_directory, env=cluster.env).wait_for_result()
    assert [result.models[name].get("failure") for name in ("crash", "hang", "good.cpu")] == ["crash", "timeout", None]
    assert all(result.models[name]["node"].endswith(cluster.gpu_node[:8]) for name in ("good.a", "good.b"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc for a path that differs between processes")
@pytest.mark.parametrize("private", ["zoo", "out"])
def test_a_path_that_a_node_cannot_access_is_rejected(start, cluster, zoo, output_directory, tmp_path, private):
    write_files(zoo, {"a.pb": build_graph()})
    paths = {"zoo": zoo, "out": output_directory, private: f"/proc/self/cwd/{private}"}
    result = start(paths["zoo"], paths["out"], env=cluster.env, cwd=tmp_path).wait_for_result()
    assert result.status == 2
    assert f"cannot access /proc/self/cwd/{private}" in result.text
    assert not read_outputs(output_directory)


def test_ray_job_submit(cluster, zoo, output_directory, tmp_path):
    write_files(zoo, {"a.pb": build_graph(1)})
    checkout = tmp_path / "checkout"
    for directory in ("batchconv", "gpu_kernels", "jobs"):
        shutil.copytree(ROOT / directory, checkout / directory, ignore=shutil.ignore_patterns("__pycache__"))

    def submit(target):
        command = [sys.executable, "-m", "ray.scripts.scripts", "job", "submit", "--working-dir", ".", "--"]
        command += [sys.executable, "jobs/convert_zoo.py", zoo, "-o", target]
        env = cluster.env | {"RAY_API_SERVER_ADDRESS": cluster.dashboard, "PYTHONPATH": str(FAULTS_DIRECTORY)}
        process = subprocess.run(
            command, env=env, cwd=checkout, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )
        return RunResult.from_run(process.returncode, process.stdout + process.stderr, output_directory)

    result = submit(output_directory)
    assert result.status == 0, result.text
    assert (result.report["executor"], result.models["a"]["verification"]["status"]) == ("ray", "verified")
    assert_computes(output_directory / "a.tflite", 1)
    result = submit("out")
    assert result.status != 0
    assert "temporary working directory" in result.text


def test_tasks_of_a_removed_node_are_retried(start, cluster, zoo, output_directory, expected):
    driver, workers = start_and_stall(start, cluster, zoo, output_directory)
    print(file=cluster.process.stdin, flush=True)
    assert cluster.process.stdout.readline() == "removed\n"
    wait_until(lambda: any(map(has_exited, workers)))
    remove_faults(zoo)
    result = driver.wait_for_result()
    assert_complete(result, output_directory, expected)
    assert any(model["attempts"] > 1 for model in result.models.values())


def test_a_private_ray_listens_on_loopback_only_and_ends_with_the_run(start, zoo, output_directory):
    write_files(zoo, {"a.pb": build_graph(), "a.pb.fault": "hang"})
    driver = start(zoo, output_directory, "--ray", "local", "--jobs", 1, "--no-verify")
    (worker,) = driver.wait_until(lambda: read_faulted_pids(zoo / "a.pb"))
    assert psutil.Process(worker).environ()["HOME"] == str(Path.home())  # where storage credentials are
    descendants, sockets = driver.list_descendants(), []
    for process in [psutil.Process(driver.process.pid), *descendants]:
        with suppress(psutil.NoSuchProcess):
            sockets += process.net_connections("tcp")
    addresses = [
        ipaddress.ip_address(address.ip) for socket in sockets for address in (socket.laddr, socket.raddr) if address
    ]
    assert addresses
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)
    driver.process.terminate()
    result = driver.wait_for_result()
    assert (result.status, result.report["executor"], result.report["unfinished"]) == (130, "ray", ["a"])
    wait_until(lambda: all(map(has_exited, descendants)))


@pytest.mark.skipif(sys.platform != "linux", reason="Ray watches memory only on Linux")
def test_a_model_that_ray_kills_for_memory_is_retried_and_named(start, zoo, output_directory):
    write_files(zoo, {"a.pb": build_graph(), "a.pb.fault": "hang"})
    always_full = make_environment(RAY_memory_usage_threshold="0.001")
    result = start(
        zoo, output_directory, "--ray", "local", "--jobs", 1, "--no-verify", env=always_full
    ).wait_for_result()
    assert (result.status, result.models["a"]["failure"], result.models["a"]["attempts"]) == (1, "memory", 2), (
        result.text
    )
    assert "Ray killed the worker" in result.text


def test_an_unreachable_address_is_rejected(run, zoo, output_directory):
    result = run(write_files(zoo, {"a.pb": build_graph()}), output_directory, "--ray", f"127.0.0.1:{find_free_port()}")
    assert result.status == 2
    assert "cannot connect to a Ray cluster" in result.text
