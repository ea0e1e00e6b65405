"""A model that tests for NaN or infinity sees TensorFlow's values, and no other model gets extra operators."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import batchconv
from batchconv import interpreter as graph_interpreter
from batchconv import readers
from batchconv.options import Options
from batchconv.pipeline import run_pipeline
from tests.oracle import floats, run_litert
from tests.readers.tensorflow.importers.case_tables import f32

FLOAT_MAX = np.finfo(np.float32).max
SPECIAL_VALUES = f32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -3, 2, 100, -100, 1e30, -1e30])
# Long enough for the vectorized loops of the kernels, and for their remainders.
VECTOR = np.tile(SPECIAL_VALUES, 3)
OPERAND_VALUES = f32([*SPECIAL_VALUES, FLOAT_MAX, -FLOAT_MAX])

UNARY_FUNCTIONS = """log log1p exp expm1 sqrt rsqrt square reciprocal tanh sigmoid sin cos tan asin acos atan sinh cosh
asinh acosh atanh erf erfc softplus softsign floor ceil round sign abs negative"""


def classify(x):
    return [tf.math.is_nan(x), tf.math.is_inf(x), tf.math.is_finite(x), tf.equal(x, np.inf)]


def create_image():
    """A batch whose images hold NaN, one infinity, infinities of both signs, and only finite values."""
    image = floats(4, 4, 4, 3)
    image[0, 1, 1, 0], image[1, 2, 2, 1], image[2, 0, 0, :2] = np.nan, np.inf, [np.inf, -np.inf]
    return image


@pytest.mark.parametrize("name", UNARY_FUNCTIONS.split())
def test_unary_function(check, name):
    check(lambda x: classify(getattr(tf.math, name)(x)), VECTOR)


@pytest.mark.parametrize("name", ["relu", "relu6", "elu", "selu", "leaky_relu", "gelu", "silu"])
def test_activation(check, name):
    check(lambda x: classify(getattr(tf.nn, name)(x)) + classify(getattr(tf.nn, name)(x + 1)), VECTOR)


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "maximum", "minimum", "squared_difference"])
def test_binary_function(check, name):
    function = getattr(tf.math, name)
    x, y = (np.ascontiguousarray(grid) for grid in np.meshgrid(OPERAND_VALUES, OPERAND_VALUES))
    check(lambda x, y: [classify(function(x, other)) for other in (y, y[0], x, 0.0, 2.0)], x, y)


def test_power(check):
    check(lambda x, y: [classify(x**exponent) for exponent in (y, 3, 2, -1, 1.5)], VECTOR, f32([[0.5], [-2], [0]]))


LAYERS = {
    "dense": lambda x: tf.nn.relu(tf.matmul(x, floats(3, 5)) + floats(5)),
    "matmul": lambda x: tf.matmul(x, x, transpose_b=True),
    "convolution": lambda x: tf.nn.conv2d(x, floats(2, 2, 3, 5), 1, "VALID") + floats(5),
    "depthwise": lambda x: tf.nn.relu6(tf.nn.depthwise_conv2d(x, floats(2, 2, 3, 1), [1] * 4, "VALID")),
    "transposed": lambda x: tf.nn.conv2d_transpose(x, floats(2, 2, 2, 3), [4, 8, 8, 2], 2, "VALID"),
    "average_pool": lambda x: tf.nn.avg_pool2d(x, 2, 2, "VALID"),
    "max_pool": lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID"),
    "softmax": tf.nn.softmax,
    "log_softmax": tf.nn.log_softmax,
    "l2_normalize": lambda x: tf.math.l2_normalize(x, -1),
    "sum": lambda x: tf.reduce_sum(x, -1),
    "mean": lambda x: tf.reduce_mean(x, [1, 2]),
    "max": lambda x: tf.reduce_max(x, -1),
    "max_of_infinities": lambda x: tf.reduce_max(x - np.inf, -1),
    "min": lambda x: tf.reduce_min(x, [1, 2], keepdims=True),
    "logsumexp": lambda x: tf.reduce_logsumexp(x, -1),
    "zero_gate": lambda x: tf.sigmoid(x) * 0,
    "clip": lambda x: tf.clip_by_value(x, -1, 1),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_layer(check, layer):
    check(lambda x: classify(layer(x)), create_image())


def impute_logarithm(x):
    y = tf.math.log(x * 2)
    return tf.where(tf.math.is_finite(y), y, 0.0)


@pytest.mark.parametrize("shape", [None, [None, None]])
@pytest.mark.parametrize("target_runtime", [None, "2.13"])
def test_dynamic_shapes(check, shape, target_runtime):
    check(impute_logarithm, VECTOR.reshape(3, -1), shapes=[shape], target_runtime=target_runtime)


def test_self_comparison(check):
    check(lambda x: [tf.not_equal(y := tf.exp(x), y), tf.equal(z := tf.sqrt(x), z)], VECTOR)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_half_precision(check, dtype):
    check(lambda x: classify(tf.math.log(tf.cast(x, dtype))), VECTOR)


def test_narrowed_float64(check):
    check(lambda x: classify(tf.math.log(x) * 2), VECTOR.astype(np.float64), allow_float64_narrowing=True)


def test_value_crosses_calls_in_a_variable(check):
    state = tf.Variable(np.ones_like(VECTOR))

    def compute_outputs(x):
        was_nan = tf.math.is_nan(state)
        state.assign(tf.exp(x))
        return was_nan

    source, _, _ = check.export(compute_outputs, [VECTOR], form="saved_model")
    result = batchconv.convert(source, source.with_suffix(".tflite"))
    runner = Interpreter(model_path=result.output).get_signature_runner()
    assert not runner(x0=VECTOR)["y0"].any()
    np.testing.assert_array_equal(runner(x0=VECTOR)["y0"], np.isnan(VECTOR))


def test_layer_with_float16_weights(check):
    def compute_outputs(x):
        return classify(tf.nn.conv2d(x, floats(2, 2, 3, 512), 1, "VALID") + floats(512))

    check(compute_outputs, create_image(), quantize="float16")


def test_float16_overflow(check):
    check(lambda x: classify(tf.cast(x * x / 100, tf.float32)), np.float16([1, 300, 200]))


def test_values_cross_branches_and_loops(check):
    def compute_outputs(x, count):
        produced = tf.cond(count > 0, lambda: tf.math.log(x), lambda: x / 0)
        logarithm = tf.math.log(x + 1)
        consumed = tf.cond(count > 0, lambda: tf.math.is_nan(logarithm), lambda: tf.math.is_inf(logarithm))
        # The tested value receives the logarithm one iteration after it is computed.
        carried = tf.while_loop(lambda i, *_: i < count, lambda i, y, _: (i + 1, tf.math.log(y), y), [0, x, x])[2]
        return classify(produced), consumed, classify(carried)

    check(compute_outputs, VECTOR, np.int32(2), also=[(VECTOR, np.int32(0))])


@pytest.mark.parametrize("quantize", ["float16", "dynamic"])
def test_quantized_model(check, quantize):
    def compute_outputs(x):
        return tf.matmul(impute_logarithm(x), floats(42, 64))

    result = check(compute_outputs, VECTOR[None], quantize=quantize, tolerance=0.05)
    assert np.isfinite(run_litert(result.output, {"x0": VECTOR[None]})["y0"]).all()


@pytest.mark.parametrize("function", [tf.identity, tf.math.log, lambda x: x * 3 + 1])
def test_int8_model_imputes_in_float(check, function):
    def compute_outputs(x):
        return tf.where(tf.math.is_nan(y := function(x)), 0.0, y) @ floats(4, 8)

    calibration = [{"x0": floats(1, 4, low=0.1, seed=seed)} for seed in range(200)]
    check(compute_outputs, f32([[1, np.nan, 1.5, 0.5]]), quantize="int8", calibration=calibration, tolerance=0.05)


@pytest.mark.parametrize("nan_replacement", [-np.inf, -FLOAT_MAX, FLOAT_MAX])
@pytest.mark.parametrize("name", ["dense", "matmul", "convolution", "depthwise", "average_pool", "clip", "max"])
def test_kernels_that_clamp_nan(check, name, nan_replacement):
    """Simulates the processors whose minimum and maximum instructions return the bound for NaN."""

    def clamp_nan(node, value):
        is_exact = not node.inputs or node.op.moves_data or node.op.name in ("NEG", "ABS")
        return value if is_exact or node.dtype != np.float32 else np.nan_to_num(value, nan=nan_replacement)

    image = create_image()
    source, options, run_tensorflow = check.export(lambda x: classify(LAYERS[name](x) / x[:, :1, :1, :1]), [image])
    (graph,) = run_pipeline(readers.identify(source), Options(**options)).finished.signatures.values()
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            graph_interpreter.Interpreter(observer=clamp_nan).run(graph, [image]), run_tensorflow(image)
        )


def test_only_tested_tensors_get_operators(check):
    def compute_outputs(x):
        return tf.math.log(tf.exp(tf.where(tf.math.is_nan(x), 0.0, x)) + 1)

    result = check(compute_outputs, f32([1, np.nan]))
    assert result.operators == {
        "NOT_EQUAL": 1,
        "SELECT_V2": 1,
        "EXP": 1,
        "ADD": 1,
        "LOG": 1,
    }


def test_logsumexp_is_not_a_test(check):
    result = check(lambda x: tf.reduce_logsumexp(tf.matmul(x, floats(4, 5)), -1), floats(3, 4))
    assert (result.operators["FULLY_CONNECTED"], result.operators["SELECT_V2"]) == (1, 1)
