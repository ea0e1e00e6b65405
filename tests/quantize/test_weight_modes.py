"""float16, dynamic and int4."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.schema_py_generated import TensorType

import batchconv
from tests.oracle import floats, integers
from tests.quantize.quantized import Source, create_samples, create_weights

X = floats(1, 8, 8, 16)


def apply_network(x):
    with tf.name_scope("first"):
        x = tf.nn.relu(
            tf.nn.conv2d(x, create_weights(3, 3, 16, 128), 2, "SAME", name="conv") * floats(128) + floats(128)
        )
    x = tf.nn.depthwise_conv2d(x, create_weights(3, 3, 128, 1) * 10, [1] * 4, "SAME")
    x = tf.nn.conv2d_transpose(x, create_weights(2, 2, 8, 128), [1, 8, 8, 8], 2)
    return tf.matmul(tf.reshape(x, [1, 512]), create_weights(512, 300), name="last")


@pytest.mark.parametrize(
    ("mode", "options", "min_snr_db", "max_size_ratio"),
    [
        ("float16", {}, 60, 0.52),
        ("dynamic", {}, 36, 0.28),
        ("dynamic", {"per_channel": False}, 33, 0.27),
        ("int4", {}, 20, 0.18),
        ("int4", {"block_size": 128}, 20, 0.17),
    ],
)
def test_size_and_accuracy(check, mode, options, min_snr_db, max_size_ratio):
    source = Source(check, apply_network, X)
    float_bytes = source.quantize(None, verify=False).result.bytes
    file = source.quantize(mode, **options)
    assert file.measure_snr_db(X)[0] > min_snr_db
    assert file.result.bytes < float_bytes * max_size_ratio
    measured_on = [output["measured_on"] for output in file.report["outputs"]]
    assert measured_on == ([] if mode == "float16" else ["generated inputs"])


@pytest.mark.parametrize("mode", ["float16", "dynamic", "int4"])
def test_tables_batched_and_odd_weights(check, mode):
    table, stack, odd, volume = (
        floats(200, 16),
        create_weights(2, 16, 40),
        create_weights(33, 40),
        create_weights(2, 2, 2, 4, 40),
    )

    def apply_model(ids, x, y):
        conv = tf.nn.conv3d(tf.reshape(x, [1, 2, 2, 6, 4]), volume, [1] * 5, "SAME")
        return [tf.gather(table, ids), x @ stack, y @ odd, conv]

    arrays = integers(2, 5, high=200), floats(2, 3, 16), floats(3, 33)
    assert min(Source(check, apply_model, *arrays).quantize(mode).measure_snr_db(*arrays)) > 38


def test_weights_beyond_float16_are_kept(check):
    file = Source(
        check, lambda x: [x @ (create_weights(32, 32) * 1e7), x @ (create_weights(32, 32) * 1e-8)], floats(2, 32)
    )
    file = file.quantize("float16")
    assert min(file.measure_snr_db(floats(2, 32))) > 100
    assert len(file.report["float_layers"]) == 2


@pytest.mark.parametrize("name", ["first", "first/Relu", "first/conv", "fir*"])
@pytest.mark.parametrize("mode", ["dynamic", "int8"])
def test_keep_float(check, mode, name):
    file = Source(check, apply_network, X).quantize(
        mode, keep_float=[name], calibration=create_samples(X.shape, count=4)
    )
    assert [tensor.type for tensor in file.get_operator_tensors("CONV_2D")[0]] == [TensorType.FLOAT32] * 4
    assert file.get_operator_tensors("FULLY_CONNECTED")[0][1].type == TensorType.INT8


def test_the_guard_gives_int4_layers_eight_bits(check):
    source = Source(check, apply_network, X)
    file = source.quantize("int4", calibration=create_samples(X.shape, count=4), accuracy_floor=30)
    assert [layer["name"] for layer in file.report["guarded_layers"]] == ["last"]
    assert file.measure_snr_db(X)[0] > 30


def test_guard_measures_rounding_inside_hybrid_kernels(check):
    sizes = np.float32([1000] + [1] * 63)
    source = Source(check, lambda x: x @ (create_weights(64, 64) * (sizes == 1)[:, None]), floats(2, 64))
    file = source.quantize("dynamic", calibration=[[floats(2, 64, seed=seed) * sizes] for seed in range(1, 5)])
    assert file.report["outputs"][0]["unguarded_snr_db"] < 10
    assert file.measure_snr_db(floats(2, 64) * sizes)[0] > 40
    assert file.result.bytes < 64 * 64 * 2


@pytest.mark.parametrize("output_count", [1, 2, 3, 4, 5, 7])
def test_int4_dense_layer_with_few_outputs_runs(check, output_count):
    x = floats(16, 1024)
    file = Source(check, lambda x: x @ create_weights(1024, output_count), x).quantize("int4", accuracy_guard=False)
    assert file.measure_snr_db(x)[0] > 15
    assert file.get_operator_tensors("FULLY_CONNECTED")[0][1].type == (
        TensorType.INT8 if output_count < 4 else TensorType.INT4
    )


def create_outlier_kernel():
    """Return a kernel whose row 0 sets every scale, so that the other rows round to 0."""
    kernel = create_weights(64, 64)
    kernel[0] = 300
    return kernel


@pytest.mark.parametrize("mode", ["dynamic", "int4"])
def test_guard_uses_generated_inputs_without_calibration(check, mode):
    x, mask = floats(8, 64), np.float32([0] + [1] * 63)
    source = Source(check, lambda x: tf.tanh(x * mask) @ create_outlier_kernel(), x)
    assert source.quantize(mode, accuracy_guard=False).measure_snr_db(x)[0] < 10
    assert source.quantize(mode).measure_snr_db(x)[0] > 20


def test_accuracy_floor_applies_to_generated_inputs(check):
    file = Source(check, apply_network, X).quantize("int4", accuracy_floor=30)
    assert file.measure_snr_db(X)[0] > 30
    assert [layer["name"] for layer in file.report["guarded_layers"]] == ["last"]


def test_generated_float_token_ids_reach_rows_other_than_zero(check):
    table = floats(128, 16) / 1000
    table[0] = 1
    ids = integers(4, 8, high=127).astype(np.float32) + 1
    source = Source(check, lambda ids: tf.math.l2_normalize(tf.gather(table, tf.cast(ids, tf.int32)), -1), ids)
    assert source.quantize("dynamic").measure_snr_db(ids)[0] > 20


def test_unmeasured_loss_warns_and_fails_an_explicit_floor(check):
    x = floats(2, 64) + 10
    source = Source(check, lambda x: tf.math.log(x - 5) @ create_weights(64, 64), x)
    assert any("not measured" in warning for warning in source.quantize("dynamic", verify=False).result.warnings)
    with pytest.raises(batchconv.ConversionError, match="could not be evaluated on generated inputs"):
        source.quantize("dynamic", accuracy_floor=30)


def test_integer_input_of_a_weight_only_mode_is_measured(check):
    source = Source(check, lambda x: x @ create_weights(64, 64), floats(2, 64))
    options = {"calibration": create_samples((2, 64)), "input_type": "int8"}
    assert source.quantize("dynamic", input_stats={"x0": (0, 50)}, **options).report["outputs"][0]["snr_db"] > 30
    with pytest.raises(batchconv.ConversionError, match="below the floor of 20 dB, because --input-type int8"):
        source.quantize("dynamic", input_stats={"x0": (0, 1)}, **options)


def test_generated_inputs_have_a_valid_sample_rate(check):
    def classify_audio(waveform, sample_rate):
        spectrogram = tf.raw_ops.AudioSpectrogram(input=waveform, window_size=256, stride=128, magnitude_squared=True)
        features = tf.raw_ops.Mfcc(spectrogram=spectrogram, sample_rate=sample_rate, dct_coefficient_count=16)
        return tf.reshape(features, [1, 64]) @ create_weights(64, 32)

    file = Source(check, classify_audio, floats(640, 1) / 4, np.int32(16000)).quantize("int4", verify=False)
    assert [output["measured_on"] for output in file.report["outputs"]] == ["generated inputs"]
