"""Keras's execution is the test oracle for each conversion."""

import itertools

import numpy as np
import tensorflow as tf

import batchconv
from tests.oracle import RESOLVERS, assert_matches, run_litert


def is_keras3(keras):
    return keras.__name__ == "keras"


def initialize_random_weights(model):
    """Randomize the weights of `model`: initial biases and statistics are trivial, and would hide misbound weights."""
    generator = np.random.default_rng(0)
    for weight in model.weights:
        if "float" in str(getattr(weight, "dtype", "a vocabulary")):
            low = 0.3 if "variance" in weight.name or "stddev" in weight.name else -0.7
            weight.assign(generator.uniform(low, 0.7, weight.shape).astype(weight.numpy().dtype))
    for layer in model.layers:
        if type(layer).__name__ == "Normalization":
            layer.finalize_state()


def build_model(keras, function, *arrays, shapes=None):
    """Build a functional model of `function` with inputs x0, x1, ... and a dynamic batch size."""
    shapes = shapes or [array.shape[1:] for array in arrays]
    inputs = [keras.Input(s, dtype=x.dtype.name, name=f"x{i}") for i, (x, s) in enumerate(zip(arrays, shapes))]
    return keras.Model(inputs if len(inputs) > 1 else inputs[0], function(*inputs))


class KerasOracle:
    def __init__(self, directory):
        self.directory, self._file_indices = directory, itertools.count()

    def save(self, model, suffix=".keras"):
        path = self.directory / f"model{next(self._file_indices)}{suffix}"
        model.save(str(path))
        return path

    def __call__(
        self,
        model,
        *arrays,
        suffixes=(".keras", ".h5"),
        extra_inputs=(),
        tolerance=2e-5,
        randomize_weights=True,
        **options,
    ):
        """Compare the outputs for `arrays` and each tuple in `extra_inputs`. Return the last `Result`."""
        if randomize_weights:
            initialize_random_weights(model)
        runs = [(xs, self.run_keras(model, xs)) for xs in (arrays, *extra_inputs)]
        for suffix in suffixes:
            result = batchconv.convert(
                self.save(model, suffix), self.directory / "model.tflite", verify=False, **options
            )
            signature = result.signatures["serving_default"]
            for (inputs, expected_outputs), resolver in itertools.product(runs, RESOLVERS):
                feeds = {endpoint.name: x for endpoint, x in zip(signature.inputs, inputs, strict=True)}
                actual_outputs = run_litert(result.output, feeds, resolver=resolver)
                for endpoint, expected in zip(signature.outputs, expected_outputs, strict=True):
                    try:
                        assert_matches(actual_outputs[endpoint.name], expected, tolerance)
                    except AssertionError as error:
                        raise AssertionError(f"{endpoint.name} of the {suffix} file: {error}") from None
        return result

    @staticmethod
    def run_keras(model, arrays):
        inputs = [tf.constant(x) for x in arrays]
        # Keras 3 preprocesses bytes as floats in `predict`, and as bytes in an eager call.
        run = tf.function(model) if arrays[0].dtype == np.uint8 else model
        return [np.asarray(y) for y in tf.nest.flatten(run(inputs if len(inputs) > 1 else inputs[0], training=False))]
