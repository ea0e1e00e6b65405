import math

import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import floats
from tests.passes.layers import CHANNELS, IMAGE, ROWS, TOKENS, apply_to_output, dense, ones, parametrize_graphs

FC = "FULLY_CONNECTED"
relu, erf, ROOT = tf.nn.relu, tf.math.erf, math.sqrt(2 / math.pi)


def cast_through(x, *dtypes):
    for dtype in dtypes:
        x = tf.cast(x, dtype)
    return x


@parametrize_graphs(
    neutral=(lambda x: tf.tanh((x * 1 + 0) / 1 - 0), ROWS, "TANH"),
    neutral_that_broadcasts=(lambda x: x + np.zeros((2, 1, 1), np.float32), ROWS, "ADD"),
    run_of_constants=(lambda x: ((x * 2 + CHANNELS) / 3 - 1) * CHANNELS + 4, ROWS, "MUL ADD"),
    constants_on_two_axes=(lambda x: x + CHANNELS + floats(3, 1), ROWS, "ADD ADD"),
    constant_after_activation=(lambda x: relu(x + 1) + 1, ROWS, "ADD ADD"),
    rounding_trick=(lambda x: x + 1.5 * 2**23 - 1.5 * 2**23, ROWS, "ADD SUB"),
    integer_division=(lambda x: tf.truncatediv(cast_through(x, tf.int32), 2) * 2, ROWS, "CAST DIV MUL"),
    powers=(lambda x: [x**2, tf.exp(x) ** 0.5, tf.exp(x) ** -0.5, x**-1], ROWS, "SQUARE EXP SQRT RSQRT DIV"),
    reciprocal_root=(lambda x: 1 / tf.sqrt(tf.exp(x)), ROWS, "EXP RSQRT"),
    negations=(lambda x: tf.negative(-x) - -tf.tanh(x), ROWS, "TANH ADD"),
    squared_difference=(lambda x: tf.square(x - CHANNELS), ROWS, "SQUARED_DIFFERENCE"),
    known_difference=(lambda x: tf.math.squared_difference(x, 2) * (x - 2), ROWS, "SUB SQUARE MUL"),
    zero_times_gate=(lambda x: tf.sigmoid(x) * np.zeros(ROWS, np.float32) + tf.tanh(x), ROWS, "TANH"),
    zero_times_anything=(lambda x: tf.exp(x) * 0, ROWS, "EXP MUL"),
    negated_condition=(lambda x: tf.where(~(x > 1), x, 3.0), ROWS, "GREATER SELECT_V2"),
    constant_condition=(lambda x: tf.where(True, tf.tanh(x), x), ROWS, "TANH"),
    exact_casts=(lambda x: cast_through(x, tf.int32, tf.int64, tf.int32, tf.int64, tf.float32), ROWS, "CAST CAST"),
    lossy_cast=(lambda x: cast_through(x, tf.bool, tf.int32, tf.float32), ROWS, "CAST CAST"),
)
def test_arithmetic(assert_optimizes_to, function, shape, operators):
    assert_optimizes_to(function, shape, operators)


def test_more_normalizations_than_there_are_sweeps(check):
    def compute_outputs(x):
        for _ in range(80):
            mean, variance = tf.nn.moments(x, [1], keepdims=True)
            x = (x - mean) * tf.math.rsqrt(variance + 0.001)
        return x

    assert check(compute_outputs, floats(2, 8)).operators["SQUARE"] == 80


def test_size_arithmetic_keeps_its_rounding(check):
    check(lambda x: cast_through(cast_through(x, tf.float32) / 49 * 7, tf.int32), np.arange(200, dtype=np.int32))


ROUNDING_SENSITIVE = {
    "floor": lambda x: tf.floor(x / 49 * 7),
    "pixels": lambda x: tf.cast(tf.reshape((x / 127.5 - 1 + 1) * 127.5, (16, 16)), tf.uint8),
    "logarithm": lambda x: tf.math.log(tf.maximum(-x, -1) + 1 + 1e-10),
    "root": lambda x: tf.sqrt((x / 255 - 1) * -3),
    "divisor": lambda x: 1 / (x - 1 + 1e-10),
    "in a branch": lambda x: (lambda y: tf.cond(x[1] > 0, lambda: tf.floor(y), lambda: y))(x / 49 * 7),
    "after a branch": lambda x: tf.floor(tf.cond(x[1] > 0, lambda: x / 49 * 7, lambda: x)),
    "after a loop": lambda x: tf.floor(
        tf.while_loop(lambda i, y: i < x[1], lambda i, y: (i + 1, y / 49 * 7), [0.0, x])[1]
    ),
    "after a layer": lambda x: tf.math.log(1 - tf.matmul(x[:2, None], ones(1, 2)) + 1e-10),
    "box filter": lambda x: tf.floor(tf.matmul(tf.stack([x] * 7, 1), ones(7, 1)) / 7),
}


