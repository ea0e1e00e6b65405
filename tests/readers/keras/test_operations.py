"""Functions applied directly to a model's tensors."""

import json

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import ops

import batchconv
from tests.oracle import assert_matches, floats, integers, run_litert
from tests.readers.keras.oracle import build_model

X, Y, INDICES = floats(2, 3, 4), floats(2, 3, 4, low=0.5, seed=1), integers(2, 3, low=-2, high=3)


def test_keras_3_operations(assert_matches_keras):
    def build(x, y, i):
        unary = [ops.abs, ops.exp, ops.log, ops.sqrt, ops.rsqrt, ops.tanh, ops.arctan, ops.log2, ops.floor, ops.erf]
        unary += [ops.relu, ops.silu, ops.gelu, ops.hard_sigmoid, ops.softplus, ops.log_softmax, ops.reciprocal]
        return [
            *(function(y) for function in unary),
            *(x + 1, 2 - x, x * y, 1 / y, y**2, -x, x // y, x % y, x > 0.5, i / 2, i * 0.5, i + 1, x + floats(4)),
            *(x[:, 1], x[..., ::-2], x[:, None, -1, 1:3], ops.where(x > y, x, 0), ops.clip(x, -1, 1)),
            *(ops.sum(x, 1), ops.mean(i, 1, True), ops.max(x, (1, 2)), ops.std(x, -1), ops.logsumexp(x, 1)),
            *(ops.argmax(x, 1), ops.argmin(x, -1, True), ops.any(x > 1, 2), ops.cumsum(x, 1), *ops.top_k(x, 2)),
            *(ops.reshape(x, (-1, 6)), ops.transpose(x, (0, 2, 1)), ops.swapaxes(x, 1, -1), ops.moveaxis(x, 2, 1)),
            *(ops.concatenate([x, y], -1), ops.stack([x, y], 1), *ops.split(x, 2, 2), *ops.split(x, [1], 1)),
            *(ops.squeeze(ops.expand_dims(x, 1), 1), ops.flip(x, 1), ops.tile(x, (1, 2, 1)), ops.repeat(x, 2, 2)),
            *(ops.pad(x, [(0, 0), (1, 2), (0, 1)], constant_values=3), ops.pad(x, [(0, 0), (1, 1), (2, 0)], "reflect")),
            *(x @ floats(4, 2), ops.einsum("abc,adc->abd", x, y), ops.dot(x, floats(4)), ops.take(floats(3, 2), i, 0)),
            *(
                ops.cast(x, "int32"),
                ops.one_hot(ops.abs(i), 4),
                ops.normalize(x, 1),
                ops.softmax(x, 1),
                ops.ones_like(x),
            ),
            ops.image.resize(ops.expand_dims(x, -1), (5, 2)),
        ]

    assert_matches_keras(build_model(keras, build, X, Y, INDICES), X, Y, INDICES, suffixes=[".keras"])


def test_keras_3_widens_narrow_types(assert_matches_keras):
    def build(u, i, b):
        totals = [ops.sum(x, 1) for x in (u, i, b)] + [ops.prod(x, 2) for x in (u, i)] + [ops.cumsum(b, 1)]
        products = [ops.matmul(i, ops.swapaxes(i, 1, 2)), ops.einsum("abc,adc->abd", i, i), ops.dot(u, 3), i % 5]
        image = ops.image.resize(ops.expand_dims(u, -1), (7, 11), "bicubic")
        return [*totals, *products, image, ops.max(b, 1), ops.min(b, 2), keras.layers.Activation("relu")(ops.sum(i, 1))]

    levels = np.arange(24, dtype=np.uint8).reshape(2, 3, 4) * 11
    arrays = levels, levels.view(np.int8), levels > 100
    assert_matches_keras(build_model(keras, build, *arrays), *arrays, suffixes=[".keras"])


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_activations_of_integers(assert_matches_keras, dtype):
    names = "relu relu6 sigmoid softsign hard_sigmoid hard_shrink soft_shrink sparse_sigmoid sparse_plus"
    x = integers(2, 9, dtype=dtype)
    assert_matches_keras(
        build_model(keras, lambda x: [getattr(ops, name)(x) for name in names.split()], x), x, suffixes=[".keras"]
    )


def test_an_operation_as_an_activation_has_its_own_defaults(assert_matches_keras):
    assert_matches_keras(build_model(keras, keras.layers.Activation(ops.gelu), X), X, suffixes=[".keras"])


def test_keras_3_operations_in_a_legacy_file(assert_matches_keras):
    assert_matches_keras(
        build_model(keras, lambda x, y: keras.layers.Add()([x + 3, y]) / 6, X, Y), X, Y, suffixes=[".h5"]
    )


def test_tensorflow_functions(assert_matches_keras):
    def build(x, y, i):
        unary = [tf.abs, tf.exp, tf.math.log, tf.sqrt, tf.tanh, tf.sigmoid, tf.square, tf.math.softplus, tf.negative]
        unary += [tf.nn.relu, tf.nn.relu6, tf.nn.gelu, tf.nn.silu, tf.nn.softmax, tf.nn.leaky_relu, tf.zeros_like]
        image = tf.expand_dims(x, 1)
        return [
            *(function(y) for function in unary),
            *(
                x + 1,
                2 - x,
                x * y,
                1 / y,
                y**2,
                x // y,
                x > 0.5,
                i + 1,
                tf.equal(i, 1),
                x + floats(4),
                tf.maximum(x, 0),
            ),
            *(x[:, 1], x[..., ::-2], x[:, None, -1, 1:3], tf.where(x > y, x, 0.0), tf.clip_by_value(x, -1, 1)),
            *(tf.reduce_sum(x, 1), tf.reduce_mean(x, [1, 2], True), tf.math.reduce_std(x, -1), tf.norm(x, axis=1)),
            *(tf.argmax(x, 1), tf.cumsum(x, 1, reverse=True), tf.math.l2_normalize(x, -1), tf.nn.softmax(x, 1)),
            *(tf.reshape(x, [tf.shape(x)[0], -1]), tf.transpose(x, (0, 2, 1)), tf.squeeze(image, 1)),
            *(tf.concat([x, y], -1), tf.stack([x, y], 1), *tf.split(x, [1, 3], 2), *tf.unstack(x, axis=1)),
            *(tf.reverse(x, [1]), tf.tile(x, (1, 2, 1)), tf.repeat(x, 2, 2), tf.pad(x, [(0, 0), (1, 2), (0, 1)])),
            *(tf.matmul(x, y, transpose_b=True), tf.tensordot(x, floats(4, 2), 1), tf.gather(x, [2, 0], axis=1)),
            *(tf.cast(x, tf.int32), tf.one_hot(i, 4), tf.image.resize(image, (2, 5)), tf.nn.depth_to_space(image, 2)),
        ]

    assert_matches_keras(build_model(tf_keras, build, X, Y, INDICES), X, Y, INDICES, suffixes=[".h5"])


def test_tensorflow_functions_in_an_archive(assert_matches_keras):
    assert_matches_keras(
        build_model(tf_keras, lambda x, y: tf.concat([x[:, :, 1:] * 2, y], -1), X, Y), X, Y, suffixes=[".keras"]
    )


def test_node_definitions(assert_matches_keras, tmp_path):
    """Only TensorFlow 2.3 and earlier write TensorFlowOpLayer, so the config is edited in."""
    path = assert_matches_keras.save(build_model(tf_keras, tf_keras.layers.ELU(name="op"), X), ".h5")
    attributes = {"T": {"type": "DT_FLOAT"}, "keep_dims": {"b": True}}
    node = {"name": "Mean", "op": "Mean", "input": ["x0", "axes"], "attr": attributes}
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][1] |= {
            "class_name": "TensorFlowOpLayer",
            "config": {"name": "op", "node_def": node, "constants": {"1": [1]}},
        }
        file.attrs["model_config"] = json.dumps(config)
    batchconv.convert(path, tmp_path / "op.tflite")
    assert_matches(run_litert(tmp_path / "op.tflite", {"x0": X})["op"], np.mean(X, 1, keepdims=True))
