"""Imports a .tflite file into the IR: signatures, metadata and the appended zip archive of associated files."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from batchconv.builder import Context
from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem, format_names, suggest_close_match
from batchconv.ir import Graph, Input, Model
from batchconv.ops.opaque import Opaque
from batchconv.options import Options
from batchconv.readers.interface import InputShapeResolver, normalize_tensor_name, reject_options
from batchconv.readers.kinds import Source
from batchconv.readers.tflite.file import Entry, File, Subgraph, get_checked_item
from batchconv.readers.tflite.subgraph import SubgraphReader
from batchconv.readers.tflite.tables import create_corruption_error

_MAX_NESTING_DEPTH = 32
_MAX_ZIP_EXPANSION_RATIO = 64
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, RuntimeError, ValueError, EOFError, OverflowError, OSError)
RECOMPUTED_METADATA = ("min_runtime_version", "buffer_location")
# These refer to tensors or operators by index, and conversion changes the indices.
POSITIONAL_METADATA = ("OfflineMemoryAllocation", "model_control_dependencies", "debug_metadata")


def read(source: Source, options: Options, context: Context) -> Model:
    reject_options(options, "a .tflite file", "tags")
    file = File(source.path)
    reader, input_shapes = _ModelReader(file, context), InputShapeResolver(options, context)
    signatures = {entry.key: reader.read_entry(entry, input_shapes) for entry in _select_entries(file, options)}
    input_shapes.check_all_used()
    model = Model(signatures, _read_metadata(file, context), read_associated_files(source.path, file))
    if not options.signatures and (unreached := len(file.subgraphs) - len(reader.reached)):
        if any(isinstance(x.op, Opaque) and x.op.builtin.custom_options is not None for x in model.walk()):
            raise DiagnosticError(
                f"custom operators may refer by index to the {unreached} unreachable subgraphs, and conversion "
                "changes the indices"
            )
        context.remarks.warn(f"{unreached} subgraphs that no signature reaches were removed.")
    return model


def _select_entries(file: File, options: Options) -> list[Entry]:
    keys = options.signatures or list(file.entries)
    if missing := [key for key in keys if key not in file.entries]:
        reason = "the model has no such signature"
        raise ConversionError(
            Problem(Origin(key, "signature"), reason, suggest_close_match(key, file.entries)) for key in missing
        )
    if len(keys) > 1 and (options.inputs is not None or options.outputs is not None):
        raise DiagnosticError(
            "inputs and outputs can be selected for one signature only", f"Choose one of: {format_names(keys)}."
        )
    return [file.entries[key] for key in keys]


class _ModelReader:
    def __init__(self, file: File, context: Context) -> None:
        self._file, self._context = file, context
        self._subgraph_stack: list[int] = []
        self.reached: set[int] = set()

    def read_entry(self, entry: Entry, input_shapes: InputShapeResolver) -> Graph:
        subgraph, reader = self._enter(entry.subgraph)
        options, tensors = self._context.options, subgraph.tensors
        input_indices = _resolve_tensor_names(options.inputs, entry.inputs, subgraph, "input")
        output_indices = _resolve_tensor_names(options.outputs, entry.outputs, subgraph, "output")
        inputs = {}
        for name, index in input_indices.items():
            tensor, declared = tensors[index], reader.get_type(index)
            inputs[name] = node = reader.add_input(index, input_shapes.resolve([name, tensor.name], declared))
            if any(length != 1 and not isinstance(dim, int) for length, dim in zip(tensor.shape, node.shape)):
                self._context.remarks.warn(
                    f"Input {name!r} had the initial shape {list(tensor.shape)}, and its dynamic dimensions now "
                    "default to 1. Resize it before use, or specify its shape with --input-shape."
                )
        unselected_inputs = {
            reader.add_input(i, reader.get_type(i)): name
            for name, i in entry.inputs.items()
            if i not in input_indices.values()
        }
        graph = reader.read_graph(inputs, output_indices)
        self._subgraph_stack.pop()
        if missing_inputs := [
            unselected_inputs[node] for node in graph if isinstance(node.op, Input) and node in unselected_inputs
        ]:
            raise ConversionError(
                Problem(Origin(n, "input"), "the outputs depend on this input, which is not selected")
                for n in missing_inputs
            )
        input_names, output_names = (
            {n: tensors[i].name or n for n, i in side.items()} for side in (input_indices, output_indices)
        )
        return replace(graph, input_tensor_names=input_names, output_tensor_names=output_names)

    def _read_nested(self, index: int) -> Graph:
        subgraph, reader = self._enter(index)
        inputs = {
            f"input_{position}": reader.add_input(i, reader.get_type(i)) for position, i in enumerate(subgraph.inputs)
        }
        graph = reader.read_graph(inputs, {f"output_{position}": i for position, i in enumerate(subgraph.outputs)})
        self._subgraph_stack.pop()
        return graph

    def _enter(self, index: int) -> tuple[Subgraph, SubgraphReader]:
        subgraph = get_checked_item(self._file.subgraphs, index, "subgraph")
        if index in self._subgraph_stack or len(self._subgraph_stack) >= _MAX_NESTING_DEPTH:
            raise create_corruption_error(
                f"subgraph {index} is recursive or nested more than {_MAX_NESTING_DEPTH} levels deep"
            )
        if index in self.reached:  # each reference imports and writes a copy
            self._file.bytes.record_read(64 * (1 + len(subgraph.tensors) + len(subgraph.operators)))
        self._subgraph_stack.append(index)
        self.reached.add(index)
        return subgraph, SubgraphReader(self._file, subgraph, self._context, self._read_nested)


def _resolve_tensor_names(
    names: Sequence[str] | None, defaults: dict[str, int], subgraph: Subgraph, role: str
) -> dict[str, int]:
    """Resolve `names`, which are signature keys or tensor names, to tensor indices. None selects `defaults`."""
    if names is None:
        return defaults
    candidates: dict[str, list[tuple[str, int]]] = {}
    for index, tensor in enumerate(subgraph.tensors):
        candidates.setdefault(normalize_tensor_name(tensor.name), []).append((tensor.name, index))
    candidates |= {
        normalize_tensor_name(subgraph.tensors[index].name): [(key, index)] for key, index in defaults.items()
    }
    candidates |= {normalize_tensor_name(key): [(key, index)] for key, index in defaults.items()}
    problems = []
    for name in names:
        if normalize_tensor_name(name) not in candidates:
            problems.append(
                Problem(Origin(name, role), "the model has no such tensor", suggest_close_match(name, candidates))
            )
        elif len(candidates[normalize_tensor_name(name)]) > 1:
            problems.append(Problem(Origin(name, role), "several tensors have this name"))
    if problems:
        raise ConversionError(problems)
    return dict(candidates[normalize_tensor_name(name)][0] for name in names)


def _read_metadata(file: File, context: Context) -> dict[str, bytes]:
    stale = [name for name in file.metadata if name in POSITIONAL_METADATA]
    if "TFLITE_METADATA" in file.metadata and (context.options.inputs or context.options.outputs):
        context.remarks.warn("TFLITE_METADATA still describes the inputs and outputs of the source, in their order.")
    if stale:
        context.remarks.warn(
            f"Metadata {format_names(stale)} was removed: it refers to the source file's tensors by index."
        )
    return {name: data for name, data in file.metadata.items() if name not in (*stale, *RECOMPUTED_METADATA)}


def read_associated_files(path: Path, file: File) -> dict[str, bytes]:
    try:
        archive = zipfile.ZipFile(path)
    except _ZIP_ERRORS:  # weights can contain a zip signature by chance, so this is not corruption
        return {}
    try:
        with archive:
            if any(member.compress_type not in _ZIP_METHODS for member in archive.infolist()):
                raise DiagnosticError("the associated files use a zip compression method other than stored or deflate")
            if sum(member.file_size for member in archive.infolist()) > _MAX_ZIP_EXPANSION_RATIO * file.bytes.size:
                raise create_corruption_error(
                    f"the associated files would expand to more than {_MAX_ZIP_EXPANSION_RATIO} times the file size"
                )
            return {member.filename: archive.read(member) for member in archive.infolist() if member.filename}
    except _ZIP_ERRORS as error:
        raise create_corruption_error(f"the associated files cannot be read ({error})") from error
