"""One of the two compared files: its declarations, and calls of its signatures in the LiteRT process."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batchconv import readers
from batchconv.builder import Context
from batchconv.comparison.result import FileSummary
from batchconv.diagnostics import ConversionError
from batchconv.file_errors import report_file_errors
from batchconv.ir import Model, TensorType
from batchconv.ir.quantized_arrays import dequantize_array, quantize_array
from batchconv.options import Options
from batchconv.readers.tflite import compute_min_runtime
from batchconv.readers.tflite.file import Entry, File
from batchconv.readers.tflite.interface import read_interface
from batchconv.readers.tflite.model import read_associated_files
from batchconv.readers.tflite.tables import Table
from batchconv.readers.tflite.tensors import DTYPES
from batchconv.verify.comparison import get_tolerance
from batchconv.verify.input_generation import Feeds
from batchconv.verify.litert_process import RuntimeFailure, run_request
from batchconv.verify.litert_worker import Request
from gpu_kernels import get_default_thread_count


class Endpoint(NamedTuple):
    tensor_name: str
    type: TensorType
    dims: tuple[int, ...]  # -1 for a dynamic dimension
    initial_shape: tuple[int, ...]


class EntryPoint(NamedTuple):
    path: Path
    key: str
    is_declared: bool  # whether the file has a SignatureDef for it
    inputs: dict[str, Endpoint]
    outputs: dict[str, Endpoint]

    def run_calls(self, calls: Sequence[Feeds], xnnpack: bool) -> list[Feeds]:
        """Run `calls` in order on a new interpreter. Quantized inputs and outputs are passed as real values."""
        stored_calls = [
            {name: np.asarray(quantize_array(np, feeds[name], x.type), x.type.dtype) for name, x in self.inputs.items()}
            for feeds in calls
        ]
        key = self.key if self.is_declared else ""
        request = Request(str(self.path.absolute()), key, stored_calls, xnnpack, get_default_thread_count())
        call_outputs = []
        for stored in run_request(request):
            arrays = stored if key else dict(zip(self.outputs, stored.values()))
            if missing_names := self.outputs.keys() - arrays.keys():
                raise RuntimeFailure(f"LiteRT returns no output {min(missing_names)!r}")
            call_outputs.append(
                {name: np.asarray(dequantize_array(np, arrays[name], x.type)) for name, x in self.outputs.items()}
            )
        return call_outputs


class ModelFile:
    def __init__(self, path: Path) -> None:
        """Raise `ConversionError` if `path` is not a readable .tflite."""
        self.path = path
        with report_file_errors(path):
            self._file = file = File(path)
            self._interface = read_interface(path)
            self.metadata, self.associated_files = file.metadata, read_associated_files(path, file)
            self.summary = FileSummary(str(path), file.bytes.size, compute_min_runtime(path))
            tensors = [tensor for subgraph in file.subgraphs for tensor in subgraph.tensors]
            self.is_quantized = any(x.quantization is not None and _has_scales(x.quantization) for x in tensors)
        self.tolerance = get_tolerance({DTYPES[x.type] for x in tensors if x.type in DTYPES})
        self.entry_points = {key: self._create_entry_point(entry) for key, entry in file.entries.items()}

    @cached_property
    def model(self) -> Model:
        """The graphs, which guide input generation, or only the interface if the reader rejects an operator."""
        try:
            with report_file_errors(self.path):
                return readers.read(readers.identify(self.path), Options(), Context())
        except ConversionError:
            return self._interface

    def _create_entry_point(self, entry: Entry) -> EntryPoint:
        tensors, graph = self._file.subgraphs[entry.subgraph].tensors, self._interface.signatures[entry.key]
        inputs, outputs = (
            {n: Endpoint(tensors[i].name, nodes[n].type, tensors[i].dims, tensors[i].shape) for n, i in indices.items()}
            for indices, nodes in ((entry.inputs, graph.inputs), (entry.outputs, graph.outputs))
        )
        return EntryPoint(self.path, entry.key, entry.declared, inputs, outputs)


def _has_scales(quantization: Table) -> bool:
    return bool(quantization.locate_vector(2)[1]) or quantization.has(5)  # slot 5 holds blockwise scales
