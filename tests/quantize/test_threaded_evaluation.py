"""Calibration and the accuracy guard give the same file with any thread count."""

import numpy as np
import tensorflow as tf
from threadpoolctl import threadpool_limits

from batchconv.interpreter import parallel
from tests.oracle import Oracle, floats
from tests.quantize.quantized import Source, create_weights


def compute_probabilities(x):
    x = tf.nn.relu(tf.nn.conv2d(x, create_weights(3, 3, 3, 8), 1, "SAME"))
    x = tf.nn.depthwise_conv2d(x, create_weights(3, 3, 8, 1, seed=1), [1] * 4, "SAME")
    return tf.nn.softmax(tf.reduce_mean(x, (1, 2)) @ create_weights(8, 10, seed=2))


def test_thread_count_does_not_change_the_file(tmp_path, monkeypatch):
    images = floats(48, 12, 12, 3)
    source = Source(Oracle(tmp_path), compute_probabilities, images[:1])
    calibration = [{"x0": image[None]} for image in images[1:]]
    expected_snr_db = source.quantize("int8", calibration=calibration).measure_snr_db(images[:1])
    monkeypatch.setattr(parallel, "_MIN_THREADED_COST", 0)
    contents = set()
    for thread_count in (1, 3):
        with threadpool_limits(thread_count):
            file = source.quantize("int8", calibration=calibration)
        contents.add(file.path.read_bytes())
    assert len(contents) == 1
    np.testing.assert_allclose(file.measure_snr_db(images[:1]), expected_snr_db, atol=3)
