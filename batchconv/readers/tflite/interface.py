"""Reads only the inputs and outputs of a file, which works even if its operators are unsupported."""

import os

from batchconv.builder import Builder
from batchconv.ir import Graph, Model
from batchconv.readers.tflite.file import File
from batchconv.readers.tflite.tensors import read_tensor_type


def read_interface(path: str | os.PathLike[str]) -> Model:
    """Return a model with the signatures of `path` and no ops: each output is an input node of the output's type."""
    file, b, signatures = File(path), Builder(), {}
    for key, entry in file.entries.items():
        tensors, sides = file.subgraphs[entry.subgraph].tensors, (entry.inputs, entry.outputs)
        inputs, outputs = (
            {n: b.input(read_tensor_type(file, tensors, tensors[i])) for n, i in s.items()} for s in sides
        )
        input_names, output_names = ({name: tensors[i].name for name, i in side.items()} for side in sides)
        signatures[key] = Graph(inputs, outputs, input_tensor_names=input_names, output_tensor_names=output_names)
    return Model(signatures)
