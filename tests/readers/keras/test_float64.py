"""float64 tensors, and integers that Keras computes in float64."""

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from tests.oracle import floats, integers
from tests.readers.keras.oracle import build_model, is_keras3

TIMESTAMPS = 1.7e9 + floats(2, 4, 3, low=0, high=60, dtype=np.float64)
REJECTION = "input 'x0'.* --allow-float64-narrowing"


def test_float64_layers_move_data_exactly(keras, assert_matches_keras):
    layers = keras.layers

    def build(x, ids):
        padded = layers.ZeroPadding1D(1, dtype="float64")(layers.Permute((2, 1), dtype="float64")(x))
        joined = layers.Concatenate(dtype="float64")([padded, padded])
        return [layers.Flatten(dtype="float64")(joined), layers.Embedding(10, 2, dtype="float64")(ids)]

    arrays = TIMESTAMPS, integers(2, 3)
    assert_matches_keras(build_model(keras, build, *arrays), *arrays, tolerance=0)


def test_operations_on_float64_are_exact(keras, assert_matches_keras):
    ops = keras.ops if is_keras3(keras) else tf

    def build(x):
        return [x[:, 1:], x > 1.7e9 + 30.5, ops.maximum(x, 1.7e9 + 30.1), ops.argmax(x, 1)]

    assert_matches_keras(build_model(keras, build, TIMESTAMPS), TIMESTAMPS, tolerance=0)


def test_a_float32_layer_casts_its_float64_input(keras, assert_matches_keras):
    x = floats(2, 3, dtype=np.float64)
    assert_matches_keras(build_model(keras, keras.layers.Dense(2), x), x)


@pytest.mark.parametrize("kind", ["operation", "layer", "discretization"])
def test_float64_arithmetic_is_rejected_unless_allowed(keras, assert_matches_keras, kind):
    build = {
        "operation": lambda x: x[:, 1:] - x[:, :-1],
        "layer": keras.layers.Dense(2, dtype="float64"),
        "discretization": keras.layers.Discretization([0.0, 1.0]),
    }[kind]
    x = floats(2, 3, dtype=np.float64)
    model = build_model(keras, build, x)
    with pytest.raises(batchconv.ConversionError, match=REJECTION):
        assert_matches_keras(model, x, suffixes=[".keras"])
    assert_matches_keras(model, x, suffixes=[".keras"], allow_float64_narrowing=True)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_true_division_dtype_matches_keras(keras, assert_matches_keras, dtype):
    x = integers(2, 3, low=1, high=2**31 - 1, dtype=dtype)
    assert_matches_keras(build_model(keras, lambda x: x / 7, x), x, tolerance=5e-7)


def test_a_rounded_quotient_of_int64_is_rejected(keras, assert_matches_keras):
    ops = keras.ops if is_keras3(keras) else tf
    x = np.int64([[1783610286000]])
    with pytest.raises(batchconv.ConversionError, match=REJECTION):
        assert_matches_keras(build_model(keras, lambda x: ops.floor(x / 1000), x), x)
