"""Converts the smallest member of each `keras.applications` family from a .keras file, and compares it with Keras.

    python benchmarks/keras_applications.py [FAMILY ...]

Nothing is downloaded: the weights are seeded, and batch normalization is fitted to a random batch so that
activations neither vanish nor explode.
"""

import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter

import batchconv

TOLERANCE = 2e-4  # relative to the maximum absolute expected value
# The input height and width, close to the minimum that the family accepts.
FAMILIES = {
    "ConvNeXtTiny": 32,
    "DenseNet121": 64,
    "EfficientNetB0": 64,
    "EfficientNetV2B0": 64,
    "InceptionResNetV2": 107,
    "InceptionV3": 107,
    "MobileNet": 64,
    "MobileNetV2": 64,
    "MobileNetV3Small": 64,
    "NASNetMobile": 64,
    "ResNet50": 64,
    "ResNet50V2": 64,
    "VGG16": 32,
    "Xception": 71,
}


def build_model(name: str, images: np.ndarray) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(
        weights=None, input_shape=images.shape[1:], classes=10, classifier_activation=None
    )
    generator = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("bias", "beta", "gamma") or "layer_scale" in weight.path:
            centre = 0.0 if weight.name in ("bias", "beta") else 0.5
            weight.assign(generator.uniform(centre - 0.2, centre + 0.2, weight.shape).astype(np.float32))
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    return model


def compare_with_keras(name: str, directory: Path) -> bool:
    image_size = FAMILIES[name]
    images = np.random.default_rng(1).uniform(0, 255, (10, image_size, image_size, 3)).astype(np.float32)
    model = build_model(name, images[:8])
    model.save(directory / "model.keras")
    start = time.perf_counter()
    result = batchconv.convert(directory / "model.keras", directory / "model.tflite", verify=False)
    seconds = time.perf_counter() - start
    runner = Interpreter(model_path=result.output).get_signature_runner()
    (actual,) = runner(**{result.signatures["serving_default"].inputs[0].name: images[8:]}).values()
    expected = np.asarray(model(images[8:], training=False))
    error, contrast = (
        np.abs(difference).max() / np.abs(expected).max()
        for difference in (actual - expected, expected[0] - expected[1])
    )
    # The outputs for two images must differ clearly, or the comparison is inconclusive.
    is_correct = bool(error < TOLERANCE and contrast > 10 * TOLERANCE)
    operators = sum(result.operators.values())
    measurements = f"{operators:4} operators {seconds:5.2f} s  error {error:.1e}  contrast {contrast:.1e}"
    print(f"{name:18} {measurements}  {'right' if is_correct else 'WRONG'}", flush=True)
    return is_correct


def main(names: list[str]) -> int:
    with tempfile.TemporaryDirectory() as directory:
        results = [compare_with_keras(name, Path(directory)) for name in names or FAMILIES]
    print(f"{sum(results)} of {len(results)} match Keras {keras.__version__}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
