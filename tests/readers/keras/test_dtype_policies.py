"""Layers with an integer `dtype` policy compute what Keras's `predict` computes, or are rejected."""

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from tests.oracle import assert_matches, floats, run_litert
from tests.readers.keras.oracle import build_model, is_keras3

IMAGES = floats(2, 4, 6, 3, low=0, high=200)


def assert_matches_predict(model, x, matches):
    """Unlike an eager call, `predict` casts the input of a Keras 3 preprocessing layer to its policy."""
    result = batchconv.convert(matches.save(model), matches.directory / "model.tflite", verify=False)
    actual = run_litert(result.output, {"x0": x})
    outputs = tf.nest.flatten(model.predict(x, verbose=0))
    for endpoint, expected in zip(result.signatures["serving_default"].outputs, outputs, strict=True):
        assert actual[endpoint.name].dtype == expected.dtype, endpoint.name
        assert_matches(actual[endpoint.name], expected)


@pytest.mark.parametrize("input_dtype", ["float32", "uint8"])
@pytest.mark.parametrize("policy", ["uint8", "int32", "int64"])
def test_preprocessing_layers_compute_in_the_policy(keras, assert_matches_keras, policy, input_dtype):
    layers = [
        keras.layers.Rescaling(2.5, 1.5, dtype=policy),
        keras.layers.Resizing(3, 8, "nearest", dtype=policy),
        keras.layers.CenterCrop(2, 3, dtype=policy),
        keras.layers.RandomFlip(dtype=policy),
    ]
    x = IMAGES.astype(input_dtype)
    assert_matches_predict(build_model(keras, lambda x: [layer(x) for layer in layers], x), x, assert_matches_keras)


def test_only_keras_3_autocasts_to_an_integer_policy(keras, assert_matches_keras):
    def apply_layers(x):
        names = ["Identity", "Flatten", "ReLU", "ZeroPadding2D", "UpSampling2D", "GlobalMaxPooling2D"]
        outputs = [getattr(keras.layers, name)(dtype="int32")(x) for name in names]
        return outputs + [getattr(keras.layers, name)(dtype="int32")([x, x]) for name in ("Add", "Concatenate")]

    assert_matches_predict(build_model(keras, apply_layers, IMAGES), IMAGES, assert_matches_keras)


def test_rejects_inexact_computation_under_an_integer_policy(keras, assert_matches_keras):
    layers = [keras.layers.Resizing(3, 8, dtype="uint8"), keras.layers.CenterCrop(8, 8, dtype="int32")]
    if is_keras3(keras):
        layers += [
            keras.layers.Dense(2, kernel_initializer="ones", dtype="int32"),
            keras.layers.Normalization(mean=1.5, variance=4.5, dtype="int32"),
            keras.layers.Discretization([1.5], dtype="int32"),
        ]
    for layer in layers:
        with pytest.raises(batchconv.ConversionError, match=r"dtype policy u?int\d+ is not supported"):
            batchconv.convert(
                assert_matches_keras.save(build_model(keras, layer, IMAGES)),
                assert_matches_keras.directory / "model.tflite",
            )


def test_rejects_integer_weights(keras, assert_matches_keras):
    layer = keras.layers.Embedding(4, 2, embeddings_initializer="ones", dtype="int32")
    with pytest.raises(batchconv.ConversionError, match="'embeddings' has dtype int32"):
        batchconv.convert(
            assert_matches_keras.save(build_model(keras, layer, np.int32([[1]]))),
            assert_matches_keras.directory / "model.tflite",
        )
