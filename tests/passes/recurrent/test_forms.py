"""Each form of a recurrent layer computes what TensorFlow does, in LiteRT and in TFLite Micro."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import batchconv

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
STEP_COUNT, FEATURE_COUNT, UNIT_COUNT = 6, 3, 4
LAYERS = {
    "sequence": lambda: [keras.layers.LSTM(UNIT_COUNT, return_sequences=True)],
    "last_step": lambda: [keras.layers.LSTM(UNIT_COUNT, use_bias=False), keras.layers.Dense(2)],
    "bidirectional": lambda: [keras.layers.Bidirectional(keras.layers.LSTM(UNIT_COUNT, return_sequences=True))],
    "stacked": lambda: [keras.layers.LSTM(5, return_sequences=True), keras.layers.LSTM(UNIT_COUNT)],
    "gru": lambda: [keras.layers.GRU(UNIT_COUNT, return_sequences=True)],
    "masked": lambda: [keras.layers.Masking(), keras.layers.LSTM(UNIT_COUNT)],
    "relu": lambda: [keras.layers.LSTM(UNIT_COUNT, activation="relu")],
}
FUSED_COUNTS = {"sequence": 1, "last_step": 1, "bidirectional": 2, "stacked": 2}


def generate_floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def save_keras_model(tmp_path, kind, shape=(1, STEP_COUNT, FEATURE_COUNT)):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(batch_shape=shape), *LAYERS[kind]()])
    model.save(tmp_path / "model.keras")
    return model, tmp_path / "model.keras"


def save_function(tmp_path, function, x):
    signature = tf.function(function).get_concrete_function(tf.TensorSpec(x.shape))
    tf.saved_model.save(tf.Module(), str(tmp_path / "model"), signature)
    return tmp_path / "model"


def run_litert(path, *calls):
    runner = Interpreter(str(path)).get_signature_runner()
    (name,) = runner.get_input_details()
    return [next(iter(runner(**{name: x}).values())) for x in calls]


def run_micro(path, *calls, arena_size=1 << 20):
    interpreter = pytest.importorskip("tflite_micro").runtime.Interpreter.from_file(str(path), arena_size=arena_size)
    outputs = []
    for x in calls:
        interpreter.set_input(x, 0)
        interpreter.invoke()
        outputs.append(interpreter.get_output(0).copy())
    return outputs


def create_calibration(shape):
    return [[x] for x in generate_floats(32, *shape, seed=1)]


def compute_snr_db(actual, expected):
    return 10 * np.log10(np.mean(np.square(expected)) / np.mean(np.square(actual - expected)))


@pytest.mark.parametrize("kind", LAYERS)
def test_each_form_matches_keras_on_every_call(tmp_path, kind):
    x = generate_floats(2, STEP_COUNT, FEATURE_COUNT)
    x[0, 2] = 0
    model, source = save_keras_model(tmp_path, kind, x.shape)
    expected = np.asarray(model(x))
    for form in ("unrolled", "loop", "fused"):
        result = batchconv.convert(source, output := tmp_path / f"{form}.tflite", recurrent=form)
        is_fused = form == "fused" and kind in FUSED_COUNTS
        assert result.verification.status == "verified"
        assert result.operators.get(LSTM, 0) == (FUSED_COUNTS[kind] if is_fused else 0)
        assert ("WHILE" in result.operators) == (form != "unrolled" and not is_fused)
        assert any("is not fused" in warning for warning in result.warnings) == (form == "fused" and not is_fused)
        assert form != "unrolled" or result.operators.keys().isdisjoint({"GATHER", "DYNAMIC_UPDATE_SLICE"})
        np.testing.assert_allclose(run_litert(output, x, x), [expected] * 2, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "form"),
    [("sequence", "loop"), ("sequence", "unrolled"), ("bidirectional", "auto"), ("stacked", "auto"), ("gru", "auto")],
)
def test_integer_forms_run_in_micro(tmp_path, kind, form):
    x = generate_floats(1, STEP_COUNT, FEATURE_COUNT)
    model, source = save_keras_model(tmp_path, kind)
    options = {"quantize": "int8", "calibration": create_calibration(x.shape), "integers_only": True}
    result = batchconv.convert(source, output := tmp_path / "out.tflite", target="micro", recurrent=form, **options)
    assert result.operators["DEQUANTIZE"] == 1
    first, second = run_micro(output, x, x)
    np.testing.assert_array_equal(first, second)
    assert compute_snr_db(first, np.asarray(model(x))) > 20


def test_int8_lstm_fits_a_small_arena(tmp_path):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((28, 28)), keras.layers.LSTM(32, return_sequences=True)])
    model.save(source := tmp_path / "model.keras")
    x, output = generate_floats(1, 28, 28), tmp_path / "out.tflite"
    batchconv.convert(source, output, target="micro", quantize="int8", calibration=create_calibration(x.shape))
    for actual in run_micro(output, x, x, arena_size=9500):
        assert compute_snr_db(actual, np.asarray(model(x))) > 25


def test_rounding_that_accumulates_in_an_integer_loop_is_accepted(tmp_path):
    weights = generate_floats(16, 16, seed=2) * 0.6  # the recurrence amplifies differences

    def run_steps(x):
        return tf.while_loop(lambda step, _: step < 40, lambda step, y: (step + 1, tf.tanh(y @ weights)), [0, x])[1]

    source = save_function(tmp_path, run_steps, generate_floats(1, 16))
    options = {"quantize": "int8", "calibration": create_calibration((1, 16)), "accuracy_guard": False}
    result = batchconv.convert(source, tmp_path / "out.tflite", recurrent="loop", **options)
    assert result.verification.status == "verified"


def test_cpu_target_keeps_the_loop(tmp_path):
    _, source = save_keras_model(tmp_path, "sequence")
    assert batchconv.convert(source, tmp_path / "out.tflite").operators["WHILE"] == 1


def test_unrolled_steps_share_quantized_weights(tmp_path):
    _, source = save_keras_model(tmp_path, "sequence")
    options = {"quantize": "int8", "calibration": create_calibration((1, STEP_COUNT, FEATURE_COUNT))}
    batchconv.convert(source, output := tmp_path / "out.tflite", recurrent="unrolled", **options)
    shapes = [tuple(tensor["shape"]) for tensor in Interpreter(str(output)).get_tensor_details()]
    assert shapes.count((4 * UNIT_COUNT, UNIT_COUNT)) == 1


def run_lstm_loop(x, *, step_count=STEP_COUNT, initial=0.0, peephole=0.0, reverse=False, result="hidden"):
    """TensorFlow 1's cell: one matrix for the input and the state, the gate order i, g, f, o, and a forget bias."""
    weights = generate_floats(FEATURE_COUNT + UNIT_COUNT, 4 * UNIT_COUNT, seed=2)

    def run_step(step, hidden, cell):
        row = tf.gather(x, STEP_COUNT - 1 - step if reverse else step)
        i, g, f, o = tf.split(tf.concat([row, hidden], 1) @ weights + 0.25, 4, 1)
        cell = cell * tf.sigmoid(f + 1) + tf.tanh(g) * tf.sigmoid(i + peephole * cell if peephole else i)
        return step + 1, tf.tanh(cell) * tf.sigmoid(o), cell

    state = tf.fill([2, UNIT_COUNT], initial)
    _, hidden, cell = tf.while_loop(lambda step, *_: step < step_count, run_step, [0, state, state])
    return hidden if result == "hidden" else cell


