"""Check the release tables against real old runtimes, one operator and dtype at a time.

    python3.9 -m venv OLD && OLD/bin/pip install 'tflite-runtime==2.13.*' 'numpy<2'
    python benchmarks/old_kernels.py OLD/bin/python [OTHER/bin/python ...]

For each kernel that the tables allow in a runtime's release, a one-operator file runs in that runtime and is compared
with the current LiteRT. The exit status is 1 if any file is rejected there, or gives other outputs.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

QUANTIZED_TOLERANCE = 2  # in quantization steps
FLOAT_TOLERANCE = 1e-4


def iterate_examples(b, create_input):
    """Yield each op with operands for it. `create_input(*shape)` returns an input of the dtype under test."""
    from batchconv.ir.types import BOOL, F32, I32, I64
    from batchconv.ops import (
        blocks,
        concatenation,
        elementwise,
        indexing,
        linear,
        reduce,
        resize,
        sequence,
        shape,
        slicing,
    )
    from batchconv.ops.convolution import AveragePool2D, MaxPool2D
    from batchconv.ops.segments import SEGMENT_MAX, SEGMENT_MIN, SEGMENT_PROD, SEGMENT_SUM, Bucketize
    from batchconv.ops.windows import Padding
    from batchconv.targets import LITERT

    x, y, image, scalar = create_input(2, 4), create_input(2, 4), create_input(4, 2, 2, 4), create_input()
    zero, one, pairs = b.ints(0), b.ints(1), b.const([[1, 0], [0, 1]], I32)
    for op in vars(elementwise).values():
        if isinstance(op, elementwise.Unary):
            yield op, [x]
        elif isinstance(op, elementwise.Binary):
            yield op, [x, y]
    for op in (elementwise.Gelu(), elementwise.LeakyRelu(0.5), linear.Softmax(), linear.LogSoftmax()):
        yield op, [x]
    for op in (linear.L2Normalization(), shape.ShapeOf(), slicing.Unpack(2, 0), indexing.Where(), Bucketize((2.0,))):
        yield op, [x]
    for op in (concatenation.Concat(0), concatenation.Pack(2, 0), linear.BatchMatMul(transpose_y=True)):
        yield op, [x, y]
    for op in (blocks.SpaceToDepth(2), blocks.DepthToSpace(2)):
        yield op, [image]
    for pool in (AveragePool2D, MaxPool2D):
        yield pool((2, 2), (1, 1), Padding.VALID), [image]
    for op in (resize.ResizeBilinear(), resize.ResizeNearestNeighbor()):
        yield op, [image, b.ints([4, 4])]
    for op in (blocks.SpaceToBatch(), blocks.BatchToSpace()):
        yield op, [image, b.ints([2, 2]), b.const(np.zeros((2, 2)), I32)]
    for op in (*(op for op in vars(reduce).values() if isinstance(op, reduce.Reduce)), sequence.Reverse()):
        yield op, [x, b.ints([1])]
    for op in (reduce.ArgMax(), reduce.ArgMin(), reduce.TopK(), sequence.Cumsum(), shape.ExpandDims()):
        yield op, [x, one]
    for op in (concatenation.Pad(), concatenation.MirrorPad(), indexing.GatherNd(), slicing.Gather()):
        yield op, [x, pairs]
    for op in (SEGMENT_SUM, SEGMENT_PROD, SEGMENT_MAX, SEGMENT_MIN):
        yield op, [x, b.ints([0, 0]), one]
    for dtype in LITERT.get_dtypes(elementwise.Cast):
        if x.dtype == F32 or dtype == F32:
            yield elementwise.Cast(dtype), [x]
    yield slicing.Gather(), [x, b.const([1, 0], I64)]
    yield elementwise.Select(), [b.const([True, False, True, False], BOOL), x, y]
    yield concatenation.PadWith(), [x, pairs, scalar]
    yield concatenation.Tile(), [x, b.ints([2, 1])]
    yield concatenation.OneHot(), [b.ints([0, 2]), b.ints(3), scalar, create_input()]
    yield indexing.ScatterNd(), [b.const([[2], [0]], I32), x, b.ints([3, 4])]
    yield indexing.SparseToDense(), [pairs, b.ints([2, 2]), create_input(2), scalar]
    yield indexing.Unique(), [create_input(8)]
    yield indexing.DynamicUpdateSlice(), [x, create_input(1, 4), b.ints([1, 0])]
    yield sequence.ReverseSequence(1), [x, b.ints([2, 3])]
    yield shape.Reshape(), [x, b.ints([8])]
    yield shape.Squeeze((0,)), [create_input(1, 4)]
    yield shape.Transpose(), [x, b.ints([1, 0])]
    yield shape.BroadcastTo(), [x, b.ints([2, 2, 4])]
    yield shape.Fill(), [b.ints([3]), scalar]
    yield slicing.Slice(), [x, b.ints([0, 1]), b.ints([2, 2])]
    yield slicing.StridedSlice(), [x, b.ints([0, 0]), b.ints([2, 4]), b.ints([1, 2])]
    yield slicing.Split(2), [zero, x]
    yield slicing.SplitV(2), [x, b.ints([1, 3]), one]


def iterate_nodes():
    """Yield a label and a node for each example, in each dtype that the current LiteRT has a kernel for."""
    from batchconv.builder import Builder
    from batchconv.diagnostics import DiagnosticError
    from batchconv.ir import QuantizationParameters, TensorType
    from batchconv.ir.types import BOOL, C64, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64
    from batchconv.quantize.constraints import get_fixed_output_quantization
    from batchconv.targets import LITERT
    from batchconv.targets.stubs import make_quantized_type

    b = Builder()
    plain = [(dtype, False) for dtype in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, C64)]
    for dtype, is_quantized in (*plain, (I8, True), (U8, True), (I16, True)):
        quant = QuantizationParameters((1 / 2048 if dtype == I16 else 1 / 16,), (0,))

        def create_input(*shape, dtype=F32 if is_quantized else dtype):
            return b.input(TensorType(dtype, shape))

        for index, (op, operands) in enumerate(iterate_examples(b, create_input)):
            try:
                result_type = op.infer(*operands)
            except DiagnosticError:
                continue
            if is_quantized:
                operands = [
                    x if x.is_constant else b.input(make_quantized_type(x.type, dtype, quant)) for x in operands
                ]
                result_type = make_quantized_type(result_type, dtype, get_fixed_output_quantization(op, dtype) or quant)
            if LITERT.is_legal(node := b.create_node(op, operands, result_type)):
                yield f"{op.name}-{'quantized-' * is_quantized}{dtype}-{index}", node


def write_model(node, path):
    from batchconv.ir import GetResult, Graph, Model, Node
    from batchconv.writers.tflite import write_tflite
    from gpu_kernels import Device

    results = [Node(GetResult(index), (node,), type, node.origin) for index, type in enumerate(node.type.results)] or [
        node
    ]
    inputs = {f"x{index}": x for index, x in enumerate(node.inputs) if not x.is_constant}
    graph = Graph(inputs, {f"y{index}": y for index, y in enumerate(results)})
    write_tflite(Model({"main": graph}), path, Device("cpu"))


def run_model(module, path):
    """Return the outputs for fixed small positive inputs, and the tolerance of each."""
    resolver = module.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = module.Interpreter(model_path=str(path), experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    for offset, details in enumerate(interpreter.get_input_details()):
        values = (np.arange(np.prod(details["shape"])) * 3 + offset) % 5 + 1
        values = values % 2 if details["dtype"] == np.bool_ else values
        interpreter.set_tensor(details["index"], values.reshape(details["shape"]).astype(details["dtype"]))
    interpreter.invoke()
    return [
        (interpreter.get_tensor(details["index"]), QUANTIZED_TOLERANCE if details["quantization"][0] else 0)
        for details in interpreter.get_output_details()
    ]


def check_file(path):
    from tflite_runtime import interpreter

    with np.load(path.with_suffix(".npz")) as arrays:
        for (actual, tolerance), name in zip(run_model(interpreter, path), arrays.files):
            np.testing.assert_allclose(actual.astype(complex), arrays[name].astype(complex), FLOAT_TOLERANCE, tolerance)


def check_files(paths):
    """Run under the old Python. Each file runs in a forked process, because a runtime can abort on it."""
    import tflite_runtime.interpreter  # noqa: F401 (imported once, before the forks)

    for path in map(Path, paths):
        if (process_id := os.fork()) == 0:
            try:
                check_file(path)
            except Exception as error:
                print(f"{path.stem}: {' '.join(str(error).split())[:160]}", flush=True)
            os._exit(0)
        if status := os.waitpid(process_id, 0)[1]:
            print(f"{path.stem}: wait status {status}", flush=True)


def main(pythons):
    from ai_edge_litert import interpreter

    from batchconv.targets.litert import LITERT, restrict_to_release

    failure_count, nodes = 0, {}
    with tempfile.TemporaryDirectory() as directory:
        for label, node in iterate_nodes():
            write_model(node, path := Path(directory, f"{label}.tflite"))
            try:
                np.savez(path.with_suffix(".npz"), *(array for array, _ in run_model(interpreter, path)))
                nodes[path] = node
            except (RuntimeError, ValueError) as error:
                print(f"current LiteRT: {label}: {' '.join(str(error).split())[:160]}")
        for python in pythons:
            query = [python, "-c", "import tflite_runtime; print(tflite_runtime.__version__)"]
            release = subprocess.check_output(query, text=True).strip()
            # The Python bindings of these releases cannot set a uint16 input.
            paths = [
                path
                for path, node in nodes.items()
                if restrict_to_release(LITERT, release).is_legal(node) and "-uint16-" not in path.name
            ]
            command = [python, __file__, "--check", *paths]
            failures = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
            print(f"tflite-runtime {release}: {len(failures)} of {len(paths)} kernels fail", *failures, sep="\n  ")
            failure_count += len(failures)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(check_files(sys.argv[2:]) if sys.argv[1:2] == ["--check"] else main(sys.argv[1:]))