@pytest.mark.parametrize("function", ROUNDING_SENSITIVE.values(), ids=ROUNDING_SENSITIVE)
def test_no_reassociation_before_discontinuity_or_singularity(check, function):
    check(function, np.arange(256, dtype=np.float32), verify=False)


@pytest.mark.parametrize(("shape", "operators"), [((3, 4), {"MUL": 1}), ((2, 1, 2, 1, 2, 1, 4), None)])
def test_complex_products(check, shape, operators):
    x, y = ((floats(*dims) + 1j * floats(*dims, seed=1)).astype(np.complex64) for dims in (shape, (4,)))
    result = check(tf.multiply, x, y, verify=False)
    assert result.operators == operators if operators else "REAL" in result.operators


def test_a_cast_through_floats_still_rounds(check):
    check(lambda x: cast_through(x, tf.float32, tf.int32), np.int32([2**24 + 1, 5]))
    check(lambda x: cast_through(x, tf.float64, tf.int64), np.int64([2**53 + 1, 5]))


@parametrize_graphs(
    clip=(lambda x: tf.clip_by_value(x, -1, 1), ROWS, "RELU_N1_TO_1"),
    repeated=(lambda x: relu(tf.nn.relu6(relu(relu(x)))), ROWS, "RELU6"),
    fused_in_two_steps=(lambda x: tf.minimum(tf.maximum(dense(x), 0), 6), ROWS, FC),
    fused_clip=(lambda x: tf.clip_by_value(dense(x), -1, 1), ROWS, FC),
    unit_clip_stays_delegated=(lambda x: tf.clip_by_value(dense(x), 0, 1), ROWS, f"{FC} MINIMUM"),
    never_negative=(lambda x: relu(tf.square(x)), ROWS, "SQUARE"),
    other_bounds=(lambda x: tf.clip_by_value(x, -1, 6), ROWS, "MINIMUM MAXIMUM"),
    crossed_bounds=(lambda x: tf.minimum(relu(x), -1), ROWS, "RELU MINIMUM"),
    also_an_output=(lambda x: apply_to_output(dense(x), relu), ROWS, f"{FC} RELU"),
    prelu=(lambda x: relu(x) + -CHANNELS * relu(-x), IMAGE, "PRELU"),
    prelu_by_abs=(lambda x: relu(x) + CHANNELS * (x - tf.abs(x)) * 0.5, IMAGE, "PRELU"),
    prelu_by_minimum=(lambda x: tf.maximum(x, 0) + CHANNELS * tf.minimum(x, 0), ROWS, "PRELU"),
    leaky=(lambda x: relu(x) - 0.1 * relu(x * -1), ROWS, "LEAKY_RELU"),
    leaky_maximum=(lambda x: tf.maximum(0.2 * x, x), ROWS, "LEAKY_RELU"),
    leaky_select=(lambda x: tf.where(x < 0, x * 0.3, x), ROWS, "LEAKY_RELU"),
    steep_select=(lambda x: tf.where(x < 0, x * 3, x), ROWS, "PRELU"),
    steep_maximum=(lambda x: tf.maximum(2 * x, x), ROWS, "MUL MAXIMUM"),
    capped_negative_part=(lambda x: relu(x) - 0.1 * tf.nn.relu6(-2 * x), ROWS, "RELU MUL MUL SUB"),
    slope_that_broadcasts=(lambda x: relu(x) + CHANNELS * tf.minimum(x, 0), (3, 1), "RELU MINIMUM MUL ADD"),
)
def test_rectifiers(assert_optimizes_to, function, shape, operators):
    assert_optimizes_to(function, shape, operators)