@pytest.mark.parametrize(
    "variant", [{}, {"step_count": 4}, {"initial": 0.5}, {"peephole": 0.5}, {"reverse": True}, {"result": "cell"}]
)
def test_only_an_exact_lstm_is_fused(tmp_path, variant):
    x = generate_floats(STEP_COUNT, 2, FEATURE_COUNT)
    source = save_function(tmp_path, lambda x: run_lstm_loop(x, **variant), x)
    result = batchconv.convert(source, output := tmp_path / "out.tflite", target="micro")
    assert (LSTM in result.operators) == (not variant)
    np.testing.assert_allclose(run_micro(output, x, x), [run_lstm_loop(x, **variant)] * 2, atol=1e-5)


def run_until_large(x):
    return tf.while_loop(lambda y: tf.reduce_sum(y * y) < 100, lambda y: [y * 2 + 1], [x])[0]


def run_many_steps(x):
    return tf.while_loop(lambda step, _: step < 50_000, lambda step, y: (step + 1, y * 0.5 + 1), [0, x])[1]


@pytest.mark.parametrize("function", [run_until_large, run_many_steps])
def test_unknown_or_large_trip_count_keeps_the_loop(tmp_path, function):
    source = save_function(tmp_path, function, generate_floats(3))
    result = batchconv.convert(source, tmp_path / "out.tflite", recurrent="unrolled", verify=False)
    assert result.operators["WHILE"] == 1
    assert any("the trip count is not a constant of at most" in warning for warning in result.warnings)


