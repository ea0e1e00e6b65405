"""Static shapes and int32 interfaces, for the targets that require them."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import batchconv

TABLE = np.random.default_rng(0).normal(size=(10, 4)).astype(np.float32)
FLOATS = np.random.default_rng(1).normal(size=(1, 6)).astype(np.float32)
INDICES = np.array([[3, 0, 8]], np.int64)


def save_function(directory, function, shape, dtype):
    module = tf.Module()
    module.call = tf.function(lambda x: {"y": function(x)}, input_signature=[tf.TensorSpec(shape, dtype, "x")])
    tf.saved_model.save(module, str(directory / "model"), signatures=module.call)
    return directory / "model"


def run_file(path, x):
    """Return the output for `x`, and whether the file has an int64 tensor."""
    interpreter = Interpreter(model_path=str(path))
    has_int64 = any(details["dtype"] == np.int64 for details in interpreter.get_tensor_details())
    return interpreter.get_signature_runner()(x=x)["y"], has_int64


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: tf.argmax(x, 1), FLOATS),
        (lambda x: tf.argmin(x, 1) * 3 + 1, FLOATS),
        (lambda x: tf.gather(TABLE, tf.argmax(x, 1)), FLOATS),
        (lambda x: tf.reduce_sum(tf.cast(x > 0, tf.int64), 1), FLOATS),
        (lambda x: tf.gather(TABLE, x + 1), INDICES),
        (lambda x: tf.cast(tf.not_equal(x, 0), tf.float32), INDICES),
        (lambda x: tf.concat([x[:, 1:], tf.maximum(x, 2)], 1), INDICES),
    ],
)
def test_exact_narrowing_removes_int64(tmp_path, function, x):
    source = save_function(tmp_path, function, [None, *x.shape[1:]], x.dtype)
    result = batchconv.convert(source, tmp_path / "out.tflite", target="gpu", require_verified=True)
    actual, has_int64 = run_file(result.output, x.astype(np.int32) if x.dtype == np.int64 else x)
    np.testing.assert_array_equal(actual, function(tf.constant(x)))
    assert not has_int64
    assert result.signatures["serving_default"].inputs[0].shape == list(x.shape)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x,
        lambda x: x + 2**40,
        lambda x: tf.reduce_sum(x, 1),
        lambda x: tf.cast(x + x > 0, tf.int64) * 2**32,
        lambda x: tf.cast(x * 4, tf.float32),
    ],
)
def test_values_that_can_exceed_int32_stay_int64(tmp_path, function):
    source = save_function(tmp_path, function, [1, 3], tf.int64)
    result = batchconv.convert(source, tmp_path / "out.tflite", target="gpu")
    x = np.array([[2**31 - 1, 2**30, 2**30]], np.int32)
    np.testing.assert_array_equal(run_file(result.output, x)[0], function(tf.constant(x, tf.int64)))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_tflite_source_is_retargeted(tmp_path, quantize):
    source = save_function(tmp_path, lambda x: tf.argmax(tf.gather(TABLE, x) @ TABLE.T, 2), [None, 3], tf.int64)
    options = {"quantize": quantize, "calibration": [{"x": INDICES}], "accuracy_guard": False} if quantize else {}
    cpu_result = batchconv.convert(source, tmp_path / "cpu.tflite", **options)
    result = batchconv.convert(cpu_result.output, tmp_path / "out.tflite", target="micro", require_verified=True)
    actual, has_int64 = run_file(result.output, INDICES.astype(np.int32))
    np.testing.assert_array_equal(actual, run_file(cpu_result.output, INDICES)[0])
    assert not has_int64


def test_int64_calibration_and_recording_are_accepted(tmp_path):
    source = save_function(tmp_path, lambda x: tf.gather(TABLE, x) @ TABLE.T, [None, 3], tf.int64)
    result = batchconv.convert(
        source,
        tmp_path / "out.tflite",
        target="micro",
        quantize="int8",
        calibration=[{"x": INDICES}],
        accuracy_guard=False,
        recorded={"x": INDICES, "y": TABLE[INDICES] @ TABLE.T},
    )
    assert result.verification.reference == "recorded outputs"


def test_unknown_dimension_after_the_batch_is_an_error(tmp_path):
    source = save_function(tmp_path, tf.tanh, [None, None, 3], tf.float32)
    with pytest.raises(batchconv.ConversionError, match=r"(?s)input 'x' is float32.*--input-shape x=1,SIZE,3"):
        batchconv.convert(source, tmp_path / "out.tflite", target="micro")
    result = batchconv.convert(source, tmp_path / "out.tflite", target="micro", input_shapes={"x": [None, 5, 3]})
    assert result.signatures["serving_default"].outputs[0].shape == [1, 5, 3]
