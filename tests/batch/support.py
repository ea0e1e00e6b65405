"""Small model collections, and helpers that run `batchconv run` on them."""

import functools
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import tensorflow as tf

from tests.oracle import assert_matches, floats, run_litert

ROOT = Path(__file__).parents[2]
FAULTS_DIRECTORY = Path(__file__).parent / "faults"
TIMEOUT_SECONDS = 300  # only a failing test waits this long


def apply_dense(x, seed=0, width=4):
    return tf.nn.relu(tf.matmul(x, floats(x.shape[-1], width, seed=seed)) + floats(width, seed=seed))


@functools.cache
def build_graph(seed=0, width=4, name="x", op=None):
    """Return a frozen graph, whose size depends only on `width` and the names. `op` replaces the RELU's type."""
    with tf.Graph().as_default() as tf_graph:
        tf.identity(apply_dense(tf.compat.v1.placeholder(tf.float32, [1, 8], name), seed, width), "y")
    definition = tf_graph.as_graph_def()
    if op:
        definition.node[-2].op = op
    return definition.SerializeToString(deterministic=True)


def save_model(directory, seed=0):
    module = tf.Module()
    module.gain = tf.Variable(1.0)
    serve = tf.function(lambda x: {"y": apply_dense(x, seed) * module.gain}, autograph=False)
    tf.saved_model.save(module, str(directory), serve.get_concrete_function(tf.TensorSpec([1, 8], name="x")))


def assert_computes(path, seed=0, tolerance=1e-5):
    x = floats(1, 8, seed=99)
    assert_matches(run_litert(path, {"x": x})["y"], np.asarray(apply_dense(x, seed)), tolerance)


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    wait_for_stable_timestamps()
    return directory


def wait_for_stable_timestamps():
    """Wait until the stat fingerprints of recently written files are stable."""
    time.sleep(0.03)


def read_outputs(output_directory):
    files = [path for path in output_directory.rglob("*") if path.suffix in (".tflite", ".partial")]
    return {str(path.relative_to(output_directory)): path.read_bytes() for path in files}


class RunResult(NamedTuple):
    status: int
    text: str
    report: dict | None

    @staticmethod
    def from_run(status, text, output_directory):
        path = Path(output_directory, "report.json")
        return RunResult(status, text, json.loads(path.read_text()) if path.exists() else None)

    @property
    def models(self):
        return {model["name"]: model for model in self.report["models"]}

    @property
    def statuses(self):
        return {name: model["status"] for name, model in self.models.items()}


def make_environment(**overrides):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return inherited | {"PYTHONPATH": os.pathsep.join(map(str, (FAULTS_DIRECTORY, ROOT))), **overrides}


class Driver:
    """`batchconv run` in a process of its own."""

    def __init__(self, zoo, output_directory, *arguments, log, env=None, cwd=None):
        self.output_directory, self.log = output_directory, log
        command = [sys.executable, "-m", "batchconv", "run", zoo, "-o", output_directory, *map(str, arguments)]
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, stdout=file, stderr=file, env=env or make_environment(), cwd=cwd, start_new_session=True
            )

    def wait_until(self, condition):
        def is_satisfied():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, self.log.read_text()
            return value

        return wait_until(is_satisfied)

    def list_descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def wait_for_result(self):
        return RunResult.from_run(self.process.wait(TIMEOUT_SECONDS), self.log.read_text(), self.output_directory)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def read_faulted_pids(model):
    """Return the process IDs of the workers that triggered the injected fault of `model`."""
    path = Path(f"{model}.pids")
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_process_tree(popen):
    if popen.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for process in [psutil.Process(popen.pid), *psutil.Process(popen.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    popen.wait()


@contextmanager
def run_process(command, **arguments):
    with subprocess.Popen(command, **arguments) as popen:
        try:
            yield popen
        finally:
            kill_process_tree(popen)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
