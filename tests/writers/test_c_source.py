"""C source output, compiled and run."""

import shutil
import subprocess

import pytest
import tensorflow as tf

import batchconv
from batchconv.builder import Context
from batchconv.ir import Graph, Model
from batchconv.options import Options
from batchconv.pipeline import run_pipeline
from batchconv.readers import identify
from batchconv.targets.micro_resolver import get_resolver_method
from batchconv.writers.tflite import write_tflite
from tests.oracle import Oracle, floats
from tests.quantize.quantized import Source, create_weights

INPUT_NAME = 'größe */ "??/\n#error injected \\'
PROGRAM = """
#include <cstdint>
#include <cstdio>
#include "model.h"
#include "model.h"

struct Resolver {
  int count = 0;
  int AddFullyConnected() { return ++count, 0; }
  int AddSoftmax() { return ++count, 0; }
};

int main() {
  Resolver resolver;
  if (!model_register_operators(resolver) || resolver.count != MODEL_OPERATOR_COUNT) return 1;
  if (reinterpret_cast<std::uintptr_t>(model_data) % 16) return 2;
  std::fwrite(model_data, 1, model_size, stdout);
  std::fprintf(stderr, "%d", MODEL_ARENA_SIZE);
}
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):

    directory = tmp_path_factory.mktemp("model")
    frozen = Source(Oracle(directory), lambda x: tf.nn.softmax(x @ create_weights(8, 4)), floats(1, 8))
    (graph,) = run_pipeline(identify(frozen.path), Options(inputs=["x0"], outputs=["y0"])).matched.signatures.values()
    renamed = Graph({INPUT_NAME: graph.inputs["x0"]}, graph.outputs)
    write_tflite(Model({"main": renamed}), directory / "source.tflite", Context().device)
    return directory / "source.tflite"


def run_compiler(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    process = subprocess.run([name, "-Wall", "-Wextra", "-pedantic", "-Werror", *arguments], capture_output=True)
    assert process.returncode == 0, process.stderr.decode()


def run_program(source, directory):
    """Return the model's bytes and the arena size, as a compiled program sees them."""
    assert batchconv.convert(source, directory / "model.cc", target="micro").verification.status == "verified"
    (directory / "main.cc").write_text(PROGRAM)
    run_compiler("g++", "-std=c++11", directory / "main.cc", directory / "model.cc", "-o", directory / "main")
    process = subprocess.run([directory / "main"], capture_output=True, check=True)
    return process.stdout, int(process.stderr)


def test_the_compiled_array_equals_the_tflite_file(source, tmp_path):
    batchconv.convert(source, tmp_path / "model.tflite", target="micro")
    assert run_program(source, tmp_path)[0] == (tmp_path / "model.tflite").read_bytes()


def test_the_model_loads_in_the_arena_of_the_header(source, tmp_path):
    runtime = pytest.importorskip("tflite_micro").runtime
    data, arena_size = run_program(source, tmp_path)
    assert 0 < arena_size < 4096
    interpreter = runtime.Interpreter.from_bytes(data, arena_size=arena_size)
    interpreter.set_input(floats(1, 8), 0)
    interpreter.invoke()
    assert interpreter.get_output(0).sum() == pytest.approx(1)


@pytest.mark.parametrize(("stem", "identifier"), [('2 "wörds"; int\n', "model_2_w_rds_int"), ("模型", "model")])
def test_any_file_name_gives_valid_c(source, tmp_path, stem, identifier):
    batchconv.convert(source, tmp_path / f"{stem}.c", target="micro", verify=False)
    run_compiler("gcc", "-std=c11", "-fsyntax-only", tmp_path / f"{stem}.c", tmp_path / f"{stem}.h")
    assert f" {identifier}_data[];" in (tmp_path / f"{stem}.h").read_text()


def test_only_a_generated_header_is_replaced(source, tmp_path):
    header = tmp_path / "model.h"
    header.write_text("int user_code;")
    with pytest.raises(batchconv.ConversionError, match="which batchconv did not write"):
        batchconv.convert(source, tmp_path / "model.cc")
    assert (list(tmp_path.iterdir()), header.read_text()) == ([header], "int user_code;")
    header.unlink()
    assert "--target micro" in batchconv.convert(source, tmp_path / "model.cc", verify=False).warnings[0]
    batchconv.convert(source, tmp_path / "model.cc", target="micro", verify=False)
    assert "AddSoftmax" in header.read_text()


def test_a_failed_conversion_changes_neither_file(source, tmp_path):
    batchconv.convert(source, tmp_path / "model.cc", verify=False)
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(batchconv.ConversionError, match="missing"):
        batchconv.convert(source, tmp_path / "model.cc", target="micro", recorded=tmp_path / "missing.npz")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected


@pytest.mark.parametrize(
    ("code", "method"),
    [
        ("DEPTHWISE_CONV_2D", "AddDepthwiseConv2D"),
        ("L2_POOL_2D", "AddL2Pool2D"),
        ("GATHER_ND", "AddGatherNd"),
        ("BATCH_MATMUL", "AddBatchMatMul"),
        ("TFLite_Detection_PostProcess", "AddDetectionPostprocess"),
        ("MyOperator", None),
    ],
)
def test_resolver_methods(code, method):
    assert get_resolver_method(code) == method
