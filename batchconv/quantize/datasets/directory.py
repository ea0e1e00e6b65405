"""A directory with one sample in each file. Subdirectories name the classes."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchconv.diagnostics import DiagnosticError, format_names
from batchconv.ir.types import STRING
from batchconv.quantize.datasets.arrays import adapt_array
from batchconv.quantize.datasets.audio import AudioDecoder
from batchconv.quantize.datasets.dataset import LABEL_KEYS, Dataset, ModelInputs, report_read_errors, reshape_values
from batchconv.quantize.datasets.images import decode_image

SAMPLE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".wav", ".npy", ".npz")


def open_directory(directory: str, inputs: ModelInputs) -> Dataset:
    with report_read_errors(directory):
        names = list(_iterate_files(directory, "", set()))
    if not (sample_names := [name for name in names if name.lower().endswith(SAMPLE_SUFFIXES)]):
        raise DiagnosticError(
            f"{directory!r} contains no file with a suffix in {', '.join(SAMPLE_SUFFIXES)}",
            "Give a CSV or TFRecord file by its own path.",
        )
    if skipped := sorted({*names} - {*sample_names}):
        inputs.context.remarks.warn(
            f"Calibration skipped {len(skipped)} of {len(names)} files in {directory!r}, "
            f"whose suffixes denote no sample format: {format_names(skipped[:3])}."
        )
    classes = [os.path.basename(os.path.dirname(name)) for name in sample_names]
    has_classes = all(classes) and len(set(classes)) > 1
    return open_files(directory, sample_names, inputs)._replace(labels=classes if has_classes else None)


def _iterate_files(root: str, prefix: str, visited: set[str]) -> Iterator[str]:
    """Yield the relative paths of the files under `prefix`, sorted, except hidden ones."""
    directory = os.path.join(root, prefix)
    if (real_path := os.path.realpath(directory)) in visited:
        return
    visited.add(real_path)
    for name in sorted(os.listdir(directory)):
        if name.startswith("."):
            continue
        if os.path.isdir(os.path.join(directory, name)):
            yield from _iterate_files(root, f"{prefix}{name}/", visited)
        else:
            yield prefix + name


def open_files(directory: str, names: list[str], inputs: ModelInputs) -> Dataset:
    audio_decoder = AudioDecoder(inputs.context.remarks)

    def get_path(index: int) -> str:
        return os.path.join(directory, names[index])

    def read_entry(index: int) -> dict[str, Any]:
        with report_read_errors(get_path(index), zipfile.BadZipFile, zlib.error):
            return _read_file(get_path(index), inputs, audio_decoder)

    return Dataset(len(names), read_entry, get_path)


def _read_file(path: str, inputs: ModelInputs, audio_decoder: AudioDecoder) -> dict[str, Any]:
    suffix = Path(path).suffix.lower()
    if not os.path.isfile(path):
        raise DiagnosticError("the path is not a regular file")
    if suffix == ".npz":
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            names = [name for name in arrays if name not in LABEL_KEYS or inputs.find_node(name)]
            return {name: adapt_array(np.asarray(arrays[name]), inputs.find_node(name), inputs) for name in names}
    name, node = inputs.get_sole_input(f"a {suffix} file")
    if suffix == ".npy":
        with open(path, "rb") as file:
            return {name: adapt_array(np.lib.format.read_array(file), node, inputs)}
    if node.dtype == STRING:  # the model decodes the file
        return {name: reshape_values(np.array([Path(path).read_bytes()], STRING), name, node)}
    if suffix == ".wav":
        return {name: audio_decoder.decode_file(path, name, node)}
    return {name: decode_image(path, name, node, inputs.context.options)}
