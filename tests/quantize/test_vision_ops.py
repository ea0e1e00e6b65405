"""Non-max suppression and cropping use ranks and coordinates, which need more than 8 bits."""

import numpy as np
import tensorflow as tf

import batchconv
from tests.oracle import floats, run_litert


def run_quantized_and_reference(check, model, samples):
    source, names, compute = check.export(model, [samples[0]])
    output = source.with_suffix(".tflite")
    batchconv.convert(source, output, **names, quantize="int8", calibration=[{"x0": x} for x in samples])
    return run_litert(output, {"x0": samples[0]})["y0"], compute(samples[0])[0]


def test_suppression_after_a_quantized_layer(check):
    def apply_model(x):
        boxes = tf.sigmoid(x @ floats(8, 4))
        return tf.image.non_max_suppression(boxes, tf.range(400.0), 20, 0.3)

    actual, expected = run_quantized_and_reference(
        check, apply_model, [floats(400, 8, low=-1, high=1, seed=seed) for seed in range(4)]
    )
    assert len(np.intersect1d(actual, expected)) >= 16


def test_crops_at_the_boxes_of_a_quantized_layer(check):
    ramp = np.broadcast_to(np.linspace(0, 1, 600, dtype=np.float32)[:, None, None], (1, 600, 2, 1))

    def apply_model(x):
        return tf.image.crop_and_resize(ramp, 0.1 + 0.8 * tf.sigmoid(x @ floats(8, 4)), [0] * 5, (30, 2))

    actual, expected = run_quantized_and_reference(
        check, apply_model, [floats(5, 8, low=-1, high=1, seed=seed) for seed in range(4)]
    )
    np.testing.assert_allclose(actual, expected, atol=0.02)
