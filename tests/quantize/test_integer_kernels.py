"""Every op that may compute in integers, in every integer mode, with XNNPACK on and off."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.schema_py_generated import TensorType

from tests.oracle import floats
from tests.quantize.quantized import Source, create_samples, create_weights

SHAPE = (2, 8, 8, 4)
PADDINGS = [[0, 0], [1, 2], [2, 1], [0, 0]]

# Keyed by the expected operator. The two inputs have different ranges, and so different scales.
FAMILIES = {
    "layers": {
        "CONV_2D": lambda x, y: tf.nn.relu6(tf.nn.conv2d(x, create_weights(3, 3, 4, 6), 2, "SAME") + floats(6)),
        "DEPTHWISE_CONV_2D": lambda x, y: (
            tf.nn.depthwise_conv2d(x, create_weights(3, 3, 4, 2), [1] * 4, "VALID") + floats(8)
        ),
        "FULLY_CONNECTED": lambda x, y: tf.reshape(x, [-1, 16]) @ create_weights(16, 5) + floats(5),
        "TRANSPOSE_CONV": lambda x, y: (
            tf.nn.conv2d_transpose(x, create_weights(3, 3, 5, 4), [2, 16, 16, 5], 2) + floats(5)
        ),
        "BATCH_MATMUL": lambda x, y: tf.matmul(x, y, transpose_b=True),
    },
    "arithmetic": {
        "ADD": lambda x, y: x + y,
        "SUB": lambda x, y: floats(4) - y,
        "MUL": lambda x, y: x * y,
        "MAXIMUM": tf.maximum,
        "MINIMUM": lambda x, y: tf.minimum(y, floats(4)),
        "SQUARED_DIFFERENCE": tf.math.squared_difference,
        "MEAN": lambda x, y: tf.reduce_mean(y, [1, 2]),
        "SUM": lambda x, y: tf.reduce_sum(y, 3),
        "REDUCE_MAX": lambda x, y: tf.reduce_max(x, 1),
        "REDUCE_MIN": lambda x, y: tf.reduce_min(x, 2),
    },
    "functions": {
        "ABS": lambda x, y: tf.abs(x),
        "ELU": lambda x, y: tf.nn.elu(x),
        "EXP": lambda x, y: tf.exp(x),
        "GELU": lambda x, y: tf.nn.gelu(x),
        "HARD_SWISH": lambda x, y: y * tf.nn.relu6(y + 3) / 6,
        "LEAKY_RELU": lambda x, y: tf.nn.leaky_relu(x),
        "LOG": lambda x, y: tf.math.log(x + 3),
        "LOGISTIC": lambda x, y: tf.sigmoid(y),
        "LOG_SOFTMAX": lambda x, y: tf.nn.log_softmax(x),
        "L2_NORMALIZATION": lambda x, y: tf.math.l2_normalize(x, -1),
        "PRELU": lambda x, y: tf.nn.relu(y) - floats(4) * tf.nn.relu(-y),
        "RELU": lambda x, y: tf.nn.relu(x),
        "RELU6": lambda x, y: tf.nn.relu6(y),
        "RSQRT": lambda x, y: tf.math.rsqrt(x + 3),
        "SOFTMAX": lambda x, y: tf.nn.softmax(x),
        "SQRT": lambda x, y: tf.sqrt(x + 3),
        "TANH": lambda x, y: tf.tanh(x),
    },
    "data_movement": {
        "AVERAGE_POOL_2D": lambda x, y: tf.nn.avg_pool2d(x, 2, 2, "SAME"),
        "MAX_POOL_2D": lambda x, y: tf.nn.max_pool2d(x, 3, 2, "SAME"),
        "CONCATENATION": lambda x, y: tf.concat([x, y, floats(*SHAPE)], 3),
        "PACK": lambda x, y: tf.stack([x, y]),
        "PAD": lambda x, y: tf.pad(y, PADDINGS),
        "PADV2": lambda x, y: tf.pad(x, PADDINGS, constant_values=3.0),
        "MIRROR_PAD": lambda x, y: tf.pad(y, PADDINGS, "REFLECT"),
        "TRANSPOSE": lambda x, y: tf.transpose(y, [0, 3, 1, 2]),
        "SPLIT": lambda x, y: tf.split(y, 2, 1)[1],
        "UNPACK": lambda x, y: tf.unstack(y, axis=3)[2],
        "STRIDED_SLICE": lambda x, y: y[:, ::2],
        "GATHER": lambda x, y: tf.gather(y, [3, 1, 4], axis=1),
        "TILE": lambda x, y: tf.tile(y, [1, 2, 1, 1]),
        "REVERSE_V2": lambda x, y: tf.reverse(y, [1]),
        "SPACE_TO_BATCH_ND": lambda x, y: tf.space_to_batch(y, [2, 2], [[1, 1], [2, 0]]),
        "BATCH_TO_SPACE_ND": lambda x, y: tf.batch_to_space(y, [2, 1], [[1, 1], [0, 0]]),
        "DEPTH_TO_SPACE": lambda x, y: tf.nn.depth_to_space(y, 2),
        "SPACE_TO_DEPTH": lambda x, y: tf.nn.space_to_depth(y, 2),
        "RESIZE_BILINEAR": lambda x, y: tf.image.resize(y, [13, 11]),
        "RESIZE_NEAREST_NEIGHBOR": lambda x, y: tf.image.resize(y, [13, 11], "nearest"),
        "SELECT_V2": lambda x, y: tf.where(floats(8, 4) > 0, x, y),
    },
}
MODES = {"int8": ("int8", TensorType.INT8, 28), "uint8": ("uint8", TensorType.UINT8, 28)}
MODES["int16x8"] = ("int16", TensorType.INT16, 38)


def create_inputs(seed):
    return floats(*SHAPE, seed=seed), floats(*SHAPE, low=-1, high=7, seed=seed + 1)


CALIBRATION = [dict(zip(("x0", "x1"), create_inputs(seed))) for seed in range(10, 50, 2)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_op(check, family, mode):
    ops, (interface, code, min_snr_db) = FAMILIES[family], MODES[mode]
    source = Source(check, lambda x, y: [op(x, y) for op in ops.values()], *create_inputs(0))
    file = source.quantize(mode, calibration=CALIBRATION, input_type=interface, output_type=interface)
    noisy = {name: db for name, db in zip(ops, file.measure_snr_db(*create_inputs(0))) if db < min_snr_db}
    assert not noisy
    assert not file.report["guarded_layers"]
    in_floats = {layer["operator"] for layer in file.report["float_layers"]}
    for name in ops.keys() - in_floats:
        assert all(tensors[-1].type == code for tensors in file.get_operator_tensors(name)), name


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_needs_no_floats(check, family):
    ops = FAMILIES[family]
    source = Source(check, lambda x, y: [op(x, y) for op in ops.values()], *create_inputs(0))
    file = source.quantize("int8", calibration=CALIBRATION, input_type="int8", output_type="int8", integers_only=True)
    assert not {name: db for name, db in zip(ops, file.measure_snr_db(*create_inputs(0))) if db < 28}
    assert "DEQUANTIZE" not in file.result.operators


@pytest.mark.parametrize("mode", MODES)
def test_a_large_bias_beside_tiny_weights_does_not_overflow(check, mode):
    kernel = create_weights(8, 4) * np.float32([1e-9, 1, 0, 1e-6])
    source = Source(check, lambda x: x @ kernel + np.float32([2, 0, -1, 1]), floats(4, 8))
    file = source.quantize(mode, calibration=create_samples((4, 8)), accuracy_guard=False)
    assert file.measure_snr_db(floats(4, 8))[0] > 35


@pytest.mark.parametrize("mode", MODES)
def test_scales_that_would_abort_the_runtime_stay_in_floats(check, mode):
    """The first two results are far smaller than their operands' steps, and the third is always zero."""
    cancelling = np.float32([[1e3], [-1e3]])

    def apply_model(x, y):
        return [x - y, tf.concat([x, y], 1) @ cancelling, tf.nn.relu(x @ np.ones((1, 3), np.float32) - 1e4)]

    pairs = [(x := floats(16, 1, seed=seed), x + floats(16, 1, seed=seed + 50) * 1e-5) for seed in range(9)]
    file = Source(check, apply_model, *pairs[0]).quantize(mode, calibration=pairs[1:], accuracy_guard=False)
    assert any("too far apart" in layer["reason"] for layer in file.report["float_layers"])
    assert not file.run(*pairs[0])[2].any()
    assert file.measure_snr_db(*pairs[0])[0] > 30


