"""Helpers that measure the SQNR of quantized files against TensorFlow's float results."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import batchconv
from tests.oracle import RESOLVERS, floats


def compute_snr_db(actual, expected):
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return 10 * np.log10(np.square(expected).sum() / (np.square(actual - expected).sum() + 1e-30))


def create_weights(*shape, seed=0):
    """Return weights of `shape` that approximately preserve the magnitude of the layer's input."""
    return floats(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[:-1])))


@dataclass
class QuantizedFile:
    result: batchconv.Result
    path: Path
    compute: object

    @property
    def report(self):
        return self.result.quantization

    def run(self, *arrays, resolver=RESOLVERS[0]):
        """Run the file on real-valued `arrays` and return real-valued outputs, whatever its interface dtypes."""
        runner = Interpreter(model_path=str(self.path), experimental_op_resolver_type=resolver).get_signature_runner()
        feeds, results = {}, []
        for index, x in enumerate(arrays):
            detail = runner.get_input_details()[f"x{index}"]
            scale, zero_point = detail["quantization"]
            if scale:
                limits = np.iinfo(detail["dtype"])
                x = np.clip(np.rint(x / scale) + zero_point, limits.min, limits.max).astype(detail["dtype"])
            feeds[f"x{index}"] = x
        for name, y in sorted(runner(**feeds).items(), key=lambda item: int(item[0][1:])):
            scale, zero_point = runner.get_output_details()[name]["quantization"]
            results.append((y.astype(np.float32) - zero_point) * scale if scale else y)
        return results

    def measure_snr_db(self, *arrays):
        """Return each output's SQNR: the minimum over XNNPACK and the built-in kernels."""
        expected_outputs = self.compute(*arrays)
        runs = [self.run(*arrays, resolver=resolver) for resolver in RESOLVERS]
        return [
            min(compute_snr_db(run[index], expected) for run in runs) for index, expected in enumerate(expected_outputs)
        ]

    def get_operator_tensors(self, code):
        """Return the input and output tensors of each operator with the builtin `code`."""
        model = schema.ModelT.InitFromPackedBuf(self.path.read_bytes())
        return [
            [graph.tensors[index] for index in (*op.inputs, *op.outputs)]
            for graph in model.subgraphs
            for op in graph.operators
            if model.operatorCodes[op.opcodeIndex].builtinCode == getattr(schema.BuiltinOperator, code)
        ]


class Source:
    """A TensorFlow function that is exported once and can be quantized repeatedly."""

    def __init__(self, check, function, *arrays, **export):
        self.path, self.names, self.compute = check.export(function, arrays, **export)

    def quantize(self, mode, **options):
        output = self.path.with_suffix(".tflite")
        result = batchconv.convert(self.path, output, quantize=mode, **self.names, **options)
        return QuantizedFile(result, output, self.compute)


def create_samples(*shapes, count=16, **bounds):
    return [
        {
            f"x{index}": floats(*shape, seed=100 + 10 * sample_index + index, **bounds)
            for index, shape in enumerate(shapes)
        }
        for sample_index in range(count)
    ]
