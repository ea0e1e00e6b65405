"""Fake-quantized graphs that stay in floats."""

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from tests.oracle import floats

Q = tf.quantization
LOWS, HIGHS = [-1.0, 0.0, -0.3, 0.0], [1.0, 1.5, 2.0, 0.0]
SIGNED_LOWS, SIGNED_HIGHS = [-1.0, -2.0, -0.3], [1.0, 1.5, 2.0]

CASES = {
    "args": lambda x: Q.fake_quant_with_min_max_args(x, -1.0, 1.0),
    "args_narrow": lambda x: Q.fake_quant_with_min_max_args(x, -1.0, 1.5, 5, True),
    "vars_4_bits": lambda x: Q.fake_quant_with_min_max_vars(x, -0.7, 1.9, 4),
    "vars_above_zero": lambda x: Q.fake_quant_with_min_max_vars(x, 0.5, 1.5),
    "vars_empty": lambda x: Q.fake_quant_with_min_max_vars(x, 0.0, 0.0),
    "vars_computed": lambda x: Q.fake_quant_with_min_max_vars(x, tf.reduce_min(x), tf.reduce_max(x), 6),
    "per_channel": lambda x: Q.fake_quant_with_min_max_vars_per_channel(x, LOWS, HIGHS, 7, True),
    "v2_computed": lambda x: tf.raw_ops.QuantizeAndDequantizeV2(input=x, input_min=0.0, input_max=0.0),
    "v3": lambda x: tf.raw_ops.QuantizeAndDequantizeV3(input=x, input_min=-1.0, input_max=0.5, num_bits=4),
    "v4_unsigned": lambda x: Q.quantize_and_dequantize_v2(x, 0.0, 1.5, False, 8, True, "HALF_UP"),
    "v3_axis": lambda x: tf.raw_ops.QuantizeAndDequantizeV3(
        input=x, input_min=SIGNED_LOWS, input_max=SIGNED_HIGHS, num_bits=8, axis=1
    ),
    "v4_axis_computed": lambda x: Q.quantize_and_dequantize_v2(x, [0.0] * 3, [0.0] * 3, narrow_range=True, axis=1),
}


@pytest.mark.parametrize("name", CASES)
def test_activations_and_constants(check, name):
    weights = floats(500, 3, 4, seed=1)
    check(lambda x: [CASES[name](x), CASES[name](tf.constant(weights)) + x[:1]], floats(5, 3, 4))


@pytest.mark.parametrize("mode", ["HALF_UP", "HALF_TO_EVEN"])
def test_halves(check, mode):
    halves = np.arange(-4, 4, 0.5, np.float32)
    check(
        lambda x: [
            Q.quantize_and_dequantize_v2(x, -128.0, 127.0, range_given=True, round_mode=mode),
            Q.fake_quant_with_min_max_args(x, -128.0, 127.0),
        ],
        halves,
    )


def test_an_inverted_range_is_rejected(check):
    source, names, _ = check.export(lambda x: Q.fake_quant_with_min_max_vars(x, 1.0, -1.0), [floats(3)])
    with pytest.raises(batchconv.ConversionError, match="min must be less than max"):
        batchconv.convert(source, source.with_suffix(".tflite"), **names)
