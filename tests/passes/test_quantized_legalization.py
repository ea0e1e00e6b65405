"""Quantized nodes that the target cannot run fall back to float32. LiteRT's run of the source file is the oracle."""

from pathlib import Path

import numpy as np
import pytest

import batchconv
from batchconv import pipeline
from batchconv.readers.tflite import compute_min_runtime
from tests.readers.tflite.model_builder import TFLiteModelBuilder, assert_round_trip, generate_floats

INPUT_QUANTIZATION, OUTPUT_QUANTIZATION = (1 / 32, 5), (1 / 64, -110)
ALL_LEVELS = np.arange(-128, 128, dtype=np.int8)
HIGH_RANK_SHAPE = [2, 2, 2, 2, 2, 8]


def write_gelu(path, approximate=False):
    model = TFLiteModelBuilder()
    x, y = (
        model.add_input([256], "int8", INPUT_QUANTIZATION),
        model.add_tensor([256], "int8", OUTPUT_QUANTIZATION, "gelu"),
    )
    return model.save(path, model.add_operator("GELU", [x], y, "GeluOptions", version=2, approximate=approximate))


def parse_release(text):
    return tuple(map(int, text.split(".")[:2]))


@pytest.mark.parametrize("approximate", [False, True])
def test_int8_gelu_is_decomposed_for_an_old_runtime(tmp_path, approximate):
    source = write_gelu(tmp_path / "m.tflite", approximate)
    result, output = assert_round_trip(source, ALL_LEVELS, tolerance=1, target_runtime="2.8")
    assert "GELU" not in result.operators
    assert result.operators["DEQUANTIZE"] == result.operators["QUANTIZE"] == 1
    assert parse_release(compute_min_runtime(output)) <= (2, 8)
    assert result.verification.status == "verified"
    (warning,) = result.warnings
    assert "GELU falls back to float32" in warning and "--target-runtime 2.9" in warning


def test_a_legal_model_is_not_rewritten_again(tmp_path):
    source, dump_directory = write_gelu(tmp_path / "m.tflite"), tmp_path / "dumps"
    result, _ = assert_round_trip(source, ALL_LEVELS, target_runtime="2.9", dump_graphviz=dump_directory)
    assert (result.operators, result.warnings) == ({"GELU": 1}, [])
    assert sorted(path.name for path in dump_directory.iterdir()) == ["0_Read.dot", "1_Fuse.dot", "2_Lower.dot"]


def test_a_float_source_is_not_scanned(tmp_path, monkeypatch):
    monkeypatch.delattr("batchconv.passes.legalize.quantized.has_illegal_quantized_node")
    source = Path(pipeline.__file__).parents[1] / "examples/zoo/image_classifier.pb"
    assert "CONV_2D" in batchconv.convert(source, tmp_path / "out.tflite", verify=False).operators


def test_integers_only_rejects_the_fallback(tmp_path):
    source, output = write_gelu(tmp_path / "m.tflite"), tmp_path / "out.tflite"
    with pytest.raises(batchconv.ConversionError, match=r"'gelu': integers_only is set, but GELU .* runtime 2\.8"):
        batchconv.convert(source, output, target_runtime="2.8", integers_only=True)
    assert not output.exists()
    assert batchconv.convert(source, output, target_runtime="2.9", integers_only=True).operators == {"GELU": 1}


def test_integers_only_rejects_float_ops_in_a_quantized_source(tmp_path):
    model = TFLiteModelBuilder()
    x = model.add_operator(
        "RELU", [model.add_input([4], "int8", (0.1, 0))], model.add_tensor([4], "int8", (0.1, 0)), version=2
    )
    x = model.add_operator("DEQUANTIZE", [x], model.add_tensor([4]), version=2)
    source = model.save(tmp_path / "m.tflite", model.add_operator("SIN", [x], model.add_tensor([4], name="sine")))
    with pytest.raises(batchconv.ConversionError, match="'sine': integers_only is set, but SIN computes in floats"):
        batchconv.convert(source, tmp_path / "out.tflite", integers_only=True)


