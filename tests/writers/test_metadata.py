"""Labels and normalization in the metadata, as the real MediaPipe reads them."""

import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from batchconv.builder import Builder, Context
from batchconv.cli import main
from batchconv.ir import GetResult, Graph, Model, TensorType
from batchconv.ir.types import F32
from batchconv.ops.detection import DetectionPostProcess
from batchconv.writers.tflite import write_tflite
from gpu_kernels import Device
from tests.oracle import Oracle, floats
from tests.quantize.quantized import Source

LABELS = ["red", "grün", "light blue"]
COLOR = np.array([60, 200, 120])  # of the image in run_mediapipe.py


@pytest.fixture(scope="module")
def run_mediapipe():
    if not (python := os.environ.get("BATCHCONV_MEDIAPIPE_PYTHON")):
        pytest.skip("BATCHCONV_MEDIAPIPE_PYTHON does not name a Python that has mediapipe")
    # MediaPipe sends usage metrics, so it never runs with a network.
    prefix = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("`unshare --net` is not available")

    def run_task(task_name, path):
        command = [*prefix, python, "-I", Path(__file__).with_name("run_mediapipe.py"), task_name, path]
        process = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    return run_task


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return Source(Oracle(tmp_path_factory.mktemp("model")), lambda x: tf.reduce_mean(x, (1, 2)), floats(1, 8, 8, 3))


@pytest.fixture
def labels(tmp_path):
    (path := tmp_path / "classes.txt").write_bytes("\n".join(LABELS).encode())
    return path


@pytest.fixture
def detector(tmp_path):
    b = Builder(Context())
    image = b.input(TensorType(F32, (1, 1, 1, 3)))
    operands = (
        b.const(np.zeros((1, 1, 4), F32)),
        b.reshape(image, (1, 1, 3)),
        b.const(np.float32([[0.5, 0.25, 0.5, 0.25]])),
    )
    results = b.emit(DetectionPostProcess(1, 1, 3, 0.1, 0.5, 10.0, 10.0, 5.0, 5.0), *operands)
    outputs = {f"y{index}": b.emit(GetResult(index), results) for index in (2, 0, 3, 1)}
    write_tflite(Model({"main": Graph({"image": image}, outputs)}), tmp_path / "detector.tflite", Device())
    return tmp_path / "detector.tflite"


def test_classifier_in_mediapipe(classifier, labels, run_mediapipe, tmp_path):
    flags = ["--labels", str(labels), "--normalize", "[10, 10, 10],200", "--inputs", "x0", "--outputs", "y0"]
    assert main(["convert", str(classifier.path), "-o", str(tmp_path / "a.tflite"), *flags]) == 0
    expected = (COLOR - 10) / 200
    assert run_mediapipe("ImageClassifier", tmp_path / "a.tflite") == pytest.approx(dict(zip(LABELS, expected)))


def test_new_labels_keep_the_normalization_of_the_source(classifier, labels, run_mediapipe, tmp_path):
    source = classifier.quantize(None, labels=labels, normalize=(10, 200)).path
    labels.write_text("r\ng\nb\n")
    batchconv.convert(source, tmp_path / "b.tflite", labels=labels)
    expected = dict(zip("rgb", (COLOR - 10) / 200))
    assert run_mediapipe("ImageClassifier", tmp_path / "b.tflite") == pytest.approx(expected, abs=1e-5)


def test_a_uint8_input_takes_raw_pixels_whatever_the_range_of_the_samples(classifier, labels, run_mediapipe):
    images = np.random.default_rng(0).integers(40, 220, (32, 1, 1, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    options = {"calibration": images, "labels": labels, "input_type": "uint8"}
    with pytest.raises(batchconv.ConversionError, match="Pass --input-type float32"):
        classifier.quantize("int8", normalize=([0, 50, 100], 255), **options)
    file = classifier.quantize("int8", normalize=(0, 255), **options)
    assert run_mediapipe("ImageClassifier", file.path) == pytest.approx(dict(zip(LABELS, COLOR / 255)), abs=0.01)


def test_segmenter_in_mediapipe(labels, run_mediapipe, tmp_path):
    file = Source(Oracle(tmp_path), tf.square, floats(1, 8, 8, 3)).quantize(None, labels=labels, normalize=(0, 255))
    expected = dict(zip(LABELS, (COLOR / 255) ** 2))
    assert run_mediapipe("ImageSegmenter", file.path) == pytest.approx(expected, abs=1e-4)


def test_detector_with_permuted_outputs_in_mediapipe(detector, labels, run_mediapipe, tmp_path):
    batchconv.convert(detector, tmp_path / "a.tflite", labels=labels, normalize=(0, 250))
    expected = {"grün": 0.8, "origin_x": 12, "origin_y": 25, "width": 25, "height": 50}
    assert run_mediapipe("ObjectDetector", tmp_path / "a.tflite") == pytest.approx(expected, abs=1e-4)


def test_detector_label_count(detector, labels, tmp_path):
    labels.write_text("???\na\nb\nc\n")
    with pytest.raises(batchconv.ConversionError, match="4 labels, but the detector has 3 classes"):
        batchconv.convert(detector, tmp_path / "a.tflite", labels=labels, normalize=(0, 250))


def test_label_files_as_editors_save_them(classifier, labels):
    expected = classifier.quantize(None, labels=labels, normalize=(0, 1), verify=False).path.read_bytes()
    labels.write_bytes(("\ufeff" + " \r\n".join(LABELS) + "\r\n\r\n \r\n").encode())
    path = classifier.quantize(None, labels=labels, normalize=(0, 1), verify=False).path
    assert path.read_bytes() == expected
    with zipfile.ZipFile(path) as archive:
        assert archive.read("labels.txt").decode() == "red\ngrün\nlight blue\n"


@pytest.mark.parametrize(
    ("content", "normalize", "message"),
    [
        (b"a\nb", (0, 1), "the file has 2 labels, but output 'y0' has 3 classes"),
        (b"a\n\nb\nc", (0, 1), "Line 2 is blank"),
        (b"\n", (0, 1), "has no labels"),
        ("a\nb\nc".encode("utf-16"), (0, 1), "is not UTF-8 text"),
        (b"a\nb\nc", None, "--normalize MEAN,STD"),
        (b"a\nb\nc", (1, 0), "a positive standard deviation"),
        (b"a\nb\nc", (1, 2, 3), "got 3 values"),
        (b"a\nb\nc", ([1, 2], 1), "got 2 means"),
    ],
)
def test_invalid_labels_and_normalization(classifier, labels, content, normalize, message):
    labels.write_bytes(content)
    with pytest.raises(batchconv.ConversionError, match=re.escape(message)):
        classifier.quantize(None, labels=labels, normalize=normalize)


def test_labels_of_an_arg_max_output_are_counted_by_its_classes(labels, tmp_path):
    source = Source(Oracle(tmp_path), lambda x: tf.argmax(x, -1), floats(1, 8, 8, 3))
    assert "holds class indices" in source.quantize(None, labels=labels, normalize=(0, 1)).result.warnings[0]
    labels.write_text("\n".join("abcdefgh"))
    with pytest.raises(batchconv.ConversionError, match="8 labels, but output 'y0' has 3 classes"):
        source.quantize(None, labels=labels, normalize=(0, 1))
