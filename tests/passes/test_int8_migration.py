"""Migrating legacy uint8 files to int8. LiteRT's run of the source file is the oracle."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType
from flatbuffers import flexbuffers

import batchconv
from tests.readers.tflite.model_builder import (
    TFLiteModelBuilder,
    assert_round_trip,
    generate_uint8,
    parse_model,
    run_model,
)

IMAGE, PIXELS = generate_uint8(1, 6, 6, 8), (1 / 128, 128)
LAYERS = {
    "CONV_2D": ((4, 3, 3, 8), [1, 6, 6, 4], "Conv2DOptions", {"strideH": 1, "strideW": 1}),
    "DEPTHWISE_CONV_2D": (
        (1, 3, 3, 8),
        [1, 6, 6, 8],
        "DepthwiseConv2DOptions",
        {"strideH": 1, "strideW": 1, "depthMultiplier": 1},
    ),
    "FULLY_CONNECTED": ((5, 8), [36, 5], "FullyConnectedOptions", {}),
}


def write_layer(path, code, zero_point, output_scale):
    shape, result, table, options = LAYERS[code]
    s = TFLiteModelBuilder()
    weights = s.add_constant(generate_uint8(*shape, low=1, high=255), quant=(0.01, zero_point))
    bias = s.add_constant(np.arange(result[-1]) * 500, np.int32, quant=(0.01 / 128, 0))
    y = s.add_tensor(result, "uint8", (output_scale, 120))
    return s.save(
        path, s.add_operator(code, [s.add_input(IMAGE.shape, "uint8", PIXELS), weights, bias], y, table, **options)
    )


def list_internal_uint8_tensors(path):
    (graph,) = parse_model(path).subgraphs
    interface_indices = {*graph.inputs, *graph.outputs}
    return [
        t.name for i, t in enumerate(graph.tensors) if t.type == schema.TensorType.UINT8 and i not in interface_indices
    ]


@pytest.mark.parametrize("code", LAYERS)
@pytest.mark.parametrize("zero_point", [128, 90, 170])
def test_layers(tmp_path, code, zero_point):
    source = write_layer(tmp_path / "m.tflite", code, zero_point, 0.08)
    result, output = assert_round_trip(source, IMAGE, tolerance=1, quantize="int8")
    assert list_internal_uint8_tensors(output) == []
    assert result.operators == {"QUANTIZE": 2, code: 1}
    assert result.verification.status == "verified"
    delegated = run_model(output, IMAGE, resolver=OpResolverType.AUTO)[0]
    np.testing.assert_allclose(delegated.astype(int), run_model(source, IMAGE)[0], atol=2)


@pytest.mark.parametrize("code", ["CONV_2D", "FULLY_CONNECTED"])
def test_weights_with_significant_rounding_error_stay_exact(tmp_path, code):
    source, small_input = (
        write_layer(tmp_path / "m.tflite", code, 90, 0.001),
        generate_uint8(1, 6, 6, 8, low=124, high=132),
    )
    assert "CONCATENATION" in assert_round_trip(source, small_input, tolerance=1, quantize="int8")[0].operators
    plain = batchconv.convert(source, tmp_path / "plain.tflite", quantize="int8", accuracy_guard=False)
    assert "CONCATENATION" not in plain.operators


def test_activations(tmp_path):
    s = TFLiteModelBuilder()
    x = s.add_input(IMAGE.shape, "uint8", PIXELS)
    total = s.add_operator(
        "ADD", [x, s.add_constant(generate_uint8(8), quant=(0.01, 7))], s.add_tensor(IMAGE.shape, "uint8", (0.02, 60))
    )
    sigmoid = s.add_operator("LOGISTIC", [total], s.add_tensor(IMAGE.shape, "uint8", (1 / 256, 0)))
    joined = s.add_tensor([1, 6, 6, 16], "uint8", (0.02, 60))
    s.add_operator("CONCATENATION", [total, sigmoid], joined, "ConcatenationOptions", axis=3)
    padded = s.add_operator(
        "PAD",
        [joined, s.add_constant([[0, 0], [1, 1], [0, 0], [0, 0]], np.int32)],
        s.add_tensor([1, 8, 6, 16], "uint8", (0.02, 60)),
    )
    _, output = assert_round_trip(s.save(tmp_path / "m.tflite", padded, sigmoid), IMAGE, tolerance=1, quantize="int8")
    assert list_internal_uint8_tensors(output) == []


def test_an_op_that_reads_the_stored_integers_stays_in_uint8(tmp_path):
    s = TFLiteModelBuilder()
    y = s.add_operator("RELU6", [s.add_input(IMAGE.shape, "uint8", PIXELS)], s.add_tensor(IMAGE.shape, "uint8", PIXELS))
    source = s.save(tmp_path / "m.tflite", s.add_operator("CAST", [y], s.add_tensor(IMAGE.shape)))
    assert "CAST stays in uint8" in assert_round_trip(source, IMAGE, tolerance=0, quantize="int8")[0].warnings[0]


def test_detection(tmp_path):
    s, box = TFLiteModelBuilder(), (1 / 64, 128)
    boxes = s.add_operator("RELU6", [s.add_input([1, 6, 4], "uint8", box)], s.add_tensor([1, 6, 4], "uint8", box))
    scores = s.add_operator(
        "LOGISTIC", [s.add_input([1, 6, 3], "uint8", box)], s.add_tensor([1, 6, 3], "uint8", (1 / 256, 0))
    )
    options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2}
    options |= {"nms_score_threshold": 0.0, "nms_iou_threshold": 0.9}
    options |= dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), 10.0)
    anchors, results = (
        s.add_constant(generate_uint8(6, 4, low=20), quant=(1 / 255, 0)),
        [s.add_tensor([]) for _ in range(4)],
    )
    s.add_operator(
        "TFLite_Detection_PostProcess", [boxes, scores, anchors], results, custom=bytes(flexbuffers.Dumps(options))
    )
    source = s.save(tmp_path / "m.tflite", *results)
    _, output = assert_round_trip(source, generate_uint8(1, 6, 4), generate_uint8(1, 6, 3), quantize="int8")
    assert list_internal_uint8_tensors(output) == []


def test_requested_interface_types(tmp_path):
    source, output = write_layer(tmp_path / "m.tflite", "CONV_2D", 128, 0.08), tmp_path / "out.tflite"
    result = batchconv.convert(source, output, quantize="int8", input_type="int8", output_type="float32")
    assert result.operators == {"CONV_2D": 1, "DEQUANTIZE": 1}
    (actual,) = run_model(output, (IMAGE ^ 0x80).view(np.int8))
    np.testing.assert_allclose(actual, (run_model(source, IMAGE)[0] - 120.0) * 0.08, atol=0.081)


def test_migrating_twice_changes_nothing(tmp_path):
    first, output = assert_round_trip(
        write_layer(tmp_path / "m.tflite", "CONV_2D", 90, 0.08), IMAGE, tolerance=1, quantize="int8"
    )
    assert assert_round_trip(output, IMAGE, tolerance=0, quantize="int8")[0].operators == first.operators


@pytest.mark.parametrize("options", [{"quantize": "float16"}, {"quantize": "int8", "keep_float": ["t3"]}])
def test_options_that_need_a_float_model_are_rejected(tmp_path, options):
    with pytest.raises(batchconv.ConversionError, match="quantized already"):
        batchconv.convert(write_layer(tmp_path / "m.tflite", "CONV_2D", 128, 0.08), tmp_path / "out.tflite", **options)
