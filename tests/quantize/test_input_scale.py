"""Wrongly scaled calibration images are diagnosed, and correctly scaled ones are not."""

import numpy as np
import pytest
import tensorflow as tf

import batchconv
from tests.oracle import floats
from tests.quantize.quantized import Source, create_weights

PIXELS = np.random.default_rng(0).uniform(0, 255, (16, 8, 8, 3)).astype(np.float32)
IMAGES = {"pixels": PIXELS, "unit": PIXELS / 255, "signed": PIXELS / 127.5 - 1, "dark": PIXELS / 25500}


def create_source(check, activation, divisor=1, head=tf.identity):
    def classify(x):
        features = tf.nn.conv2d(x / divisor, create_weights(3, 3, 3, 16) * 2, 1, "VALID") + floats(16, seed=1)
        return head(tf.reshape(activation(features), [1, -1]) @ (create_weights(576, 10, seed=2) * 4))

    return Source(check, classify, PIXELS[:1])


def list_scale_warnings(source, images, mode="int8"):
    file = source.quantize(mode, calibration=IMAGES[images], verify=False)
    warnings = [warning for warning in file.result.warnings if "wrongly scaled" in warning]
    assert len(warnings) == len(file.report["scale_warnings"])
    return warnings


@pytest.mark.parametrize(
    ("activation", "head", "evidence"),
    [
        (tf.nn.relu6, tf.identity, "saturates"),
        (tf.tanh, tf.identity, "saturates"),
        (tf.nn.relu, tf.nn.softmax, "logits"),
    ],
)
def test_pixels_for_a_model_of_normalized_images(check, activation, head, evidence):
    source = create_source(check, activation, head=head)
    (warning,) = list_scale_warnings(source, "pixels")
    assert evidence in warning and "[-1, 1]" in warning and "--normalize" in warning
    for images in ("unit", "signed", "dark"):
        assert list_scale_warnings(source, images) == []


@pytest.mark.parametrize("mode", ["int8", "dynamic"])
def test_normalized_images_for_a_model_of_pixels(check, mode):
    source = create_source(check, tf.nn.relu6, divisor=255)
    for images in ("unit", "signed"):
        (warning,) = list_scale_warnings(source, images, mode)
        assert "expects [0, 255]" in warning
    assert list_scale_warnings(source, "pixels", mode) == []


def test_large_activations_alone_give_no_warning(check):
    assert list_scale_warnings(create_source(check, tf.nn.relu), "pixels") == []


def test_guard_names_the_scale_instead_of_layers(check):
    source = create_source(check, tf.nn.relu6)
    file = source.quantize("int8", calibration=PIXELS, accuracy_floor=50, verify=False)
    assert file.report["guarded_layers"]
    assert not any(repr(file.report["guarded_layers"][-1]["name"]) in x for x in file.result.warnings[1:])
    with pytest.raises(batchconv.ConversionError, match="wrongly scaled"):
        source.quantize("int8", calibration=PIXELS, accuracy_floor=50, integers_only=True)
