"""Computes the minimum runtime version of a file from its operators, ignoring its metadata."""

import os

from batchconv.ops.linear import FullyConnected
from batchconv.readers.tflite.file import File
from batchconv.readers.tflite.tensors import DTYPES
from batchconv.targets.litert.releases import (
    BLOCKWISE_WEIGHTS,
    DENSE_CHANNEL_SCALES,
    OFFSET_BUFFERS,
    OLDEST,
    get_dtype_release,
    get_rank_release,
    get_version_release,
)


def compute_min_runtime(path: str | os.PathLike[str]) -> str:
    """Return the oldest TensorFlow Lite release that runs the file at `path`, such as "2.13.0".

    Raises `DiagnosticError` if the file is corrupt, and `OSError` if it cannot be read.
    """
    file = File(path)
    required_releases = {OFFSET_BUFFERS if file.has_offset_buffers else OLDEST}
    for subgraph in file.subgraphs:
        for code, inputs, outputs, *_ in subgraph.operators:
            if not code.custom:
                tensors = [subgraph.tensors[index] for index in (*outputs[:1], *inputs) if index >= 0]
                shapes = [tensor.dims for tensor in tensors]
                required_releases.update(
                    get_dtype_release(code.name, DTYPES[x.type]) for x in tensors[:2] if x.type in DTYPES
                )
                rank = max(map(len, shapes[:2]), default=0)
                required_releases.add(get_version_release(code.name, code.version))
                required_releases.add(get_rank_release(code.name, rank, broadcasts=len(set(shapes)) > 1))
                if code.name == FullyConnected.name and min(inputs[1:2], default=-1) >= 0:
                    quantization = subgraph.tensors[inputs[1]].quantization
                    if quantization is not None and quantization.locate_vector(2)[1] > 1:
                        required_releases.add(DENSE_CHANNEL_SCALES)
                    if quantization is not None and quantization.has(5):  # details, which only blockwise weights have
                        required_releases.add(BLOCKWISE_WEIGHTS)
    return str(max(required_releases))
