"""Ops that TFLite Micro lacks are lowered to ones that it has, and compute TensorFlow's values in that runtime."""

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from tests.oracle import assert_matches, floats, integers
from tests.target_runtimes import convert_on_target, run_on_target

WIDE_INTEGERS = integers(3, 5, low=-(2**31), high=2**31 - 1)
DIVISORS = np.int32([7, -7, 1, 65536, -(2**31) + 1])
WAVEFORM = floats(1000, 2, low=-1, high=1)


def compute_mfcc(x, sample_rate):
    spectrogram = tf.raw_ops.AudioSpectrogram(input=x, window_size=200, stride=120, magnitude_squared=True)
    return tf.raw_ops.Mfcc(spectrogram=spectrogram, sample_rate=sample_rate, lower_frequency_limit=125)


def compute_polar_stft(x):
    spectrum = tf.signal.stft(x, 128, 64)
    return tf.abs(spectrum), tf.cos(tf.math.angle(spectrum))


# By the name of the rule that must fire: a function and its inputs.
CASES = [
    ("decompose_gelu", tf.nn.gelu, floats(50, low=-8, high=8)),
    ("decompose_sign", tf.sign, np.float32([-2, 0, 3])),
    ("decompose_reduce_any", lambda x: tf.reduce_any(x > 1.5, 1), floats(6, 3)),
    ("reduce_pairwise", lambda x: tf.reduce_prod(x, (0, 2), keepdims=True), floats(3, 2, 7)),
    ("reduce_pairwise", lambda x: (tf.reduce_sum(x // 8, 1), tf.reduce_max(x), tf.reduce_min(x, 0)), WIDE_INTEGERS),
    ("decompose_one_hot", lambda x: tf.one_hot(x, 4), integers(2, 5, low=-1, high=6)),
    ("decompose_one_hot", lambda x: tf.one_hot(x, 4, 7, -2, axis=0), integers(2, 5, low=-1, high=6)),
    ("decompose_tile", lambda x: tf.tile(x, (2, 1, 3)), floats(2, 3, 2)),
    ("broadcast_each_axis", lambda x: tf.broadcast_to(x, (2, 2, 3, 2, 2, 2)), floats(2, 1, 1, 2, 2)),
    ("split_wide_concatenation", lambda x: tf.concat([x * n for n in range(2, 25)], 1), floats(2, 3)),
    ("split_by_slicing", lambda x: tf.split(x, [1, 0, 3], 1)[::2], floats(2, 4)),
    ("slice_at_runtime_index", lambda x, index: x[1:, index], floats(3, 4, 2), np.int32(-3)),
    ("slice_each_axis", lambda x: x[:, ::2, 1:, :, ::-1], floats(2, 3, 2, 2, 3)),
    ("decompose_relu_n1_to_1", lambda x: tf.clip_by_value(x, -1, 1), floats(9)),
    ("decompose_constant_power", lambda x: (x**5, x**-2, tf.abs(x) ** 0.3, 3**x), floats(9)),
    ("decompose_atan2", tf.atan2, np.float32([0, 0, *floats(60)]), np.float32([0, -1, *floats(60, seed=1)])),
    ("decompose_local_response_normalization", lambda x: tf.nn.lrn(x, 2, 1.5, 0.3, 0.75), floats(1, 2, 2, 7)),
    (
        "decompose_conv_3d",
        lambda x: tf.nn.conv3d(x, floats(3, 2, 3, 2, 4), (1, 2, 1, 2, 1), "SAME"),
        floats(2, 6, 4, 5, 2),
    ),
    ("decompose_bucketize", lambda x: tf.raw_ops.Bucketize(input=x, boundaries=[0, 1]), np.float32([-1, 0, 0.5, 1])),
    ("negate_by_subtraction", tf.negative, WIDE_INTEGERS),
    ("select_by_multiplication", lambda x, y: tf.where(x > 0, x, y), WIDE_INTEGERS, DIVISORS),
    ("floor_truncated_division", lambda x, y: (x // y, x % y), WIDE_INTEGERS, DIVISORS),
    ("find_extremum_in_float32", lambda x: tf.argmin(x, 0, tf.int32), np.int32([1, 0, 0, 2]) + 2**30),
    ("gather_by_slicing", lambda x: tf.gather(x, [[2], [0], [2]], axis=1), WIDE_INTEGERS),
    ("move_int32_as_float32", lambda x, y: tf.gather(tf.transpose(x), y), WIDE_INTEGERS, np.int32([4, 0])),
    ("decompose_fake_quant", lambda x: tf.quantization.fake_quant_with_min_max_args(x, -1, 1.5), floats(40)),
    ("cast_uint8_by_dequantizing", lambda x: tf.cast(x, tf.float32) / 255, np.uint8([0, 127, 128, 255])),
    ("cast_to_uint8_by_quantizing", lambda x: tf.cast(x, tf.uint8), np.int32([0, 128, 255, 257, -3])),
    ("decompose_spectrogram", lambda x: tf.raw_ops.AudioSpectrogram(input=x, window_size=30, stride=7), WAVEFORM),
    ("decompose_mfcc", lambda x: compute_mfcc(x, 16000), WAVEFORM),
    ("decompose_mfcc", compute_mfcc, WAVEFORM, np.int32(12800)),  # 125 Hz is exactly between two bins
    ("decompose_rfft", lambda x: tf.abs(tf.signal.rfft2d(x, (4, 8))), floats(2, 3, 10)),
    ("decompose_complex_abs", compute_polar_stft, floats(400)),
]


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_lowering_matches_tensorflow_on_micro(check, tmp_path, case):
    rule_name, function, *arrays = case
    source, names, compute = check.export(function, list(map(np.asarray, arrays)))
    result = batchconv.convert(source, output := tmp_path / "micro.tflite", target="micro", **names)
    assert any(rule_name in report.did for report in result.passes)
    (actual,) = run_on_target("micro", output, {f"x{index}": x for index, x in enumerate(arrays)}).outputs
    for index, expected in enumerate(compute(*arrays)):
        assert_matches(actual[f"y{index}"], expected, 5e-5)


def write_quantized_dense_layer(check, tmp_path, **options):
    source, names, _ = check.export(lambda x: tf.matmul(x, floats(64, 32)), [floats(1, 64)])
    batchconv.convert(source, path := tmp_path / "source.tflite", **names, **options)
    return path


def test_hybrid_source_is_rejected(check, tmp_path):
    source = write_quantized_dense_layer(check, tmp_path, quantize="dynamic")
    with pytest.raises(batchconv.ConversionError, match="FULLY_CONNECTED takes no quantized weights"):
        batchconv.convert(source, tmp_path / "micro.tflite", target="micro", verify=False)


def test_float_layer_of_an_int8_model_has_no_per_channel_dequantize(check, tmp_path):
    def compute_layers(x):
        hidden = tf.nn.conv2d(x, floats(1, 1, 32, 64) * np.logspace(-2, 0, 64, dtype="f"), 1, "SAME", name="first")
        return tf.nn.conv2d(tf.nn.relu(hidden), floats(1, 1, 64, 8), 1, "SAME")

    source, names, _ = check.export(compute_layers, [floats(1, 2, 2, 32)])
    options = {"quantize": "int8", "calibration": {"x0": floats(20, 2, 2, 32)}, "keep_float": ["first"], **names}
    assert convert_on_target(source, tmp_path / "micro.tflite", "micro", **options).target.error < 0.02


def test_float16_weights_of_a_source_become_float32(check, tmp_path):
    source = write_quantized_dense_layer(check, tmp_path, quantize="float16")
    result = convert_on_target(source, tmp_path / "micro.tflite", "micro")
    assert result.operators == {"FULLY_CONNECTED": 1}
    assert any("stored as float32" in warning for warning in result.warnings)


def test_uint8_source_requires_migration(check, tmp_path):
    source = write_quantized_dense_layer(check, tmp_path, quantize="uint8", calibration={"x0": floats(20, 64)})
    with pytest.raises(batchconv.ConversionError, match=r"no uint8 kernels.*--quantize int8"):
        batchconv.convert(source, tmp_path / "micro.tflite", target="micro")
    assert convert_on_target(source, tmp_path / "micro.tflite", "micro", quantize="int8").target.error < 0.02


def test_cpu_target_keeps_the_builtins(check):
    result = check(lambda x: tf.tile(tf.one_hot(x, 4), (2, 1)), integers(3, high=4))
    assert result.operators == {"ONE_HOT": 1, "TILE": 1}


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda x: tf.math.top_k(x, 2).values, "TFLite Micro has no TOPK_V2 kernel.*Cut the graph"),
        (lambda x: tf.gather(tf.constant(["a", "b"]), tf.cast(x > 0, tf.int32)), "no GATHER kernel for string"),
        (lambda x: tf.slice(["a", "b"], [tf.cast(x[0] > 0, tf.int32)], [1]), "no SLICE kernel for string"),
        (
            lambda x: tf.math.unsorted_segment_max(tf.cast(x, tf.int32), [0, 1, 0, 2, 1], 3),
            "no UNSORTED_SEGMENT_MAX kernel",
        ),
        (lambda x: tf.reshape(x[:0], (0, 3)), "has no empty tensors"),
        (lambda x: x[: tf.cast(x[0], tf.int32)], "takes only constant bounds.*input_shapes or constants"),
    ],
)
def test_illegal_op_is_rejected_with_a_hint(check, function, pattern):
    with pytest.raises(batchconv.ConversionError, match=f"(?s){pattern}"):
        check(function, floats(5), target="micro")
