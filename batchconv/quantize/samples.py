"""Loading calibration data, validating it and grouping it by signature."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from batchconv.builder import Context
from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem, format_names, suggest_close_match
from batchconv.ir import Graph, Input, Model, Node
from batchconv.ir.dims import are_compatible
from batchconv.ir.types import FLOATS, STRING, get_dtype_name
from batchconv.quantize.datasets.arrays import open_stacks
from batchconv.quantize.datasets.dataset import Dataset, ModelInputs
from batchconv.quantize.datasets.formats import open_dataset
from batchconv.quantize.datasets.sequence import Sample, SampleReader, Samples
from batchconv.quantize.datasets.spool import Spool
from batchconv.quantize.settings import create_option_problem, map_inputs_by_name, strip_output_index
from gpu_kernels import HostArray

__all__ = ["Sample", "load_samples", "subsample_evenly"]


def load_samples(model: Model, context: Context) -> dict[str, Sequence[Sample]]:
    """Return the samples of the `calibration` option by signature, as lazy `Samples`.

    Each goes to all that it matches, unless it has the form `(key, {name: array})`.
    """
    if (calibration := context.options.calibration) is None:
        return {key: [] for key in model.signatures}
    inputs = ModelInputs(model, context)
    try:
        if isinstance(calibration, str | os.PathLike):
            samples = _index_dataset(open_dataset(os.fspath(calibration), inputs), model)
        elif isinstance(calibration, Mapping | np.ndarray):
            arrays = calibration if isinstance(calibration, Mapping) else {"arr_0": calibration}
            samples = _index_dataset(open_stacks(arrays, inputs), model)
        else:
            samples = _spool_entries(calibration() if callable(calibration) else calibration, model)
        if not any(samples.values()):
            hint = f"Give at least one sample of {format_names(inputs.required_names)}."
            raise DiagnosticError("the calibration data is empty", hint)
    except DiagnosticError as error:
        raise ConversionError([create_option_problem("calibration", error.reason, error.hint)]) from error
    return samples


def subsample_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` evenly spaced `items`, since data is often sorted by class."""
    count = min(count, len(items))
    return [items[position * len(items) // count] for position in range(count)]


def _index_dataset(dataset: Dataset, model: Model) -> dict[str, Sequence[Sample]]:
    def read_matches(index: int) -> dict[str, Sample]:
        origin = Origin(dataset.describe_entry(index), "calibration sample")
        try:
            entry = dataset.read_entry(index)
        except DiagnosticError as error:
            raise ConversionError([error.to_problem(origin)]) from error
        return _match_signatures(origin, entry, model)

    def create_samples(key: str, indices: Sequence[int]) -> Samples:
        return Samples(SampleReader(lambda index: read_matches(index)[key], dataset.labels), indices)

    if len(model.signatures) == 1:
        if dataset.size:
            read_matches(0)  # data that does not fit the model is an error even in a mode that reads no sample
        return {key: create_samples(key, range(dataset.size)) for key in model.signatures}
    indices: dict[str, list[int]] = {key: [] for key in model.signatures}
    for index in range(dataset.size):
        for key in read_matches(index):
            indices[key].append(index)
    return {key: create_samples(key, indices[key]) for key in model.signatures}


def _spool_entries(entries: Any, model: Model) -> dict[str, Sequence[Sample]]:
    if not isinstance(entries, Iterable):
        raise DiagnosticError(
            f"expected a path, an array or samples like {{input name: array}}; got {type(entries).__name__}"
        )
    spools = {key: Spool[Sample]() for key in model.signatures}
    for index, entry in enumerate(entries):
        for key, sample in _match_signatures(Origin(str(index), "calibration sample"), entry, model).items():
            spools[key].append(sample)
    return {key: Samples(SampleReader(spool.read_item), range(len(spool))) for key, spool in spools.items()}


def _match_signatures(origin: Origin, entry: Any, model: Model) -> dict[str, Sample]:
    graphs = dict(model.signatures)
    if isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[0], str) and isinstance(entry[1], Mapping):
        key, entry = entry
        if key not in graphs:
            raise ConversionError([Problem(origin, f"there is no signature {key!r}", suggest_close_match(key, graphs))])
        graphs = {key: graphs[key]}
    matches, errors = {}, []
    for key, graph in graphs.items():
        try:
            matches[key] = _convert_entry(graph, entry)
        except DiagnosticError as error:
            errors.append(error if len(graphs) == 1 else DiagnosticError(f"for {key!r}, {error.reason}", error.hint))
    if not matches:
        raise ConversionError(error.to_problem(origin) for error in errors)
    return matches


def _convert_entry(graph: Graph, entry: Any) -> Sample:
    if isinstance(entry, list | tuple) and len(entry) == len(graph.inputs):
        entry = dict(zip(graph.inputs, entry))
    if not isinstance(entry, Mapping):
        raise DiagnosticError(
            f"the sample must map {format_names(list(graph.inputs))} to arrays; got {type(entry).__name__}"
        )
    inputs, values = map_inputs_by_name(graph), {}
    for name, value in entry.items():
        if (node := inputs.get(strip_output_index(str(name)))) is None:
            raise DiagnosticError(f"the model has no input {name!r}", suggest_close_match(str(name), graph.inputs))
        values[node] = value
    sample = []
    for name, node in graph.inputs.items():
        assert isinstance(node.op, Input)
        if (value := values.get(node, node.op.default)) is None:
            raise DiagnosticError(f"the sample lacks the input {name!r}")
        sample.append(_validate_input_array(name, node, value))
    return sample


def _validate_input_array(name: str, node: Node, value: Any) -> HostArray:
    try:
        # Copy, because a generator may reuse one buffer.
        array = np.array(value, None if hasattr(value, "dtype") or node.dtype == STRING else node.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise DiagnosticError(f"input {name!r} is not an array of {get_dtype_name(node.dtype)}: {error}") from error
    if node.dtype == STRING and array.dtype.kind in "SUO":
        texts = [text.encode() if isinstance(text, str) else text for text in array.ravel().tolist()]
        array = np.array(texts, STRING).reshape(array.shape)
    elif array.dtype.kind == node.dtype.kind == "f" or (
        {array.dtype.kind, node.dtype.kind} <= {"i", "u"} and (array.astype(node.dtype) == array).all()
    ):
        array = array.astype(node.dtype, copy=False)
    if array.dtype != node.dtype:
        raise DiagnosticError(f"input {name!r} has the dtype {array.dtype}, and the model takes {node.type}")
    if node.type.ranked and not are_compatible(array.shape, node.shape):
        raise DiagnosticError(f"input {name!r} has the shape {list(array.shape)}, and the model takes {node.type}")
    if not array.size and 0 not in node.shape:
        raise DiagnosticError(f"input {name!r} is empty")
    if node.dtype in FLOATS and not np.isfinite(array).all():
        raise DiagnosticError(f"input {name!r} holds {'NaN' if np.isnan(array).any() else 'an infinity'}")
    return array
