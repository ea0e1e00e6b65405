"""Measure `batchconv run`: python benchmarks/fleet.py [mixed] [small] [cached]

mixed  a zoo of 200 models, against TensorFlow's converter in warm processes on the same cores
small  10,000 small models: the overhead for each beyond `convert`, and the driver's memory
cached 1,000 models that have not changed

Our times are those of the whole command, with the start of its driver and workers. The others leave that out.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # they play no part in converting, and announce themselves

# How many copies of each architecture the mixed zoo has, once frozen and once as a SavedModel. The largest first.
MIX = {"resnet50": 10, "mobilenet_v2": 20, "transformer": 20, "cnn": 25, "mlp": 25}
PARTS = ("mixed", "small", "cached")
DRIVER = """
import resource, sys
from batchconv.cli import main
status = main(["run", *sys.argv[1:]])
unit = 1 if sys.platform == "darwin" else 1024
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, "ray" in sys.modules)
sys.exit(status)
"""


def build(architecture):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    if architecture == "resnet50":
        return keras.applications.ResNet50(weights=None)
    if architecture == "mobilenet_v2":
        return keras.applications.MobileNetV2(weights=None)
    x = source = keras.Input({"transformer": (64, 256), "cnn": (96, 96, 3), "mlp": (128,)}[architecture])
    for depth in range(4):
        if architecture == "transformer":
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x))
            x = layers.LayerNormalization()(x + layers.Dense(256)(layers.Dense(1024, "gelu")(x)))
        elif architecture == "cnn":
            x = layers.MaxPool2D()(layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(16 << depth, 3)(x))))
        else:
            x = layers.Dense(256, "relu")(x)
    return keras.Model(source, layers.Dense(10, "softmax")(layers.Flatten()(x)))


def export(architecture, directory):
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    model = build(architecture)
    spec = tf.TensorSpec(model.input_shape, name="x")
    serve = tf.function(lambda x: {"y": model(x, training=False)}).get_concrete_function(spec)
    module = tf.Module()
    module.held = list(serve.variables)
    tf.saved_model.save(module, str(directory / f"{architecture}-saved"), signatures=serve)
    frozen = convert_variables_to_constants_v2(serve).graph.as_graph_def()
    (directory / f"{architecture}-frozen.pb").write_bytes(frozen.SerializeToString())


def build_small_graph(_):
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [1, 16], "x")
        tf.nn.relu(tf.matmul(x, [[(row - column) / 16 for column in range(16)] for row in range(16)]) + 0.5, "y")
    return graph.as_graph_def().SerializeToString()


def convert_with_tensorflow(source, output_directory):
    import tensorflow as tf

    if source.is_dir():
        converter = tf.lite.TFLiteConverter.from_saved_model(str(source))
    else:
        converter = tf.compat.v1.lite.TFLiteConverter.from_frozen_graph(str(source), ["x"], ["Identity"])
    (output_directory / f"{source.stem}.tflite").write_bytes(converter.convert())


def convert_with_batchconv(source, output_directory):
    import batchconv

    batchconv.convert(source, output_directory / f"{source.stem}.tflite", verify=False)


def initialize_worker(ready, convert, samples, output_directory):
    if convert is convert_with_tensorflow:  # it prints a lot
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
            os.dup2(nowhere.fileno(), 2)
    for sample in samples:
        convert(sample, output_directory)
    ready.wait()


class Measured(NamedTuple):
    seconds: float
    driver_bytes: int
    imported_ray: bool
    counts: dict


class Bench:
    def __init__(self, directory, cores, scale, executors):
        self.directory, self.cores, self.scale, self.executors = directory, cores, scale, executors
        self.output_directory = directory / "out"
        self.spawn = multiprocessing.get_context("spawn")  # TensorFlow stays out of this process

    def scale_count(self, count):
        return max(1, round(count * self.scale))

    def map_in_processes(self, function, *columns):
        with ProcessPoolExecutor(self.cores, self.spawn) as pool:
            return list(pool.map(function, *columns))

    def time_warm_processes(self, convert, samples, sources, chunk=1):
        """The seconds that one warm process for each core takes over the sources."""
        self.clear()
        self.output_directory.mkdir()
        ready = self.spawn.Barrier(self.cores)
        with ProcessPoolExecutor(
            self.cores, self.spawn, initialize_worker, (ready, convert, samples, self.output_directory)
        ) as pool:
            list(pool.map(int, range(self.cores)))  # starts them, and waits until all are warm
            start = time.perf_counter()
            list(pool.map(convert, sources, [self.output_directory] * len(sources), chunksize=chunk))
            return time.perf_counter() - start

    def clear(self):
        shutil.rmtree(self.output_directory, ignore_errors=True)
        os.sync()

    def run(self, zoo, environment, *flags):
        jobs = [] if "RAY_ADDRESS" in environment else ["--jobs", str(self.cores)]
        command = [sys.executable, "-c", DRIVER, zoo, "-o", self.output_directory, *jobs, *flags]
        start = time.perf_counter()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        memory, imported_ray = done.stdout.split()[-2:]
        counts = json.loads((self.output_directory / "report.json").read_text())["counts"]
        return Measured(seconds, int(memory), imported_ray == "True", counts)

    def iterate_executors(self):
        """A name and the environment for a driver. Ray runs only while it is measured."""
        local = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        for name in self.executors:
            with ExitStack() as stack:
                yield name, stack.enter_context(start_ray_cluster(self.cores, local)) if name == "ray" else local

    def measure_mixed(self):
        originals, zoo, sources = self.directory / "originals", self.directory / "mixed", []
        originals.mkdir()
        zoo.mkdir()
        self.map_in_processes(export, MIX, [originals] * len(MIX))
        for architecture, copies in MIX.items():
            for name in (f"{architecture}-saved", f"{architecture}-frozen.pb"):
                for number in range(self.scale_count(copies)):
                    sources.append(copy := zoo / f"{number}-{name}")
                    if name.endswith(".pb"):
                        os.link(originals / name, copy)
                    else:
                        shutil.copytree(originals / name, copy, copy_function=os.link)
        size = sum(file.stat().st_size for file in zoo.rglob("*") if file.is_file())
        print(f"A mixed zoo of {len(sources)} models, {size / 1e9:.2f} GB")
        tensorflow_seconds = self.time_warm_processes(convert_with_tensorflow, sorted(originals.glob("cnn-*")), sources)
        print(f"  {'TensorFlow, warm':24}{tensorflow_seconds:7.1f} s")
        for name, environment in self.iterate_executors():
            for label, flags in (("not verified", ["--no-verify"]), ("verified", [])):
                self.clear()
                measurement = self.run(zoo, environment, *flags)
                assert measurement.counts["converted"] == len(sources)
                print(
                    f"  {f'{name}, {label}':24}{measurement.seconds:7.1f} s  "
                    f"{tensorflow_seconds / measurement.seconds:5.1f} times as fast"
                )

    def create_small_zoo(self, name, count):
        (content,) = self.map_in_processes(build_small_graph, [None])
        sources = [self.directory / name / f"m{number}.pb" for number in range(self.scale_count(count))]
        sources[0].parent.mkdir()
        for source in sources:
            source.write_bytes(content)
        return sources[0].parent, sources

    def measure_small(self):
        zoo, sources = self.create_small_zoo("small", 10_000)
        bare = self.time_warm_processes(convert_with_batchconv, sources[:3], sources, chunk=32)
        each = 1000 * self.cores / len(sources)  # from seconds on the clock to milliseconds of one core
        print(f"{len(sources):,} small models\n  {'convert alone, warm':24}{bare:7.1f} s  {bare * each:5.2f} ms each")
        for name, environment in self.iterate_executors():
            self.clear()
            measurement = self.run(zoo, environment, "--no-verify")
            assert measurement.counts["converted"] == len(sources)
            overhead = f"{(measurement.seconds - bare) * each:5.2f} ms more each"
            print(
                f"  {name:24}{measurement.seconds:7.1f} s  {overhead}, driver {measurement.driver_bytes / 1e6:.0f} MB"
            )

    def measure_cached(self):
        zoo, sources = self.create_small_zoo("cached", 1000)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self.clear()
        self.run(zoo, environment, "--no-verify")
        measurements = sorted(self.run(zoo, environment, "--no-verify", "--ray", "local") for _ in range(3))
        assert all(measurement.counts["cached"] == len(sources) for measurement in measurements)
        ray = (
            "Ray was imported"
            if any(measurement.imported_ray for measurement in measurements)
            else "Ray was not even imported"
        )
        print(
            f"A fully cached run of {len(sources):,} models\n"
            f"  {'median of three':24}{measurements[1].seconds:7.2f} s  {ray}"
        )


@contextmanager
def start_ray_cluster(cores, environment):
    from batchconv.batch.executors.loopback import create_loopback_environment

    with tempfile.TemporaryDirectory(prefix="ray") as home, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        environment = environment | create_loopback_environment(Path(home)) | {"RAY_TMPDIR": home}
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", f"--port={port}"]
        command += [f"--num-cpus={cores}", "--include-dashboard=false", "--dashboard-agent-listen-port=0"]
        with subprocess.Popen(
            command,
            env=environment | {"PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as head:
            try:
                if not any("Ray runtime started" in line for line in head.stdout):
                    sys.exit("Ray did not start")
                time.sleep(5)  # its agents go on starting
                yield environment | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
            finally:
                head.terminate()
                head.communicate()


def main():
    from batchconv.batch.executors.local import count_usable_cores

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the numbers of models")
    parser.add_argument("--executor", choices=("local", "ray"), help="default: both")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    cores, executors = count_usable_cores(), [arguments.executor] if arguments.executor else ["local", "ray"]
    print(f"{cores} cores")
    with tempfile.TemporaryDirectory(prefix="batchconv-benchmark-") as directory:
        bench = Bench(Path(directory), cores, arguments.scale, executors)
        for part in arguments.parts or PARTS:
            getattr(bench, f"measure_{part}")()


if __name__ == "__main__":
    main()
