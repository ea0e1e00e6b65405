"""Shapes and layers for building test graphs."""

import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import floats

IMAGE, ROWS, TOKENS = (2, 7, 6, 4), (3, 4), (2, 5, 4)
CHANNELS = floats(4, low=0.5, high=1.5)


def conv(x, padding="SAME", stride=1, size=3, **options):
    return tf.nn.conv2d(x, floats(size, size, x.shape[3], 4) / 4, stride, padding, **options)


def depthwise(x, padding="SAME", **options):
    return tf.nn.depthwise_conv2d(x, floats(3, 3, 4, 1), [1] * 4, padding, **options)


def dense(x, seed=0):
    return tf.matmul(x, floats(x.shape[-1], 4, seed=seed) / 2)


def to_channels_first(x):
    return tf.transpose(x, (0, 3, 1, 2))


def to_channels_last(x):
    return tf.transpose(x, (0, 2, 3, 1))


def apply_to_output(y, function):
    """Return `y` and `function(y)`. `y` is then an output, so no fusion may remove it."""
    return y, function(y)


def ones(*shape):
    return np.ones(shape, np.float32)


def parametrize_graphs(**rows):
    """Rows of (function, input shape, expected operators) as the parameters of a test."""
    return pytest.mark.parametrize(("function", "shape", "operators"), rows.values(), ids=rows)
