"""Classes and activation functions that share a name with a built-in one."""

import json

import h5py
import pytest
import tensorflow as tf
import tf_keras

import batchconv
from batchconv.readers.keras.activations import ACTIVATIONS
from tests.oracle import floats
from tests.readers.keras.oracle import build_model, is_keras3

X = floats(2, 3, 4, low=-4, high=4)


def assert_rejected(path, pattern):
    with pytest.raises(batchconv.ConversionError, match=pattern):
        batchconv.convert(path, path.with_suffix(".tflite"), verify=False)


def update_h5_layer(path, version, edit_config):
    """Set the Keras version of an `.h5` file, and call `edit_config` on the config of its last layer."""
    with h5py.File(path, "r+") as file:
        model_config = json.loads(file.attrs["model_config"])
        edit_config(model_config["config"]["layers"][-1]["config"])
        file.attrs["model_config"], file.attrs["keras_version"] = json.dumps(model_config), version
    return path


def test_activation_functions_keep_the_defaults_of_their_module(keras, assert_matches_keras):
    if is_keras3(keras):
        modules = [tf.nn, tf.math, tf.compat.v1.nn, keras.ops, keras.activations, tf_keras.activations]
        names = [name for name in ACTIVATIONS if name != "threshold"]  # which has required parameters
    else:
        modules, names = [tf.nn, keras.activations], ["gelu", "leaky_relu", "relu6", "silu", "softmax", "hard_sigmoid"]
    functions = [getattr(module, name) for module in modules for name in names if hasattr(module, name)]
    assert_matches_keras(
        build_model(keras, lambda x: [keras.layers.Activation(function)(x) for function in functions], X), X
    )


@pytest.mark.parametrize("name", ["hard_tanh", "soft_shrink", "relu_v2"])
def test_rejects_custom_activation_named_like_a_builtin(keras, assert_matches_keras, name):
    def multiply_by_two(x):
        return x * 2

    multiply_by_two.__name__ = name
    model = build_model(keras, keras.layers.Activation(multiply_by_two), X)
    for suffix in (".keras", ".h5"):
        assert_rejected(assert_matches_keras.save(model, suffix), "custom function")


@pytest.mark.parametrize(
    "name",
    ["ReLU", "Softmax", "LeakyReLU", "Dropout", "GaussianNoise", "Masking", "Flatten", "RandomFlip", "Rescaling"],
)
def test_rejects_custom_class_without_the_builtin_keys(keras, assert_matches_keras, name):
    custom_class = type(name, (keras.layers.Layer,), {"call": lambda self, x: x * 2})
    assert_rejected(
        assert_matches_keras.save(build_model(keras, custom_class(), X), ".h5"), "lacks the setting .* custom layer"
    )


@pytest.mark.parametrize("value", [False, None, 3])
@pytest.mark.parametrize("name", ["Identity", "ReLU", "RandomFlip"])
def test_rejects_custom_class_with_an_extra_key(keras, assert_matches_keras, name, value):
    base = getattr(keras.layers, name)
    methods = {"call": lambda self, x: x * 2, "get_config": lambda self: {**base.get_config(self), "extra": value}}
    path = assert_matches_keras.save(build_model(keras, type(name, (base,), methods)(), X), ".h5")
    assert_rejected(path, f"no setting extra={value}.* custom layer")


def test_accepts_the_config_keys_of_other_versions(assert_matches_keras):
    path = assert_matches_keras.save(build_model(tf_keras, tf_keras.layers.ReLU(), X), ".h5")
    update_h5_layer(path, "2.2.0", lambda config: [config.pop(k) for k in ("negative_slope", "threshold")])
    assert batchconv.convert(path, path.with_suffix(".tflite"), verify=False).operators == {"RELU": 1}


def test_builtin_augmentations_are_not_classified_as_custom(keras, assert_matches_keras):
    layers, images = keras.layers, floats(2, 4, 4, 3)
    augmentations = [layers.RandomFlip(), layers.RandomTranslation(0.1, 0.1)]
    names = ["RandomContrast", "RandomRotation", "RandomZoom"]
    if is_keras3(keras):
        names += ["RandomHue"]  # Keras 3 cannot save the other color augmentations as .h5
        defaulted = "AugMix CutMix MixUp RandAugment RandomColorJitter RandomElasticTransform RandomErasing "
        defaulted += "RandomGaussianBlur RandomGrayscale RandomInvert RandomPerspective RandomShear"
        augmentations += [getattr(layers, name)() for name in defaulted.split()]
    else:
        names += ["RandomBrightness", "RandomHeight", "RandomWidth"]
    augmentations += [getattr(layers, name)(0.1) for name in names]
    assert_matches_keras(build_model(keras, lambda x: [layer(x) for layer in augmentations], images), images)
