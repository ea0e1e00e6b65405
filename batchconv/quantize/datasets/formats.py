"""Selection of the reader for a path."""

import os

from batchconv.diagnostics import DiagnosticError
from batchconv.quantize.datasets.arrays import open_npy, open_npz
from batchconv.quantize.datasets.csv_table import open_csv
from batchconv.quantize.datasets.dataset import Dataset, ModelInputs, report_read_errors
from batchconv.quantize.datasets.directory import SAMPLE_SUFFIXES, open_directory, open_files


def open_dataset(path: str, inputs: ModelInputs) -> Dataset:
    if os.path.isdir(path):
        return open_directory(path, inputs)
    with report_read_errors(path), open(path, "rb") as file:
        magic = file.read(6)
    if magic == b"\x93NUMPY":
        return open_npy(path, inputs)
    if magic.startswith((b"PK\3\4", b"PK\5\6")):
        return open_npz(path, inputs)
    if (suffix := os.path.splitext(path)[1].lower()) in (".npy", ".npz"):
        raise DiagnosticError(f"{path!r} is not an {suffix} file", "Write one with numpy.savez(path, NAME=samples).")
    if suffix in (".csv", ".tsv"):
        return open_csv(path, inputs)
    if suffix in SAMPLE_SUFFIXES:
        return open_files("", [path], inputs)
    from batchconv.quantize.datasets.tfrecord import open_tfrecord  # imports protobuf

    return open_tfrecord(path, inputs)
