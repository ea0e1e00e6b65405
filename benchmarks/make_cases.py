"""Save full-size models with seeded random weights as cases for compare.py and latency.py, in every source format.

Needs tensorflow, keras, tf-keras and transformers 4.49. Nothing is downloaded.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras
import transformers
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2


def initialize_batch_statistics(library, model, rng):
    """Fit the batch normalization statistics of `model` to random images, so that activations do not vanish.

    Return the model and one image.
    """
    images = rng.uniform(0, 255, (2, *model.input_shape[1:])).astype(np.float32)
    for layer in model.layers:
        if isinstance(layer, library.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.beta.assign(rng.normal(0.2, 0.2, layer.beta.shape))
    model(images, training=True)
    return model, images[:1]


def build_application(library, name, image_size, rng):
    build = getattr(library.applications, name)
    return initialize_batch_statistics(
        library, build(weights=None, input_shape=(image_size, image_size, 3), classifier_activation=None), rng
    )


def build_unet(rng):
    layers = tf_keras.layers

    def apply_conv_block(x, width):
        for _ in range(2):
            x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same")(x)))
        return x

    x = image = layers.Input((128, 128, 3))
    skips = []
    for width in (32, 64, 128, 256):
        skips.append(apply_conv_block(x, width))
        x = layers.MaxPool2D()(skips[-1])
    x = apply_conv_block(x, 512)
    for skip in reversed(skips):
        width = skip.shape[-1]
        x = apply_conv_block(layers.Concatenate()([layers.Conv2DTranspose(width, 2, 2)(x), skip]), width)
    return initialize_batch_statistics(tf_keras, tf_keras.Model(image, layers.Conv2D(2, 1)(x)), rng)


def build_recurrent_model(rng):
    """Build an LSTM and GRU model.

    The batch size is static, because TensorFlow's converter otherwise needs Flex ops.
    """
    layers = tf_keras.layers
    stack = [layers.LSTM(512, return_sequences=True), layers.GRU(512, return_sequences=True), layers.LSTM(256)]
    model = tf_keras.Sequential([layers.Input((64,), 1, dtype="int32"), layers.Embedding(20000, 256), *stack])
    return model, rng.integers(0, 20000, (1, 64), np.int32)


def build_transformer(name, shape, rng, **settings):
    """Build the transformers model `name`. `shape` is that of one token sequence, image or spectrogram."""
    build = getattr(transformers, name)
    model = build(build.config_class(**settings))
    example = rng.normal(size=(1, *shape)).astype(np.float32) if shape[1:] else rng.integers(9, 9999, (1, *shape), "i")
    return model.get_encoder() if name == "TFWhisperModel" else model, example


MODELS = {
    "xception.keras": partial(build_application, keras, "Xception", 299),
    "efficientnetv2b0.keras": partial(build_application, keras, "EfficientNetV2B0", 224),
    "mobilenetv3.h5": partial(build_application, tf_keras, "MobileNetV3Large", 224),
    "unet.h5": build_unet,
    "nasnetmobile.graphdef": partial(build_application, keras, "NASNetMobile", 224),
    "distilbert.graphdef": partial(build_transformer, "TFDistilBertModel", (64,)),
    "whisper_encoder.graphdef": partial(build_transformer, "TFWhisperModel", (80, 3000)),
    "swin.graphdef": partial(build_transformer, "TFSwinModel", (3, 224, 224)),
    "convnext.saved_model": partial(build_application, keras, "ConvNeXtTiny", 224),
    "lstm_gru.saved_model": build_recurrent_model,
    "distilgpt2.saved_model": partial(build_transformer, "TFGPT2Model", (64,), n_layer=6, use_cache=False),
    "t5_encoder.saved_model": partial(build_transformer, "TFT5EncoderModel", (64,)),
}


def save_case(model, example, case_directory):
    """Save `model` in the format named by the suffix of `case_directory`.

    Return its output and the fields of case.json.
    """
    model_format = case_directory.suffix[1:]
    if model_format in ("keras", "h5"):
        model.save(case_directory / f"model.{model_format}")
        names = {"inputs": [model.layers[0].name], "outputs": [model.layers[-1].name]}
        return model(example), {"model": f"model.{model_format}", "kind": "keras", **names}
    batch_size = model.inputs[0].shape[0] if getattr(model, "inputs", None) else None
    serve = tf.function(lambda x: {"y": tf.nest.flatten(model(x, training=False))[0]})
    serve = serve.get_concrete_function(tf.TensorSpec((batch_size, *example.shape[1:]), example.dtype, "x"))
    if model_format == "saved_model":
        module = tf.Module()
        module.weights = list(serve.variables)
        tf.saved_model.save(module, str(case_directory / model_format), serve)
        fields = {"model": model_format, "signature": "serving_default", "outputs": ["y"]}
    else:
        frozen = convert_variables_to_constants_v2(serve)
        (case_directory / "model.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
        fields = {"model": "model.pb", "outputs": [frozen.outputs[0].op.name]}
    return serve(tf.constant(example))["y"], {"kind": model_format, "inputs": ["x"], **fields}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS, metavar="NAME")
    arguments = parser.parse_args()
    for name in arguments.only:
        for library in (keras, tf_keras):
            library.backend.clear_session()
            library.utils.set_random_seed(0)
        case_directory = arguments.cases / name
        case_directory.mkdir(parents=True, exist_ok=True)
        model, example = MODELS[name](np.random.default_rng(0))
        expected_output, fields = save_case(model, example, case_directory)
        np.savez(case_directory / "io.npz", in0=example, out0=expected_output)
        (case_directory / "case.json").write_text(json.dumps(fields, indent=1))
        print(f"{name}: output standard deviation {np.std(expected_output):.3g}", flush=True)


if __name__ == "__main__":
    main()
