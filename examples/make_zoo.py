"""Write examples/zoo: small models with seeded, untrained weights, one in each main format. Needs TensorFlow."""

import shutil
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

ZOO = Path(__file__).with_name("zoo")
layers = keras.layers


def build_image_classifier():
    x = image = keras.Input((32, 32, 3), name="image")
    for channels in (8, 16):
        x = layers.ReLU(6)(layers.BatchNormalization()(layers.Conv2D(channels, 3, 2, "same", use_bias=False)(x)))
        x = x + layers.DepthwiseConv2D(3, padding="same", activation="relu")(x)
    return keras.Model(image, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))


def build_text_classifier():
    tokens = keras.Input((16,), dtype="int32", name="tokens")
    x = layers.Embedding(100, 16)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(16)(layers.Dense(32, "gelu")(x)))
    return keras.Model(tokens, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))


def build_forecaster():
    return keras.Sequential([keras.Input((None, 4), name="readings"), layers.LSTM(12), layers.Dense(1)])


def trace_serving_function(model, output_name):
    spec = tf.TensorSpec(model.inputs[0].shape, model.inputs[0].dtype, model.inputs[0].name)
    return tf.function(lambda x: {output_name: model(x, training=False)}, autograph=False).get_concrete_function(spec)


def write_frozen_graph(model, path):
    path.write_bytes(
        convert_variables_to_constants_v2(trace_serving_function(model, "scores"))
        .graph.as_graph_def()
        .SerializeToString()
    )


def write_saved_model(model, path):
    function, module = trace_serving_function(model, "logits"), tf.Module()
    module.held = list(function.variables)
    tf.saved_model.save(module, str(path), signatures=function)


def write_text_graph(path):
    with tf.Graph().as_default() as graph:
        celsius = tf.compat.v1.placeholder(tf.float32, [None], "celsius")
        tf.add(celsius * np.float32(1.8), 32.0, "fahrenheit")
    path.write_text(str(graph.as_graph_def()))


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    shutil.rmtree(ZOO, ignore_errors=True)
    ZOO.mkdir()
    write_frozen_graph(build_image_classifier(), ZOO / "image_classifier.pb")
    write_saved_model(build_text_classifier(), ZOO / "text_classifier")
    write_text_graph(ZOO / "thermometer.pbtxt")
    build_forecaster().save(ZOO / "forecaster.keras")
