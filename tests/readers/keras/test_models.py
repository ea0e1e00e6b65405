"""Layer connectivity, weight binding and the model interface."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import batchconv
from tests.oracle import assert_matches, floats, run_litert
from tests.readers.keras.oracle import build_model, initialize_random_weights, is_keras3

X = floats(2, 3)


def get_names(endpoints):
    return [endpoint.name for endpoint in endpoints]


def test_nested_models_called_twice_and_partly_frozen(keras, assert_matches_keras):
    L = keras.layers
    frozen = keras.Sequential([keras.Input((3,)), L.BatchNormalization(), L.Dense(3), L.BatchNormalization()])
    frozen.trainable = False
    deferred = keras.Sequential([L.Dense(3, trainable=False), L.BatchNormalization(), L.Dense(3)])
    inner = build_model(keras, lambda x: [L.Dense(3)(frozen(x)), deferred(deferred(x))], X)

    def build(x):
        first, second = inner(x)
        return [*inner(L.Add()([first, second])), first]

    assert_matches_keras(build_model(keras, build, X), X)


def test_a_layer_shared_between_nested_models(keras, assert_matches_keras):
    L = keras.layers
    shared = L.Dense(3)
    left, right = (build_model(keras, lambda x: L.Dense(3)(shared(x)), X) for _ in range(2))
    both = build_model(keras, lambda x: right(left(x)), X)
    assert_matches_keras(build_model(keras, lambda x: L.Dense(2)(shared(both(x))), X), X)


def test_sequential_built_by_its_first_call(keras, assert_matches_keras):
    model = keras.Sequential([keras.layers.Dense(4, "relu"), keras.layers.Dense(2)])
    model.build((None, 3))
    assert_matches_keras(model, X)


def test_dictionary_outputs_keep_their_keys(keras, assert_matches_keras):
    model = build_model(keras, lambda x: {"z": keras.layers.Dense(1)(x), "a": keras.layers.Dense(2)(x)}, X)
    assert get_names(assert_matches_keras(model, X).signatures["serving_default"].outputs) == ["a", "z"]


def test_input_shapes_option(keras, assert_matches_keras):
    model = build_model(keras, keras.layers.Dense(2), X)
    assert assert_matches_keras(model, X, input_shapes={"x0": [2, 3]}).signatures["serving_default"].inputs[
        0
    ].shape == [2, 3]
    with pytest.raises(batchconv.ConversionError, match="contradicts"):
        assert_matches_keras(model, X, input_shapes={"x0": [2, 4]})
    with pytest.raises(batchconv.ConversionError, match="Did you mean 'x0'"):
        assert_matches_keras(model, X, input_shapes={"X0": [2, 3]})


def test_subgraph_extraction_excludes_lambda(keras, assert_matches_keras, tmp_path):
    L = keras.layers
    head, middle = L.Dense(4, name="head"), L.Lambda(lambda x: x * 2, name="double")
    tail = L.Dense(2, name="tail")
    initialize_random_weights(model := build_model(keras, lambda x: tail(middle(head(x))), X))
    path, output = assert_matches_keras.save(model), tmp_path / "cut.tflite"
    with pytest.raises(batchconv.ConversionError, match=r"Lambda 'double'.*never runs.*SavedModel"):
        batchconv.convert(path, output)
    batchconv.convert(path, output, outputs=["head"], verify=False)
    assert_matches(run_litert(output, {"x0": X})["head"], head(X))
    batchconv.convert(path, output, inputs=["double"], input_shapes={"double": [-1, 4]}, verify=False)
    assert_matches(run_litert(output, {"double": floats(3, 4)})["tail"], tail(floats(3, 4)))


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_reports_all_custom_layers_in_one_run(keras, assert_matches_keras, suffix):
    class Twice(keras.layers.Layer):
        def call(self, x):
            return x * 2

    class Attention(Twice):
        """Has the name of a built-in layer."""

    def apply_custom_activation(x):
        return x

    def build(x):
        return [
            Attention(name="mine")(Twice(name="twice")(x)),
            keras.layers.Dense(2, apply_custom_activation, name="dense")(x),
        ]

    with pytest.raises(batchconv.ConversionError) as caught:
        assert_matches_keras(build_model(keras, build, X), X, suffixes=[suffix])
    assert sorted(problem.origin.name for problem in caught.value.problems) == ["dense", "mine", "twice"]
    assert all("SavedModel" in problem.hint for problem in caught.value.problems)


def test_rejects_dropout_in_training_mode(keras, assert_matches_keras):
    model = build_model(keras, lambda x: keras.layers.Dropout(0.5)(x, training=True), floats(2, 64))
    assert (np.asarray(model(np.ones((2, 64), np.float32), training=False)) == 0).any()
    with pytest.raises(batchconv.ConversionError, match="training=True"):
        assert_matches_keras(model, floats(2, 64))


def test_rejects_quantized_model(keras, assert_matches_keras):
    if not is_keras3(keras):
        pytest.skip("only Keras 3 quantizes")
    model = build_model(keras, keras.layers.Dense(2), X)
    model.quantize("int8")
    with pytest.raises(batchconv.ConversionError, match="quantized"):
        assert_matches_keras(model, X, suffixes=[".keras"], randomize_weights=False)


def test_stateful_layers_persist_state(keras, assert_matches_keras, tmp_path):
    L, steps = keras.layers, floats(3, 2, 4, 3)
    layers = [L.LSTM(2, stateful=True, return_sequences=True), L.GRU(3, stateful=True, name="y")]
    initialize_random_weights(model := keras.Sequential([keras.Input((4, 3), batch_size=2, name="x"), *layers]))
    result = batchconv.convert(assert_matches_keras.save(model), tmp_path / "stateful.tflite")
    run = Interpreter(model_path=result.output).get_signature_runner()
    for x in steps:
        assert_matches(run(x=x)["y"], model(x))
