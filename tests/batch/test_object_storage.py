"""Against moto's S3 server on loopback."""

import functools
import http.server
import json
import os
import socket
import subprocess
import sys
import threading

import fsspec
import numpy as np
import pytest
import s3fs

from batchconv.batch import storage, task
from batchconv.batch.errors import RunError
from batchconv.batch.records import Task
from batchconv.batch.storage import lock
from tests.batch.support import (
    apply_dense,
    assert_computes,
    build_graph,
    find_free_port,
    run_process,
    save_model,
    wait_until,
    write_files,
)
from tests.oracle import floats


@pytest.fixture(scope="module")
def s3():
    port = find_free_port()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }

    def is_listening():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.setattr(fsspec.config, "conf", {})
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        with run_process(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            wait_until(is_listening)
            store = s3fs.S3FileSystem(use_listings_cache=False)
            store.mkdir("models")
            yield store
        s3fs.S3FileSystem.clear_instance_cache()


def test_a_zoo_from_a_bucket_to_a_bucket(run, s3, zoo, tmp_path):
    save_model(zoo / "nets/saved", seed=2)
    manifest = "version: 1\nmodels: [nets, {source: nets/a.pb, recorded: io.npz}]"
    write_files(
        zoo,
        {
            "nets/a.pb": build_graph(),
            "nets/b [1].pb": build_graph(),
            "nets/torn.pb": build_graph()[:90],
            "zoo.yaml": manifest,
        },
    )
    np.savez(zoo / "io.npz", x=floats(1, 8), y=apply_dense(floats(1, 8)))
    s3.put(str(zoo), "models/zoo", recursive=True)
    s3.pipe_file("models/zoo/nets/saved/assets/", b"")  # a directory marker, as web consoles create

    def run_on_bucket(*flags):
        result = run("s3://models/zoo/zoo.yaml", "s3://models/out", *flags, verify=True)
        assert result.status in (0, 1), result.text
        return result._replace(report=json.loads(s3.cat_file("models/out/report.json")))

    result = run_on_bucket()
    assert result.statuses == {"a": "converted", "b [1]": "converted", "saved": "converted", "torn": "failed"}
    assert result.models["a"]["verification"]["reference"] == "recorded outputs"
    assert "s3://models/zoo/nets/torn.pb" in result.models["torn"]["problems"][0]
    assert s3.exists("models/out/report.html") and s3.exists("models/out/junit.xml")
    assert "0 of 4 to convert" in run_on_bucket("--dry-run").text

    s3.pipe_file("models/zoo/nets/b [1].pb", build_graph(seed=1))
    s3.pipe_file("models/out/saved.tflite", b"damaged")
    result = run_on_bucket("--baseline", "s3://models/out")
    assert result.statuses == {"a": "cached", "b [1]": "converted", "saved": "converted", "torn": "failed"}
    assert result.report["baseline"]["compared"] == 4
    for name, seed in {"b [1]": 1, "saved": 2}.items():
        s3.get_file(f"models/out/{name}.tflite", str(tmp_path / f"{seed}.tflite"))
        assert_computes(tmp_path / f"{seed}.tflite", seed)


def test_an_export_during_the_download_publishes_nothing(s3, zoo, tmp_path, monkeypatch):
    save_model(zoo / "saved")
    s3.put(str(zoo), "models/moving", recursive=True)
    s3.pipe_file("models/moving/out.tflite", b"previous output")

    def copy_while_exporting(location, target, copy=storage.fetch_file):
        s3.pipe_file("models/moving/saved/assets/new.txt", b"x")
        return copy(location, target)

    monkeypatch.setattr(storage, "fetch_file", copy_while_exporting)
    work = Task("a", "s3://models/moving/saved", "s3://models/moving/out.tflite", {"verify": False}, "", 9, None)
    assert "changed while" in task.run_task(work, str(tmp_path / "scratch")).problems[0]
    assert s3.cat_file("models/moving/out.tflite") == b"previous output"


def test_credentials_in_urls_are_used_and_never_written(run, zoo, output_directory, monkeypatch):
    class AuthenticatingHandler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if "Authorization" in self.headers or "hunter2" in self.path:
                return super().send_head()
            return self.send_error(403)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(AuthenticatingHandler, directory=zoo)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host, query = f"127.0.0.1:{server.server_port}", f"?scope=a/b&sig={'hunter2' * 50}"
        sources = [f"http://me:hunter2@{host}/{name}.pb" for name in ("a", "torn", "absent")]
        sources += [
            f"http://{host}/signed.pb{query}",
            {"source": "a.pb", "name": "m", "match": f"http://{host}/no{query}"},
        ]
        manifest = json.dumps({"version": 1, "models": sources})
        write_files(
            zoo,
            {"a.pb": build_graph(), "signed.pb": build_graph(), "torn.pb": build_graph()[:90], "zoo.yaml": manifest},
        )
        result, listed = run(zoo / "zoo.yaml", output_directory), run(zoo / "zoo.yaml", output_directory, "--dry-run")
        server.shutdown()
    assert result.statuses == dict.fromkeys(["a", "signed"], "converted") | dict.fromkeys(
        ["torn", "absent", "m"], "failed"
    )
    assert f"http://me:***@{host}/torn.pb" in result.text
    written = [path.read_bytes() for path in output_directory.rglob("*") if path.is_file()]
    assert "hunter2" not in repr([result.text, listed.text, written, list(output_directory.rglob("*"))])


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("s3://absent/zoo", "s3://models/x", "s3://absent/zoo does not exist"),
        (None, "s3://absent/out", "bucket"),
        ("unheard://a/b", "s3://models/x", "unheard"),
    ],
)
def test_invalid_uris_are_reported(run, s3, zoo, source, target, message):
    result = run(source or write_files(zoo, {"a.pb": build_graph()}), target)
    assert (result.status, message in result.text) == (2, True), result.text


def test_a_lease_is_waited_for_until_it_is_released(s3):
    events, waiting = [], threading.Event()

    def acquire_second():
        with lock.lock_directory("s3://models/shared", waiting.set):
            events.append("second")

    with lock.lock_directory("s3://models/shared", pytest.fail):
        thread = threading.Thread(target=acquire_second)
        thread.start()
        wait_until(waiting.is_set)
        events.append("first")
    thread.join()
    assert events == ["first", "second"]


def test_an_expired_lease_is_acquired_and_its_loss_is_detected(s3, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    s3.pipe_file("models/abandoned/leases/7", b"the last heartbeat of a killed run")
    with lock.lock_directory("s3://models/abandoned", lambda: None) as check:
        check()
        s3.pipe_file("models/abandoned/leases/9", b"a run that acquired the expired lease")
        with pytest.raises(RunError, match="took over"):
            wait_until(check)


def test_a_calibration_directory_in_a_bucket(run, s3, zoo, output_directory):
    def convert_with_sample(seed):
        with s3.open("models/samples/class/a.npy", "wb") as file:
            np.save(file, floats(8, seed=seed))
        flags = ["--quantize", "int8", "--no-accuracy-guard", "--calibration", "s3://models/samples"]
        return run(zoo, output_directory, *flags).statuses["a"]

    write_files(zoo, {"a.pb": build_graph()})
    assert list(map(convert_with_sample, (0, 0, 1))) == ["converted", "cached", "converted"]