def test_fallback_follows_migration_to_int8(tmp_path):
    model = TFLiteModelBuilder()
    x, y = model.add_input([256], "uint8", (1 / 32, 133)), model.add_tensor([256], "uint8", (1 / 64, 18))
    source = model.save(tmp_path / "m.tflite", model.add_operator("GELU", [x], y, "GeluOptions", version=2))
    options = {"quantize": "int8", "target_runtime": "2.8"}
    result, _ = assert_round_trip(source, ALL_LEVELS.view(np.uint8), tolerance=1, **options)
    assert "GELU" not in result.operators
    assert result.verification.status == "verified"


def test_an_unquantized_result_is_not_requantized(tmp_path):
    model = TFLiteModelBuilder()
    operands = [model.add_input(shape, "int8", INPUT_QUANTIZATION) for shape in (HIGH_RANK_SHAPE, [8])]
    source = model.save(
        tmp_path / "m.tflite", model.add_operator("LESS", operands, model.add_tensor(HIGH_RANK_SHAPE, "bool"))
    )
    arrays = ALL_LEVELS.reshape(HIGH_RANK_SHAPE), ALL_LEVELS[::32].copy()
    result, _ = assert_round_trip(source, *arrays, tolerance=0, target_runtime="2.13")
    assert "QUANTIZE" not in result.operators


def test_every_result_of_a_multi_result_op_shares_one_fallback(tmp_path):
    model = TFLiteModelBuilder()
    x = model.add_input([256], "int16", (0.01, 0))
    results = [model.add_tensor([3], "int16", (0.01, 0)), model.add_tensor([3], "int32")]
    source = model.save(
        tmp_path / "m.tflite", *model.add_operator("TOPK_V2", [x, model.add_constant(3, "int32")], results, version=3)
    )
    values = np.random.default_rng(0).permutation(256).astype(np.int16)
    result, _ = assert_round_trip(source, values, tolerance=0, target_runtime="2.8")
    assert result.operators == {"DEQUANTIZE": 1, "TOPK_V2": 1, "QUANTIZE": 1}


def test_weights_that_the_target_cannot_dequantize_become_float32(tmp_path):
    model = TFLiteModelBuilder()
    weights = model.add_constant(ALL_LEVELS.reshape(2, 128), quant=(1, 0))
    quantization = model.graph.tensors[weights].quantization
    quantization.scale, quantization.zeroPoint = [0.5, 0.25], [0, 0]
    operands = [
        model.add_input([2, 128]),
        model.add_operator("DEQUANTIZE", [weights], model.add_tensor([2, 128]), version=5),
    ]
    source = model.save(
        tmp_path / "m.tflite", model.add_operator("ADD", operands, model.add_tensor([2, 128]), "AddOptions")
    )
    result, _ = assert_round_trip(source, generate_floats(2, 128), target_runtime="2.3")
    assert result.operators == {"ADD": 1}
    assert "DEQUANTIZE falls back to float32" in result.warnings[0]


def test_an_illegal_hybrid_op_is_rejected(tmp_path):
    model = TFLiteModelBuilder()
    operands = [model.add_input([1, 64]), model.add_constant(generate_floats(64, 64)), -1]
    source = model.save(
        tmp_path / "m.tflite", model.add_operator("FULLY_CONNECTED", operands, model.add_tensor([1, 64]))
    )
    batchconv.convert(source, tmp_path / "hybrid.tflite", quantize="dynamic", accuracy_guard=False)
    with pytest.raises(batchconv.ConversionError, match=r"FULLY_CONNECTED .* is not in runtime 2\.3"):
        batchconv.convert(tmp_path / "hybrid.tflite", tmp_path / "out.tflite", target_runtime="2.3")