GATED = {
    "erf": (lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2))), "GELU"),
    "erf, halved last": (lambda x: x * (1 + erf(x * math.sqrt(0.5))) / 2, "GELU"),
    "erf, distributed": (lambda x: x * (0.5 + 0.5 * erf(x / math.sqrt(2))), "GELU"),
    "library": (tf.nn.gelu, "GELU"),
    "library, tanh": (lambda x: tf.nn.gelu(x, approximate=True), "GELU"),
    "tanh, factored": (lambda x: 0.5 * x * (1 + tf.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "GELU"),
    "relu6": (lambda x: x * tf.nn.relu6(x + 3) * (1 / 6), "HARD_SWISH"),
    "hard sigmoid": (lambda x: x * (tf.nn.relu6(x + 3) / 6), "HARD_SWISH"),
    "clip": (lambda x: x * tf.clip_by_value(x / 6 + 0.5, 0, 1), "HARD_SWISH"),
}


@pytest.mark.parametrize(("function", "operator"), GATED.values(), ids=GATED)
def test_gated_activations(assert_optimizes_to, function, operator):
    assert_optimizes_to(
        lambda x: [function(x * 0.7), function(x * tf.nn.elu(x))], ROWS, f"MUL ELU MUL {operator} {operator}"
    )


@parametrize_graphs(
    times_another=(lambda x: tf.nn.elu(x) * x * 0.5 * (1 + erf(x / math.sqrt(2))), ROWS, "ELU GELU MUL"),
    rounded_sixth=(lambda x: x * tf.nn.relu6(x + 3) * 0.1667, ROWS, "HARD_SWISH MUL"),
    other_offset=(lambda x: x * tf.nn.relu6(x + 2), ROWS, "ADD MUL"),
    no_cap=(lambda x: x * relu(x + 3), ROWS, "ADD MUL"),
    gate_of_another=(lambda x: tf.nn.elu(x) * tf.nn.relu6(x + 3), ROWS, "ELU ADD MUL"),
    other_cubic=(lambda x: x * (1 + tf.tanh(ROOT * (x + 0.05 * x**3))), ROWS, "POW MUL ADD MUL TANH ADD MUL"),
)
def test_near_gated_activations(assert_optimizes_to, function, shape, operators):
    assert_optimizes_to(function, shape, operators)


def softmax(x, axis=-1):
    powers = tf.exp(x - tf.reduce_max(x, axis, keepdims=True))
    return powers / tf.reduce_sum(powers, axis, keepdims=True)


def layer_norm(x):
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, [2], keepdims=True), CHANNELS, -CHANNELS, 1e-6)


DECOMPOSED_L2 = "SQUARE SUM MAXIMUM RSQRT MUL"


@parametrize_graphs(
    l2=(lambda x: tf.math.l2_normalize(x, -1), IMAGE, "L2_NORMALIZATION"),
    l2_of_tiny_values=(lambda x: tf.math.l2_normalize(x * 1e-7, 1), ROWS, "MUL L2_NORMALIZATION"),
    l2_by_division=(lambda x: x / tf.maximum(tf.sqrt(tf.reduce_sum(x * x, 1, True)), 1e-6), ROWS, "L2_NORMALIZATION"),
    l2_other_axis=(lambda x: tf.math.l2_normalize(x, 0), ROWS, DECOMPOSED_L2),
    l2_other_epsilon=(lambda x: tf.math.l2_normalize(x, 1, 30.0), ROWS, DECOMPOSED_L2),
    l2_pool=(lambda x: tf.sqrt(tf.nn.avg_pool2d(tf.square(x), 3, 2, "SAME")), IMAGE, "L2_POOL_2D"),
    softmax=(softmax, TOKENS, "SOFTMAX"),
    softmax_other_axis=(lambda x: softmax(x, 1), TOKENS, "REDUCE_MAX SUB EXP SUM DIV"),
    softmax_by_columns=(lambda x: tf.exp(x) / tf.reduce_sum(tf.exp(x), 1), (4, 4), "EXP SUM DIV"),
    removable_shift=(lambda x: tf.nn.softmax(x + 1e-9), ROWS, "SOFTMAX"),
    masking_shift=(lambda x: tf.nn.softmax(x - 1e9), ROWS, "SUB SOFTMAX"),
    layer_norm=(layer_norm, (None, 5, 4), "MEAN SUB SQUARE MEAN ADD RSQRT MUL MUL ADD"),
)
def test_normalizations(assert_optimizes_to, function, shape, operators):
    assert_optimizes_to(function, shape, operators)
