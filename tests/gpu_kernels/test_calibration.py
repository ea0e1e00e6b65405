"""Calibration statistics are the same for single and batched samples, on NumPy and on a GPU."""

import numpy as np
import pytest

from batchconv.builder import Builder, Context
from batchconv.diagnostics import ConversionError
from batchconv.ir import Graph, Model, TensorType
from batchconv.ir.dims import create_symbolic_shape
from batchconv.ir.types import F32, I32, STRING
from batchconv.ops.convolution import AveragePool2D, Conv2D, DepthwiseConv2D, MaxPool2D
from batchconv.ops.elementwise import EQUAL, GREATER, RELU6, Gelu
from batchconv.ops.indexing import Where
from batchconv.ops.linear import BatchMatMul, FullyConnected, Softmax
from batchconv.ops.reduce import MEAN, REDUCE_MAX, TopK
from batchconv.ops.windows import Padding
from batchconv.options import Options
from batchconv.quantize import calibration, quantize
from gpu_kernels import Device, cuda

RANDOM = np.random.default_rng(0)


def build_mixed_op_graph():
    b = Builder()

    def create_weights(*shape):
        return b.const(RANDOM.normal(0, 0.3, shape[::-1]).astype(F32).T)

    image, tokens = b.input(TensorType(F32, (2, *create_symbolic_shape(1), 8, 3))), b.input(TensorType(I32, (5,)))
    x = b.pad(image, [(0, 0), (1, 2), (0, 1), (0, 0)])
    x = b.emit(Conv2D((2, 1), padding=Padding.SAME, activation=RELU6), x, create_weights(4, 3, 3, 3), create_weights(4))
    x = b.emit(DepthwiseConv2D(multiplier=2), x, create_weights(1, 2, 2, 8), create_weights(8))
    x = b.concat([b.emit(pool((2, 2), (1, 1), Padding.SAME), x) for pool in (MaxPool2D, AveragePool2D)], 3)
    x = b.transpose(b.reduce(MEAN, x, [1]), [1, 0, 2])
    embeddings = b.emit(Gelu(), b.gather(create_weights(10, 16), tokens))
    scores = b.emit(Softmax(), b.emit(BatchMatMul(transpose_y=True), x, embeddings))
    x = b.emit(
        FullyConnected(),
        b.mul(scores, b.reduce(REDUCE_MAX, embeddings, [0, -1])),
        create_weights(6, 10),
        create_weights(6),
    )
    probabilities = b.emit(Softmax(), b.reshape(x, [48]))
    # the length depends on the sample
    selected = b.gather_nd(probabilities, b.emit(Where(), b.binary(GREATER, probabilities, 1 / 48)))
    top_values = b.emit_results(TopK(), b.add(probabilities, b.cast(b.get_dim(image, 1), F32)), b.ints(3))[0]
    return Graph(
        {"image": image, "tokens": tokens}, {"chosen": b.mul(selected, 2.0), "best": b.narrow(top_values, 0, 1)}
    )


GRAPH = build_mixed_op_graph()
SAMPLES = [
    [RANDOM.normal(size=(2, height, 8, 3)).astype(F32), RANDOM.integers(10, size=5, dtype=I32)]
    for height in (6, 6, 6, 6, 9, 6, 6)
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and cuda.open_backend() is None:
        pytest.skip("needs a CUDA GPU")
    return Device(request.param)


def test_batched_samples_match_single_samples(device, monkeypatch):
    actual = calibration.calibrate(GRAPH, SAMPLES, device)
    monkeypatch.setattr(calibration, "_MAX_GROUP_SIZE", 1)
    expected = calibration.calibrate(GRAPH, SAMPLES, Device("cpu"))
    assert actual.tensors.keys() == expected.tensors.keys() and actual.patches.keys() == expected.patches.keys()
    assert actual.min_top_logits == pytest.approx(expected.min_top_logits, abs=1e-4)
    for node, statistics in expected.tensors.items():
        if node.op.name != "CAST":  # casts a dimension, which is computed once per batch
            np.testing.assert_allclose(actual.tensors[node].min_max, statistics.min_max, 1e-4, 1e-5, err_msg=repr(node))
            assert (actual.tensors[node].element_count, actual.tensors[node].observation_count) == (
                statistics.element_count,
                statistics.observation_count,
            )
    for create_weights, rows in expected.patches.items():
        np.testing.assert_allclose(actual.patches[create_weights].std(), rows.std(), 0.1)


def test_a_graph_with_strings_is_calibrated_by_numpy(device):
    b = Builder()
    word = b.input(TensorType(STRING, (2,)))
    is_known = b.cast(b.binary(EQUAL, word, b.const(np.array([b"a", b"b"], STRING))), F32)
    statistics = calibration.calibrate(
        Graph({"x": word}, {"y": is_known}), [[np.array([b"a", b"c"], STRING)]] * 2, device
    )
    assert statistics.tensors[is_known].min_max[0].tolist() == [[1, 0], [1, 0]]
    assert device.counts == {("calibration", "numpy"): 1}


@pytest.mark.parametrize("mode", ["int8", "int16x8", "uint8", "dynamic", "int4"])
def test_quantization_sqnr_matches_numpy(device, mode):
    b = Builder()
    x = image = b.input(TensorType(F32, (1, 12, 12, 16)))
    for op, shape in [(Conv2D(), (128, 3, 3, 16)), (DepthwiseConv2D(), (1, 3, 3, 128)), (FullyConnected(), (128, 128))]:
        x = b.emit(op, x, b.const(RANDOM.normal(size=shape), F32), b.const(RANDOM.normal(size=128), F32))
    model = Model({"main": Graph({"x": image}, {"y": x})})
    options = Options(quantize=mode, calibration={"x": RANDOM.normal(size=(40, 12, 12, 16)).astype(F32)})
    actual, expected = (
        quantize(model, Context(options, each_device))[1]["outputs"][0]["snr_db"]
        for each_device in (device, Device("cpu"))
    )
    assert actual == pytest.approx(expected, abs=0.5) and actual >= 20


def test_error_names_the_invalid_sample_of_a_batch(device):
    samples = [*SAMPLES[:2], [SAMPLES[2][0], np.full(5, 10, I32)], SAMPLES[3]]
    with pytest.raises(ConversionError, match=r"calibration sample '2'.*out of range"):
        calibration.calibrate(GRAPH, samples, device)
