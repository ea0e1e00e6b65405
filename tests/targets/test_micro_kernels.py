"""Each kernel that the TFLite Micro table allows runs in that runtime, and agrees with LiteRT's."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from batchconv.builder import Builder
from batchconv.diagnostics import DiagnosticError
from batchconv.ir import QuantizationParameters, TensorType
from batchconv.ir.types import F32, I8, U16
from batchconv.ops import concatenation, elementwise, linear, reduce, sequence, shape, slicing
from batchconv.ops.quantization import DEQUANTIZE
from batchconv.targets import LITERT
from batchconv.targets.micro import MICRO
from benchmarks.old_kernels import iterate_nodes, write_model


def iterate_examples_of_rank(b, rank):
    """Yield each op whose kernel depends on the rank, with operands that broadcast along alternate axes."""
    x, y = (b.input(TensorType(F32, dims[:rank])) for dims in ((2,) * 8, (2, 1) * 4))
    zeros, ones, twos = (b.ints([value] * rank) for value in range(3))
    for op in vars(elementwise).values():
        if isinstance(op, elementwise.Unary | elementwise.Binary):
            operands = [x] if isinstance(op, elementwise.Unary) else [x, y]
            yield op, [b.input(TensorType(np.dtype(bool), v.shape)) if "LOGICAL" in op.name else v for v in operands]
    for op in (linear.Softmax(), linear.LogSoftmax(), linear.L2Normalization(), slicing.Unpack(2, 1)):
        yield op, [x]
    for op in (reduce.SUM, reduce.MEAN, reduce.REDUCE_MAX, sequence.Reverse()):
        yield op, [x, b.ints(range(1, rank))]
    for op in (reduce.ArgMax(np.dtype("int32")), sequence.Cumsum()):
        yield op, [x, b.ints(1)]
    for op in (concatenation.Pad(), concatenation.MirrorPad()):
        yield op, [x, b.const(np.ones((rank, 2), "int32"))]
    yield concatenation.Concat(1), [x, x]
    yield elementwise.Select(), [b.input(TensorType(np.dtype(bool), y.shape)), x, y]
    yield linear.BatchMatMul(), [x, x]
    yield shape.BroadcastTo(), [y, twos]
    yield shape.Transpose(), [x, b.ints(range(rank)[::-1])]
    yield slicing.Gather(1), [x, b.ints([1, 0])]
    yield slicing.Slice(), [x, ones, ones]
    yield slicing.Split(2), [b.ints(1), x]
    yield slicing.StridedSlice(), [x, zeros, twos, twos]


def list_legal_nodes():
    b, nodes = Builder(), dict(iterate_nodes())
    for rank in (4, 5, 6, 7):
        for op, operands in iterate_examples_of_rank(b, rank):
            if op not in (elementwise.BITWISE_XOR, elementwise.RIGHT_SHIFT):
                nodes[f"{op.name}-rank-{rank}"] = b.create_node(op, operands, op.infer(*operands))
    # The runtime's Python binding cannot set a uint16 input.
    legal_nodes = {label: node for label, node in nodes.items() if MICRO.is_legal(node) and node.inputs[0].dtype != U16}
    return [pytest.param(node, id=label) for label, node in legal_nodes.items()]


@pytest.mark.parametrize("node", list_legal_nodes())
def test_legal_node_agrees_with_litert(node, tmp_path):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    assert LITERT.is_legal(node)
    write_model(node, path := tmp_path / "model.tflite")
    rng, feeds = np.random.default_rng(0), {}
    for index, x in enumerate(node.inputs):
        if not x.is_constant:
            values = rng.integers(1, 6, x.shape) * (500 if x.type.quant and x.dtype.itemsize == 2 else 1)
            feeds[f"x{index}"] = np.asarray(values % 2 if x.dtype.kind == "b" else values).astype(x.dtype)
    micro = runtime.Interpreter.from_file(str(path), arena_size=1 << 20)
    for position, array in enumerate(feeds.values()):
        micro.set_input(array, position)
    micro.invoke()
    litert = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    for position, (_, expected) in enumerate(sorted(litert.get_signature_runner()(**feeds).items())):
        actual = micro.get_output(position).reshape(expected.shape)
        step_count = 3**expected.dtype.itemsize if node.type.quant else 0
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=1e-4, atol=step_count)


def test_every_op_has_a_row():
    assert MICRO.kernels.keys() == LITERT.kernels.keys()


def test_per_channel_dequantize_is_illegal():
    b = Builder()
    weights = b.const(np.ones((2, 3), I8), quant=QuantizationParameters((1.0, 2.0), (0, 0)))
    with pytest.raises(DiagnosticError, match="DEQUANTIZE takes no per-channel scales"):
        MICRO.check_node(b.create_node(DEQUANTIZE, [weights], TensorType(F32, (2, 3))))
