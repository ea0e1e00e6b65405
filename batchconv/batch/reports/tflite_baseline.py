"""Read baseline entries from deployed `.tflite` files, which have no report."""

import os
import tempfile
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from batchconv.batch import storage
from batchconv.batch.discovery import ModelFinder
from batchconv.batch.errors import RunError
from batchconv.batch.reports.json_report import ModelEntry
from batchconv.diagnostics import DiagnosticError
from batchconv.readers.tflite import compute_min_runtime
from batchconv.readers.tflite.file import File, Tensor, get_enum_names

_TYPE_NAMES = get_enum_names(schema.TensorType)
_NO_SIGNATURE = "main graph"


def describe_directory(directory: str) -> dict[str, ModelEntry]:
    files = ModelFinder(storage.Catalog()).find_models(directory, {".tflite", ".lite"})
    return {file.stem: _describe_file(file.location, by_signature=True) for file in files if not file.is_directory}


def describe_for_comparison(deployed: ModelEntry, location: str) -> ModelEntry:
    """Describe the file at `location`, by tensor names if `deployed` has no signature, as its callers do."""
    return _describe_file(location, by_signature=_NO_SIGNATURE not in deployed["signatures"])


def _describe_file(location: str, by_signature: bool) -> ModelEntry:
    with tempfile.TemporaryDirectory(prefix="batchconv-") as directory:
        path = storage.fetch_file(location, f"{directory}/model.tflite")
        try:
            signatures, runtime = _read_signatures(File(path), by_signature), compute_min_runtime(path)
        except DiagnosticError as error:
            raise RunError(f"{location} cannot be compared: {error.reason}") from error
        return {"status": "cached", "bytes": os.path.getsize(path), "signatures": signatures, "min_runtime": runtime}


def _read_signatures(file: File, by_signature: bool) -> dict[str, Any]:
    entries = [entry for entry in file.entries.values() if entry.declared]
    if by_signature and entries:
        return {
            entry.key: {
                side: [
                    _describe_tensor(name, file.subgraphs[entry.subgraph].tensors[index])
                    for name, index in indices.items()
                ]
                for side, indices in (("inputs", entry.inputs), ("outputs", entry.outputs))
            }
            for entry in entries
        }
    main = file.subgraphs[0]
    return {
        _NO_SIGNATURE: {
            side: [_describe_tensor(main.tensors[index].name, main.tensors[index]) for index in indices]
            for side, indices in (("inputs", main.inputs), ("outputs", main.outputs))
        }
    }


def _describe_tensor(name: str, tensor: Tensor) -> dict[str, Any]:
    return {"name": name, "dtype": _TYPE_NAMES.get(tensor.type, str(tensor.type)).lower(), "shape": list(tensor.dims)}
