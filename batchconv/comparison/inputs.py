"""The user's inputs for a comparison, under the old file's names and as real values."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from batchconv.builder import Builder, Context
from batchconv.diagnostics import ConversionError
from batchconv.ir import Graph, Model, Node
from batchconv.ir.quantized_arrays import dequantize_array
from batchconv.ir.types import F32
from batchconv.options import Options
from batchconv.quantize.samples import Sample, load_samples
from batchconv.verify.input_generation import Feeds
from batchconv.verify.verifier import load_recordings


class UserInputs(NamedTuple):
    """The data of one signature."""

    recorded_feeds: Feeds | None
    recorded_outputs: Feeds
    calibration: Iterable[Feeds] | None  # read lazily, and only once


def load_user_inputs(model: Model, options: Options) -> dict[str, UserInputs]:
    """Return the `recorded` and `calibration` data by signature. Raises `ConversionError` if it does not fit."""
    recordings = _load_real_or_stored(model, partial(load_recordings, recorded=options.recorded))
    samples = _load_real_or_stored(model, partial(load_samples, context=Context(options)))
    inputs = {}
    for key, graph in model.signatures.items():
        arrays = recordings.get(key, {})
        inputs[key] = UserInputs(
            dequantize_arrays(arrays, graph.inputs) if arrays else None,
            dequantize_arrays(arrays, graph.outputs),
            _convert_samples(samples[key], graph) if samples[key] else None,
        )
    return inputs


def dequantize_arrays(arrays: Feeds, nodes: Mapping[str, Node]) -> Feeds:
    """Return the real values of those `arrays` that `nodes` names. An array of another dtype is already real."""
    return {
        name: np.asarray(dequantize_array(np, array, nodes[name].type)) if array.dtype == nodes[name].dtype else array
        for name, array in arrays.items()
        if name in nodes
    }


def _convert_samples(samples: Iterable[Sample], graph: Graph) -> Iterator[Feeds]:
    return (dequantize_arrays(dict(zip(graph.inputs, sample)), graph.inputs) for sample in samples)


def _load_real_or_stored[T](model: Model, load: Callable[[Model], T]) -> T:
    """The data for a quantized input holds either real values or the stored integers."""
    try:
        return load(model.map_signatures(_dequantize_input_types))
    except ConversionError:
        with suppress(ConversionError):
            if any(node.type.quant for graph in model.signatures.values() for node in graph.inputs.values()):
                return load(model)
        raise


def _dequantize_input_types(graph: Graph) -> Graph:
    builder = Builder()
    inputs = {
        name: builder.input(node.type._replace(dtype=F32, quant=None)) if node.type.quant else node
        for name, node in graph.inputs.items()
    }
    return replace(graph, inputs=inputs)
