"""Invalid calibration data and options, and the accepted data formats."""

import re

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from batchconv.cli import main
from tests.oracle import Oracle, floats, run_litert
from tests.quantize.quantized import Source, compute_snr_db, create_weights

X = floats(1, 8)
VALID_SAMPLE = {"x0": X}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Source(
        Oracle(tmp_path_factory.mktemp("model")), lambda x: tf.matmul(x, create_weights(8, 4), name="dense"), X
    )


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([VALID_SAMPLE, {"x9": X}], "sample '1': the model has no input 'x9'"),
        ([VALID_SAMPLE, {}], "sample '1': the sample lacks the input 'x0'"),
        ([{"x0": X[0]}], "sample '0': input 'x0' has the shape [8]"),
        ([VALID_SAMPLE, VALID_SAMPLE, {"x0": X.astype(np.int16)}], "sample '2': input 'x0' has the dtype int16"),
        ([{"x0": X * np.nan}], "sample '0': input 'x0' holds NaN"),
        ([{"x0": X * np.inf}], "sample '0': input 'x0' holds an infinity"),
        ([{"x0": [["a"] * 8]}], "sample '0': input 'x0' is not an array of float32"),
        ([X], "sample '0': the sample must map 'x0' to arrays"),
        ([("serve", VALID_SAMPLE)], "there is no signature 'serve'"),
        ([], "the calibration data is empty"),
        ({"x0": np.zeros((0, 1, 8), np.float32)}, "the calibration data is empty"),
        (3, "expected a path, an array or samples"),
        ("missing.npz", "cannot read 'missing.npz'"),
        (__file__, "is not an .npz, .npy, .csv or TFRecord file"),
    ],
)
def test_bad_calibration(source, calibration, message):
    with pytest.raises(batchconv.ConversionError, match=re.escape(message)):
        source.quantize("int8", calibration=calibration)


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        (None, {"calibration": [VALID_SAMPLE]}, "'calibration': the option applies only where"),
        ("float16", {"per_channel": False}, "'per_channel': the option applies only where"),
        ("dynamic", {"integers_only": True}, "'integers_only': the option applies only where"),
        ("dynamic", {"output_type": "int8"}, "'output_type': int8 applies only where"),
        ("float16", {"accuracy_floor": 30}, "needs calibration data"),
        ("dynamic", {"accuracy_floor": 30, "accuracy_guard": False}, "no effect with accuracy_guard=False"),
        ("int8", {"calibration": [VALID_SAMPLE]}, "cannot be measured from one sample"),
        ("dynamic", {"keep_float": ["dens"]}, "Did you mean 'dense'?"),
        ("int4", {"block_size": 48}, "a multiple of 32"),
        ("int8", {}, "has no range"),
        ("int8", {"input_type": "int16"}, "float32 or int8 or uint8"),
        ("int8", {"default_range": (1, -1)}, "a minimum and a larger maximum"),
        ("int8", {"input_stats": {"x1": (0, 1)}}, "no such input"),
        ("int8", {"input_stats": {"x0": (0, 0)}}, "positive standard deviation"),
        ("uint8", {"input_stats": {"x0": (-3, 1)}}, "cannot be the zero point of uint8"),
        ("int8", {"integers_only": True, "keep_float": ["dense"]}, "contradicts"),
    ],
)
def test_bad_options(source, mode, options, message):
    with pytest.raises(batchconv.ConversionError, match=re.escape(message)):
        source.quantize(mode, **options)


def test_a_quantized_file_is_not_quantized_again(source, tmp_path):
    file = source.quantize("int8", calibration=[VALID_SAMPLE], accuracy_guard=False, verify=False)
    with pytest.raises(batchconv.ConversionError, match="quantized already"):
        batchconv.convert(file.path, tmp_path / "again.tflite", quantize="dynamic")


def test_every_form_of_the_data_gives_the_same_file(source, tmp_path):
    stack = floats(6, 1, 8)

    def generate_in_shared_buffer():
        buffer = np.empty_like(X)
        for sample in stack:
            buffer[...] = sample
            yield {"x0:0": buffer}

    np.savez(tmp_path / "rows.npz", x0=stack[:, 0])
    forms = [{"x0": stack}, [[x] for x in stack], generate_in_shared_buffer, tmp_path / "rows.npz"]
    files = {source.quantize("int8", calibration=form, verify=False).path.read_bytes() for form in forms}
    flags = ["--quantize", "int8", "--calibration", str(tmp_path / "rows.npz"), "--inputs", "x0", "--outputs", "y0"]
    assert main(["convert", str(source.path), "-o", str(tmp_path / "cli.tflite"), *flags]) == 0
    assert files == {(tmp_path / "cli.tflite").read_bytes()}


def test_each_signature_takes_its_own_samples_and_shares_the_weights(tmp_path):
    module, kernel = tf.Module(), create_weights(128, 128)
    module.kernel = tf.Variable(kernel)
    functions = {"a": lambda x: {"y": x @ module.kernel}, "b": lambda x: {"y": tf.abs(x) @ module.kernel}}
    signatures = {
        key: tf.function(function).get_concrete_function(tf.TensorSpec((4, 128), name=f"in_{key}"))
        for key, function in functions.items()
    }
    tf.saved_model.save(module, str(tmp_path / "model"), signatures)
    data = [{f"in_{key}": floats(4, 128, seed=seed) * size} for seed in range(1, 9) for key, size in zip("ab", (1, 90))]
    result = batchconv.convert(tmp_path / "model", tmp_path / "m.tflite", quantize="int8", calibration=data)
    assert result.bytes < 2 * kernel.size
    x = floats(4, 128)
    assert compute_snr_db(run_litert(tmp_path / "m.tflite", {"in_a": x}, "a")["y"], x @ kernel) > 35
    assert compute_snr_db(run_litert(tmp_path / "m.tflite", {"in_b": x * 90}, "b")["y"], abs(x * 90) @ kernel) > 35
