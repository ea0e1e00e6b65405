"""A file that TFLite Micro can load has no per-channel DEQUANTIZE, which it would compute wrongly."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.schema_py_generated import TensorType

from tests.oracle import floats
from tests.quantize.quantized import Source, create_samples, create_weights

X = floats(1, 6, 6, 32)
GAINS = np.geomspace(1, 0.1, 32).astype(np.float32)
BIAS = floats(32)
LAYERS = {
    "conv_relu6": lambda x: tf.nn.relu6(tf.nn.conv2d(x, create_weights(3, 3, 32, 32) * GAINS * 20, 1, "SAME") + BIAS),
    "depthwise": lambda x: (
        tf.nn.depthwise_conv2d(x, create_weights(3, 3, 32, 1) * GAINS[:, None] * 5, [1] * 4, "SAME") + BIAS
    ),
    "transposed": lambda x: tf.nn.conv2d_transpose(
        x, create_weights(2, 2, 32, 32) * GAINS[:, None], [1, 12, 12, 32], 2
    ),
    "dense": lambda x: tf.nn.relu(tf.reshape(x, [36, 32]) @ (create_weights(32, 32) * GAINS) + BIAS),
    "dead_channel": lambda x: tf.nn.relu(tf.reshape(x, [36, 32]) @ (create_weights(32, 32) * (GAINS > 0.2)) + BIAS),
    "batched": lambda x: x[0] @ (create_weights(6, 32, 32) * GAINS),
}


def get_dequantize_scale_counts(file):
    return {len(operand.quantization.scale) for operand, _ in file.get_operator_tensors("DEQUANTIZE")}


@pytest.mark.parametrize("layer", LAYERS)
def test_float_layer_keeps_int8_weights_with_per_tensor_dequantize(check, layer):
    output_shape = LAYERS[layer](X).shape

    # No sample takes the branch, so its layer has float arithmetic on int8 weights, as one that the guard raises does.
    def compute_in_branch(x):
        return tf.cond(tf.reduce_max(x) > 50, lambda: LAYERS[layer](x / 100), lambda: tf.zeros(output_shape))

    file = Source(check, compute_in_branch, X).quantize(
        "int8", calibration=create_samples(X.shape), accuracy_guard=False
    )
    weight_tensors = [operand for operand, _ in file.get_operator_tensors("DEQUANTIZE") if np.prod(operand.shape) > 32]
    assert any(tensor.type == TensorType.INT8 and tensor.buffer for tensor in weight_tensors)
    assert get_dequantize_scale_counts(file) == {1}
    assert file.measure_snr_db(X * 100)[0] > 38


@pytest.mark.parametrize("has_hybrid_layer", [False, True])
def test_dynamic_file_has_per_channel_dequantize_only_beside_a_hybrid_layer(check, has_hybrid_layer):
    def apply_layers(x):
        x = LAYERS["transposed"](x)
        return LAYERS["conv_relu6"](x) if has_hybrid_layer else x

    file = Source(check, apply_layers, X).quantize("dynamic")
    assert get_dequantize_scale_counts(file) == {32 if has_hybrid_layer else 1}
    assert file.measure_snr_db(X)[0] > 30
