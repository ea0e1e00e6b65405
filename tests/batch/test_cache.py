import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from batchconv.batch import fingerprints, storage
from batchconv.batch.cache import Cache
from batchconv.batch.records import Task
from batchconv.batch.task import run_task
from tests.batch.support import (
    FAULTS_DIRECTORY,
    ROOT,
    assert_computes,
    build_graph,
    make_environment,
    read_faulted_pids,
    read_outputs,
    save_model,
    wait_for_stable_timestamps,
    write_files,
)
from tests.oracle import run_litert

STORED = Path(__file__).parent / "stored"


def test_only_what_changed_is_converted_again(run, zoo, output_directory):
    save_model(zoo / "saved")
    names = ["same", "touched", "swapped", "lost", "damaged", "broken"]
    write_files(zoo, {f"{name}.pb": build_graph() for name in names})
    assert run(zoo, output_directory).status == 0
    first = read_outputs(output_directory)

    def rewrite(path, content):
        before = path.stat()
        assert len(content) == before.st_size
        path.write_bytes(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    os.utime(zoo / "touched.pb", (1, 1))
    rewrite(zoo / "swapped.pb", build_graph(seed=1))
    rewrite(output_directory / "damaged.tflite", first["damaged.tflite"][::-1])
    (output_directory / "lost.tflite").unlink()
    write_files(zoo, {"broken.pb": build_graph()[:90], "saved/assets/words.txt": "new"})
    result = run(zoo, output_directory)
    reconverted = dict.fromkeys(["swapped", "lost", "damaged", "saved"], "converted")
    assert result.statuses == {"same": "cached", "touched": "cached", "broken": "failed", **reconverted}
    assert result.models["touched"]["signatures"] == result.models["lost"]["signatures"]
    assert_computes(output_directory / "swapped.tflite", seed=1)
    assert read_outputs(output_directory) | {"swapped.tflite": None} == first | {"swapped.tflite": None}
    assert "0 of 7 to convert" in run(zoo, output_directory, "--dry-run").text


def test_options_converter_version_and_force_cause_cache_misses(run, zoo, output_directory, monkeypatch):
    write_files(zoo, {"a.pb": build_graph()})
    run(zoo, output_directory)
    assert "0 of 1" in run(zoo, output_directory, "--dry-run", "--device", "auto", "--timeout", 7).text
    assert "1 of 1" in run(zoo, output_directory, "--dry-run", "--force").text
    assert run(zoo, output_directory, "--outputs", "Relu").statuses == {"a": "converted"}
    assert run(zoo, output_directory).statuses == {
        "a": "converted"
    }  # the existing output was produced with other options
    monkeypatch.setattr(fingerprints, "get_converter_version", lambda: "99")
    assert run(zoo, output_directory).statuses == {"a": "converted"}
    monkeypatch.setattr(fingerprints, "get_library_versions", lambda: ["99"])
    assert "1 of 1" in run(zoo, output_directory, "--dry-run").text


def test_a_code_change_invalidates_the_cache_and_aborts_an_active_run(start, zoo, output_directory, tmp_path):
    for package in ("batchconv", "gpu_kernels"):
        shutil.copytree(ROOT / package, tmp_path / "checkout" / package)
    code, env = tmp_path / "checkout/gpu_kernels/__init__.py", make_environment(PYTHONPATH=str(FAULTS_DIRECTORY))

    def start_driver(*flags):
        return start(zoo, output_directory, "--no-verify", "--jobs", 1, *flags, env=env, cwd=tmp_path / "checkout")

    write_files(zoo, {"done.pb": build_graph(width=16), "stuck.pb": build_graph(), "stuck.pb.fault": "hang"})
    driver = start_driver()
    (worker,) = driver.wait_until(
        lambda: "converted done" in driver.log.read_text() and read_faulted_pids(zoo / "stuck.pb")
    )
    assert "1 of 2 to convert" in start_driver("--dry-run").wait_for_result().text
    code.write_text(code.read_text() + "# changed")
    os.kill(worker, signal.SIGKILL)
    result = driver.wait_for_result()
    assert (result.status, "was changed" in result.text) == (2, True)
    assert "2 of 2 to convert" in start_driver("--dry-run").wait_for_result().text


def test_a_model_with_a_side_file_is_not_cached(run, zoo, output_directory):
    with tf.Graph().as_default() as tf_graph:
        words = tf.lookup.TextFileInitializer("words.txt", tf.string, -2, tf.int64, -1)
        tf.identity(tf.lookup.StaticHashTable(words, -1)[tf.compat.v1.placeholder(tf.string, [1], "x")], "y")
    write_files(zoo, {"a.pb": tf_graph.as_graph_def().SerializeToString()})
    assert run(zoo, output_directory, "--outputs", "y").statuses == {"a": "failed"}
    for text, index in (("cat\ndog", 1), ("dog\ncat", 0)):
        assert run(write_files(zoo, {"words.txt": text}), output_directory, "--outputs", "y").statuses == {
            "a": "converted"
        }
        assert run_litert(output_directory / "a.tflite", {"x": np.array([b"dog"], object)})["y"] == index


def test_a_verification_that_hit_a_resource_limit_is_not_cached(zoo, output_directory, tmp_path, monkeypatch):
    def run_once(previous):
        task_result = run_task(task._replace(previous=previous), str(tmp_path / "scratch"))
        return task_result.status, task_result.result.get("verification", {}).get("status"), task_result.cache_entry

    def raise_memory_error(*_):
        raise MemoryError

    output_directory.mkdir(exist_ok=True)
    task = Task(
        "a",
        str(write_files(zoo, {"a.pb": build_graph()}) / "a.pb"),
        str(output_directory / "a.tflite"),
        {},
        "config",
        60,
        None,
    )
    with monkeypatch.context() as patch:
        patch.setattr("batchconv.interpreter.Interpreter.run", raise_memory_error)
        assert run_once(None) == ("converted", "loaded", None)
    *second, cache_entry = run_once(None)
    assert second == ["converted", "verified"]
    assert run_once(cache_entry)[0] == "cached"


def test_graph_dumps_are_regenerated(run, zoo, output_directory, tmp_path):
    for _ in range(2):
        run(write_files(zoo, {"a.pb": build_graph()}), output_directory, "--dump-graphviz", tmp_path / "dumps")
        (tmp_path / "dumps/a/0_Read.dot").unlink()


def test_a_fully_cached_run_imports_no_executor_or_converter(run, zoo, output_directory):
    write_files(zoo, {"a.pb": build_graph(), "odd.pb": build_graph(op="Frobnicate")})
    problems = run(zoo, output_directory).models["odd"]["problems"]
    script = "import sys; from batchconv.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "run", zoo, "-o", output_directory, "--no-verify", "--ray", "local"]
    loaded = subprocess.run(command, env=make_environment(), capture_output=True, text=True, check=True).stdout.split()
    slow_imports = {
        "ray",
        "fsspec",
        "pydantic",
        "rich",
        "ai_edge_litert",
        "batchconv.pipeline",
        "batchconv.batch.executors.local",
    }
    assert "batchconv.batch.runner" in loaded
    assert not slow_imports.intersection(loaded)
    assert [model["problems"] for model in json.loads((output_directory / "report.json").read_text())["models"]] == [
        [],
        problems,
    ]


def test_a_stat_fingerprint_is_unused_within_the_timestamp_resolution(zoo, monkeypatch):
    model = write_files(zoo, {"a.pb": "x"}) / "a.pb"

    def get_fingerprint_after(seconds):
        monkeypatch.setattr(storage.time, "time_ns", lambda: model.stat().st_ctime_ns + int(seconds * 1e9))
        return fingerprints.InputFiles.from_source(storage.Catalog(), str(model), {}).compute_stat_fingerprint("config")

    assert get_fingerprint_after(0.001) is None
    assert get_fingerprint_after(5) == get_fingerprint_after(60) is not None


def test_a_cache_of_version_1_opens_despite_truncated_and_newer_lines(run, zoo, output_directory):
    directory = output_directory / ".batchconv/cache"
    directory.mkdir(parents=True)
    shutil.copy(STORED / "cache-1.jsonl", directory / "9.jsonl")
    write_files(directory, {"10.jsonl": '{"version": 99, "name": "a"}\n[]\n{"version": 1, "name": "a", "rec'})
    results = Cache(str(directory)).results
    assert results["a"].result["operators"] == {"FULLY_CONNECTED": 1}
    assert results["a"].cache_entry.output_digest
    assert results["odd"].missing_ops == ["Frobnicate"]

    write_files(zoo, {"a.pb": build_graph()})
    wait_for_stable_timestamps()
    assert run(zoo, output_directory).statuses == {"a": "converted"}
    assert len(list(directory.iterdir())) == 1
    assert Cache(str(directory)).results.keys() == {"a", "odd"}
