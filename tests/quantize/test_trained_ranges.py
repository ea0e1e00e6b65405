"""Integer files from quantization-aware graphs, with no calibration data."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.schema_py_generated import TensorType

import batchconv
from tests.oracle import floats
from tests.quantize.quantized import Source, create_weights

Q = tf.quantization
X = floats(1, 6, 6, 4)


def apply_fake_quant(x, low, high, **more):
    return Q.fake_quant_with_min_max_vars(x, low, high, **more)


def apply_qat_network(x, bits=8):
    x = tf.nn.conv2d(
        apply_fake_quant(x, -2.0, 2.0),
        apply_fake_quant(create_weights(3, 3, 4, 8), -0.5, 0.5, narrow_range=True),
        1,
        "SAME",
    )
    x = apply_fake_quant(tf.nn.relu6(x + floats(8)), 0.0, 4.0, num_bits=bits)
    x = tf.reshape(tf.nn.max_pool2d(x, 2, 2, "VALID"), [1, 72])
    return apply_fake_quant(x @ apply_fake_quant(create_weights(72, 10), -0.25, 0.25, narrow_range=True), -8.0, 7.0)


def get_quantization_parameters(tensor):
    return pytest.approx(list(tensor.quantization.scale)), list(tensor.quantization.zeroPoint)


@pytest.mark.parametrize(("mode", "shift"), [("uint8", 128), ("int8", 0)])
@pytest.mark.parametrize("bits", [8, 4])
def test_the_file_has_the_qat_parameters(check, mode, shift, bits):
    source = Source(check, lambda x: apply_qat_network(x, bits), X)
    file = source.quantize(mode, input_type=mode, output_type=mode, integers_only=True, per_channel=False)
    (_, kernel, bias, result), (_, matrix, *_) = file.get_operator_tensors("CONV_2D") + file.get_operator_tensors(
        "FULLY_CONNECTED"
    )
    assert get_quantization_parameters(kernel) == ([1 / 254], [shift])
    assert get_quantization_parameters(matrix) == ([0.5 / 254], [shift])
    assert get_quantization_parameters(result) == ([4 / (2**bits - 1)], [shift - 128])
    assert bias.type == TensorType.INT32
    assert not {"QUANTIZE", "DEQUANTIZE", "FAKE_QUANT"} & file.result.operators.keys()
    np.testing.assert_allclose(file.run(X)[0], file.compute(X)[0], atol=1.01 * 15 / 255)


@pytest.mark.parametrize("mode", ["int16x8", "dynamic", "float16", "int4"])
def test_other_modes_keep_the_trained_rounding(check, mode):
    def apply_model(x):
        return apply_fake_quant(apply_qat_network(x, bits=3), -5.0, 5.0, narrow_range=True)

    assert Source(check, apply_model, X).quantize(mode).measure_snr_db(X)[0] > 30


def test_per_channel_qat_parameters_propagate_through_folds_and_batch_norm(check):
    peaks, gains = np.float32([0.4, 0.5, 0.6, 0.7, 0.8]), np.float32([1, -2, 0.5, 3, 1])

    def apply_model(x):
        kernel = Q.fake_quant_with_min_max_vars_per_channel(
            create_weights(3, 3, 4, 5), -peaks, peaks, narrow_range=True
        )
        x = Q.quantize_and_dequantize_v2(x, -2.0, 2.0, range_given=True)
        return apply_fake_quant(tf.nn.conv2d(x, kernel, 1, "SAME") * gains + 1, -9.0, 9.0)

    file = Source(check, apply_model, X).quantize("int8")
    assert get_quantization_parameters(file.get_operator_tensors("CONV_2D")[0][1]) == (
        list(peaks * abs(gains) / 127),
        [0] * 5,
    )
    assert file.result.operators == {"QUANTIZE": 1, "CONV_2D": 1, "DEQUANTIZE": 1}
    assert file.measure_snr_db(X)[0] > 45


def apply_partial_qat_network(x):
    hidden = tf.nn.conv2d(x, create_weights(1, 1, 4, 4), 1, "SAME", name="bare")
    return apply_fake_quant(
        tf.nn.conv2d(hidden, create_weights(1, 1, 4, 4, seed=1), 1, "SAME", name="reader"), -6.0, 6.0
    )


def test_check_is_ready_for_quantization(check):
    with pytest.raises(batchconv.ConversionError) as failure:
        Source(check, apply_partial_qat_network, X).quantize("uint8")
    assert {problem.origin.name for problem in failure.value.problems} == {"x0", "bare"}
    for fragment in ("CONV_2D that gives 'reader'", "floats", "calibration", "fake quantization", "default_range"):
        assert fragment in str(failure.value)


@pytest.mark.parametrize(("input_type", "mean"), [("uint8", 100), ("int8", -28), ("float32", 100)])
def test_input_stats_and_default_range(check, input_type, mean):
    source = Source(check, apply_partial_qat_network, X)
    file = source.quantize("uint8", input_type=input_type, input_stats={"x0:0": (mean, 40)}, default_range=(-6, 6))
    assert get_quantization_parameters(file.get_operator_tensors("CONV_2D")[0][0]) == ([1 / 40], [100])
    assert file.report["default_ranges"] == ["bare"]
    assert any("'bare'" in warning for warning in file.result.warnings)
    assert file.measure_snr_db(X)[0] > 30


def test_a_float_model_can_take_integers(check):
    file = Source(check, tf.sin, X).quantize(None, input_type="uint8", input_stats={"x0": (128, 60)})
    assert file.result.signatures["serving_default"].inputs[0].dtype == "uint8"
    assert file.measure_snr_db(X)[0] > 40