@pytest.mark.parametrize("penalty", [-1e4, -1e9, float(np.finfo(np.float32).min)])
@pytest.mark.parametrize("integers_only", [False, True])
def test_attention_mask_does_not_widen_the_score_range(check, penalty, integers_only):
    def apply_attention(x, mask):
        return tf.nn.softmax(tf.matmul(x, x[:, ::-1], transpose_b=True) + (1 - mask) * penalty) @ x

    def sample(seed):
        return floats(1, 6, 4, seed=seed) / 2, np.float32(np.arange(6) < 3 + seed % 3).reshape(1, 1, 6)

    calibration = [sample(seed) for seed in range(1, 17)]
    file = Source(check, apply_attention, *sample(0)).quantize(
        "int8", calibration=calibration, accuracy_guard=False, integers_only=integers_only
    )
    assert file.measure_snr_db(*sample(0))[0] > 28


def test_floats_that_become_indices_stay_exact(check):
    table = floats(3000, 8)
    ids = [np.float32(np.random.default_rng(seed).integers(0, 3000, (1, 20))) for seed in range(5)]
    source = Source(check, lambda x: tf.gather(table, tf.cast(tf.reshape(x, [-1]) + 0.25, tf.int32)), ids[0])
    file = source.quantize("int8", calibration=[[x] for x in ids[1:]], accuracy_guard=False)
    assert file.measure_snr_db(ids[0])[0] > 40
    assert file.result.bytes < table.nbytes / 3


def test_a_nearest_resize_picks_tensorflows_pixels(check):
    """LiteRT's 8-bit kernel accumulates index errors at these sizes."""
    x = floats(1, 1, 500, 1)
    source = Source(check, lambda x: tf.compat.v1.image.resize_nearest_neighbor(x * 2, [1, 1999]), x)
    assert source.quantize("int8", calibration=[[x]], accuracy_guard=False).measure_snr_db(x)[0] > 35
