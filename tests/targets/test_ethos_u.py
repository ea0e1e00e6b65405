"""`target="ethos-u"`: the predicted placement agrees with Vela's, and quantization stays in integers."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import batchconv
from tests.oracle import floats
from tests.passes.test_target_rules import compute_mfcc
from tests.quantize.quantized import Source, create_samples, create_weights
from tests.target_runtimes import run_on_target

U55, U85 = "ethos-u55-128", "ethos-u85-256"
IMAGE = (1, 12, 12, 4)


def list_cpu_operators(file, accelerator):
    """Return the codes of the operators that Vela leaves to the CPU."""
    return sorted(code for code, _ in run_on_target("ethos-u", file.path, npu=accelerator).cpu_operators)


def get_interface_dtypes(file):
    interpreter = Interpreter(model_path=str(file.path))
    return [each["dtype"] for each in (*interpreter.get_input_details(), *interpreter.get_output_details())]


def quantize_function(check, function, shape, **options):
    source = Source(check, function, floats(*shape))
    return source.quantize("int8", target="ethos-u", calibration=create_samples(shape, count=32), **options)


def normalize_layer(x):
    mean = tf.reduce_mean(x, -1, keepdims=True)
    return (x - mean) / tf.sqrt(tf.reduce_mean(tf.math.squared_difference(x, mean), -1, keepdims=True) + 1e-3)


def apply_two_layers(x):
    return tf.nn.relu(x @ create_weights(32, 32)) @ create_weights(32, 8, seed=1)


LOWERED = {
    "depth_to_space": (lambda x: tf.nn.depth_to_space(x, 2), (2, 3, 5, 8)),
    "space_to_depth": (lambda x: tf.nn.space_to_depth(x, 2), (2, 4, 6, 3)),
    "square": (tf.square, IMAGE),
    "exp": (tf.exp, IMAGE),
    "log": (lambda x: tf.math.log(tf.abs(x) + 0.5), IMAGE),
    "gelu": (tf.nn.gelu, IMAGE),
    "batched_global_pool": (lambda x: tf.nn.avg_pool2d(x, 2, 2, "VALID"), (3, 2, 2, 8)),
    "layer_normalization": (normalize_layer, (2, 3, 5, 32)),
    "batched_mean": (lambda x: tf.reduce_mean(x, (1, 2)), (3, 2, 2, 4)),
    "padded_stride_4": (lambda x: tf.nn.conv2d(x, create_weights(7, 7, 4, 3), 4, "SAME"), IMAGE),
    "explicit_padding": (
        lambda x: tf.nn.conv2d(tf.pad(x, [[0, 0], [2, 2], [2, 2], [0, 0]]), create_weights(7, 7, 4, 3), 4, "VALID"),
        IMAGE,
    ),
    "depthwise_stride_4": (
        lambda x: tf.nn.depthwise_conv2d(x, create_weights(5, 5, 4, 1), [1, 4, 4, 1], "SAME"),
        IMAGE,
    ),
    "bilinear_resize": (lambda x: tf.image.resize(x, (18, 30)), IMAGE),
    "nearest_resize": (lambda x: tf.image.resize(x, (36, 24), "nearest"), IMAGE),
}


@pytest.mark.parametrize("accelerator", [U55, U85])
@pytest.mark.parametrize("name", LOWERED)
def test_lowered_ops_run_on_the_npu(check, name, accelerator):
    function, shape = LOWERED[name]
    file = quantize_function(check, function, shape, accelerator=accelerator)
    assert not list_cpu_operators(file, accelerator)
    assert min(file.measure_snr_db(floats(*shape, seed=7))) > 22


@pytest.mark.parametrize(("floor", "kept"), [(43, "int16 activations"), (60, "int16 activations and residual weights")])
def test_the_guard_promotes_layers_without_floats(check, floor, kept):
    file = quantize_function(check, apply_two_layers, (16, 32), accuracy_floor=floor, integers_only=True)
    assert kept in {layer["kept"] for layer in file.report["guarded_layers"]}
    assert min(file.measure_snr_db(create_samples((16, 32))[3]["x0"])) > floor - 1
    assert np.int16 in get_interface_dtypes(file)
    assert not list_cpu_operators(file, U55)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [np.int8, np.int8]),
        ({"input_type": "float32"}, [np.float32, np.int8]),
        ({"input_type": "uint8", "output_type": "float32"}, [np.uint8, np.float32]),
    ],
)
def test_the_interface_is_int8_unless_an_option_overrides_it(check, options, expected):
    file = quantize_function(check, apply_two_layers, (16, 32), **options)
    assert get_interface_dtypes(file) == expected
    assert min(file.measure_snr_db(floats(16, 32, seed=7))) > 25


def test_a_float_input_that_becomes_an_index_is_not_quantized(check):
    table = floats(1000, 4)
    source = Source(check, lambda x: tf.gather(table, tf.cast(x, tf.int32)), np.zeros((1, 8), np.float32))
    samples = [{"x0": np.arange(8, dtype=np.float32)[None] * 100 + index} for index in range(16)]
    file = source.quantize("int8", target="ethos-u", calibration=samples)
    assert get_interface_dtypes(file) == [np.float32, np.int8]
    assert min(file.measure_snr_db(samples[0]["x0"] + 41)) > 30


def test_a_float_model_is_rejected(check):
    with pytest.raises(batchconv.ConversionError, match=r"(?s)requires an integer model.*--quantize int8"):
        Source(check, apply_two_layers, floats(1, 32)).quantize(None, target="ethos-u")


@pytest.mark.parametrize("accelerator", [U55, "ethos-u65-256"])
@pytest.mark.parametrize(
    "function",
    [lambda x: tf.greater(x, 1, name="mask"), lambda x: tf.where(tf.greater(x, 1, name="mask"), tf.tanh(x), x)],
    ids=["output", "intermediate"],
)
def test_a_bool_array_is_rejected_without_verification(check, function, accelerator):
    with pytest.raises(batchconv.ConversionError, match=r"(?s)mask'.*run-time bool tensor.*ethos-u85-256"):
        quantize_function(check, function, IMAGE, accelerator=accelerator, verify=False)


def test_a_bool_scalar_compiles_for_u55(check):
    file = quantize_function(check, lambda x: tf.reduce_max(x) > 1, IMAGE, accelerator=U55, verify=False)
    assert "GREATER" in list_cpu_operators(file, U55)


def test_mfcc_with_a_runtime_sample_rate_compiles_for_u55(check):
    waveform = floats(1000, 1, low=-1, high=1)
    source = Source(check, compute_mfcc, waveform, np.int32(16000))
    samples = [{"x0": waveform, "x1": np.int32(16000)}]
    file = source.quantize("int8", target="ethos-u", accelerator=U55, calibration=samples, verify=False)
    assert "LOG" in list_cpu_operators(file, U55)
    for sample_rate in (8000, 12800, 16000, 44100):  # at 12800, the lower limit is exactly on a bin edge
        assert min(file.measure_snr_db(waveform, np.array(sample_rate, np.int32))) > 80


def test_accelerator_requires_the_target(check):
    with pytest.raises(batchconv.ConversionError, match="accelerator='ethos-u55-128' requires target='ethos-u'"):
        Source(check, apply_two_layers, floats(1, 32)).quantize(None, accelerator=U55)


def mask_rows(x):
    return tf.where(tf.reduce_any(tf.not_equal(x, 0), -1, keepdims=True), x + 1, x)


PLACED = {
    "sine": (lambda x: tf.sin(tf.tanh(x)) * 2, IMAGE),
    "square_root": (lambda x: tf.sqrt(tf.abs(x) + 1), IMAGE),
    "wide_logarithm": (lambda x: tf.math.log(tf.square(x) + 1e-6), IMAGE),
    "scalar_result": (lambda x: tf.reduce_max(x), IMAGE),
    "large_padded_pool": (lambda x: tf.nn.avg_pool2d(x, 9, 1, "SAME"), IMAGE),
    "strided_pool": (lambda x: tf.nn.max_pool2d(x, 5, 4, "SAME"), IMAGE),
    "channel_stride": (lambda x: x[..., ::2], IMAGE),
    "reversed_channels": (lambda x: tf.reverse(x, [3]), IMAGE),
    "gather": (lambda x: tf.gather(x, [3, 0, 3]), (5, 6)),
    "gather_columns": (lambda x: tf.gather(x, [3, 0, 3], axis=1), (5, 6)),
    "many_classes": (lambda x: tf.argmax(x, -1, tf.int32), (4, 200)),
    "transposed_stride_3": (
        lambda x: tf.nn.conv2d_transpose(x, create_weights(3, 3, 2, 4), (1, 36, 36, 2), 3),
        IMAGE,
    ),
}


@pytest.mark.parametrize("accelerator", [U55, U85])
@pytest.mark.parametrize("name", PLACED)
def test_the_predicted_cpu_operators_are_velas(check, name, accelerator):
    file = quantize_function(check, *PLACED[name], accelerator=accelerator, verify=False)
    assert sorted(each.operator for each in file.result.target.cpu_operators) == list_cpu_operators(file, accelerator)


def test_a_mask_runs_on_u85(check):
    file = quantize_function(check, mask_rows, IMAGE)
    x = floats(*IMAGE, seed=7)
    x[:, 6:] = 0
    assert not list_cpu_operators(file, U85)
    assert min(file.measure_snr_db(x)) > 30


def test_a_float_gelu_is_decomposed_for_the_cpu(check):
    file = quantize_function(check, tf.nn.gelu, IMAGE, keep_float=["*"])
    assert "GELU" not in file.result.operators
    assert min(file.measure_snr_db(floats(*IMAGE, seed=7))) > 60
