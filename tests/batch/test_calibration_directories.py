"""Calibration directories and label files as inputs of a batch."""

import zipfile

import numpy as np

from tests.batch.support import build_graph, write_files
from tests.oracle import floats

MANIFEST = """
version: 1
models:
  - source: model.pb
    quantize: int8
    accuracy_guard: false
    calibration: samples
    labels: labels.txt
"""


def write_inputs(zoo):
    write_files(zoo, {"model.pb": build_graph(), "labels.txt": "a\nb\nc\nd", "zoo.yaml": MANIFEST})
    (zoo / "samples/class").mkdir(parents=True)
    for index in range(4):
        np.save(zoo / f"samples/class/{index}.npy", floats(8, seed=index))


def test_the_cache_covers_each_sample_and_the_labels(run, zoo, output_directory):
    def get_status():
        return run(zoo / "zoo.yaml", output_directory).statuses["model"]

    write_inputs(zoo)
    assert [get_status(), get_status()] == ["converted", "cached"]
    np.save(zoo / "samples/class/0.npy", floats(8, seed=9))
    assert get_status() == "converted"
    (zoo / "samples/class/1.npy").unlink()
    assert get_status() == "converted"
    write_files(zoo, {"samples/.DS_Store": "hidden"})
    assert get_status() == "cached"
    write_files(zoo, {"labels.txt": "e\nf\ng\nh"})
    assert get_status() == "converted"
    with zipfile.ZipFile(output_directory / "model.tflite") as archive:
        assert archive.read("labels.txt") == b"e\nf\ng\nh\n"