def test_unrolling_nested_loops_and_a_partly_written_list(tmp_path):
    def write_even_rows(x):
        def run_step(step, rows):
            row = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.sin(y)), [0, tf.gather(x, step)])[1]
            return step + 2, rows.write(step, row)

        rows = tf.TensorArray(tf.float32, 5, element_shape=[3])
        return tf.while_loop(lambda step, _: step < 5, run_step, [0, rows])[1].stack()

    x = generate_floats(5, 3)
    result = batchconv.convert(
        save_function(tmp_path, write_even_rows, x), tmp_path / "out.tflite", recurrent="unrolled"
    )
    assert "WHILE" not in result.operators
    expected = np.sin(np.sin(x)) * (np.arange(5) % 2 == 0)[:, None]
    np.testing.assert_allclose(run_litert(tmp_path / "out.tflite", x), [expected], atol=1e-5)


def test_unrolling_a_list_of_one_element(tmp_path):
    x = generate_floats(1, 3)
    source = save_function(tmp_path, lambda x: tf.map_fn(tf.sin, x), x)
    result = batchconv.convert(source, output := tmp_path / "out.tflite", recurrent="unrolled")
    assert result.operators.keys().isdisjoint({"WHILE", "DYNAMIC_UPDATE_SLICE"})
    np.testing.assert_allclose(run_litert(output, x), [np.sin(x)], atol=1e-5)


def remove_state_reset(path):
    """Turn the file at `path` into what TensorFlow writes: a fused LSTM whose state persists between calls."""
    from tensorflow.lite.tools import flatbuffer_utils

    model = flatbuffer_utils.read_model(str(path))
    model.subgraphs[0].operators = model.subgraphs[0].operators[-1:]
    model.subgraphs[0].operators[0].builtinOptions.cellClip = 0.5
    flatbuffer_utils.write_model(model, str(path))


@pytest.mark.parametrize("is_stateful", [False, True])
def test_fused_source_keeps_its_state_semantics(tmp_path, is_stateful):
    _, keras_path = save_keras_model(tmp_path, "sequence")
    batchconv.convert(keras_path, source := tmp_path / "fused.tflite", recurrent="fused")
    if is_stateful:
        remove_state_reset(source)
    x, output = generate_floats(1, STEP_COUNT, FEATURE_COUNT), tmp_path / "out.tflite"
    expected = run_litert(source, x, x)
    assert np.array_equal(*expected) != is_stateful
    for options in ({}, {"recurrent": "loop"}, {"recurrent": "unrolled"}, {"target": "gpu"}):
        assert (LSTM in batchconv.convert(source, output, **options).operators) == (not options)
        np.testing.assert_allclose(run_litert(output, x, x), expected, atol=1e-5)
    options = {"quantize": "int8", "calibration": create_calibration(x.shape), "integers_only": True}
    assert batchconv.convert(source, output, target="micro", **options).operators[LSTM] == 1
    assert compute_snr_db(np.array(run_micro(output, x, x)), np.array(expected)) > 20


def test_int8_fused_source_is_expanded(tmp_path):
    x, (_, keras_path) = generate_floats(1, STEP_COUNT, FEATURE_COUNT), save_keras_model(tmp_path, "sequence")
    source, output = tmp_path / "fused.tflite", tmp_path / "out.tflite"
    batchconv.convert(keras_path, source, recurrent="fused", quantize="int8", calibration=create_calibration(x.shape))
    assert LSTM not in batchconv.convert(source, output, recurrent="unrolled").operators
    np.testing.assert_allclose(run_litert(output, x), run_litert(source, x), atol=0.02)
