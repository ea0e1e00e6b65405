"""Measure the top-1 agreement of quantized pretrained classifiers with float, for batchconv and TensorFlow.

Needs `transformers==4.49.0`, `pillow` and `scikit-image`, and downloads two models from Hugging Face. Images are crops
of the photographs in scikit-image. Sentences are film reviews composed of clauses that a language model wrote. The
calibration and test sets share no photograph and no clause.
"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import skimage
import tensorflow as tf
import transformers
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import batchconv

CALIBRATION_SAMPLES = 32
TOKENS = 32
CALIBRATION_PHOTOS = ["astronaut.png", "rocket.jpg", "coins.png", "motorcycle_left.png"]
TEST_PHOTOS = ["chelsea.png", "coffee.png", "camera.png", "clock_motion.png", "brick.png", "ihc.png", "text.png"]
CALIBRATION_CLAUSES = [
    "the story is told with real warmth",
    "the jokes fall flat",
    "it runs for two hours",
    "the lead gives the performance of her life",
    "nothing about the ending makes sense",
    "the music is pleasant enough",
    "I kept checking my watch",
]
TEST_CLAUSES = [
    "the photography is gorgeous",
    "the plot is a mess",
    "the cast does what it can",
    "it is never boring",
    "the dialogue sounds like a manual",
    "children may enjoy it",
    "the second half drags",
    "I left the cinema smiling",
    "we have seen all this before",
    "the director takes some risks",
    "it is not as bad as its trailer",
    "the villain is hardly frightening",
    "it was shot in a small town",
    "a few scenes are quietly moving",
]


def generate_crops(name, photos, count):
    processor, random = transformers.AutoImageProcessor.from_pretrained(name), np.random.default_rng(0)
    directory = Path(skimage.__file__).parent / "data"
    for photo in itertools.islice(itertools.cycle(photos), count):
        image = Image.open(directory / photo).convert("RGB")
        side = int(min(image.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(length - side + 1)) for length in image.size)
        yield dict(processor(image.crop((left, top, left + side, top + side)), return_tensors="np"))


def generate_sentences(name, clauses, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [
        f"{a}, {conjunction} {b}."
        for a, b in itertools.permutations(clauses, 2)
        for conjunction in ("but", "and", "although")
    ]
    for text in np.random.default_rng(0).permutation(texts)[:count]:
        tokens = tokenizer(str(text), padding="max_length", max_length=TOKENS, return_tensors="np")
        yield {key: ids.astype(np.int32) for key, ids in tokens.items()}


MODELS = {
    "resnet": ("microsoft/resnet-50", generate_crops, CALIBRATION_PHOTOS, TEST_PHOTOS),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        generate_sentences,
        CALIBRATION_CLAUSES,
        TEST_CLAUSES,
    ),
}


def export_model(name, sample, path):
    architecture = transformers.AutoConfig.from_pretrained(name).architectures[0]
    model = getattr(transformers, "TF" + architecture).from_pretrained(name)
    serve = tf.function(lambda **inputs: {"logits": model(inputs).logits})
    specs = {key: tf.TensorSpec(x.shape, x.dtype, key) for key, x in sample.items()}
    module = tf.Module()
    module.held = list(model.variables)
    tf.saved_model.save(module, str(path), serve.get_concrete_function(**specs))


def convert_with_tensorflow(source, output, mode, calibration):
    converter = tf.lite.TFLiteConverter.from_saved_model(str(source))
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if mode else []
    converter.target_spec.supported_types = [tf.float16] if mode == "float16" else []
    if mode == "int8":
        converter.representative_dataset = lambda: iter(calibration)
    output.write_bytes(converter.convert())


def convert_with_batchconv(source, output, mode, calibration):
    batchconv.convert(source, output, quantize=mode, calibration=calibration if mode == "int8" else None, verify=False)


CONVERTERS = {"tensorflow": convert_with_tensorflow, "batchconv": convert_with_batchconv}


def measure_logits_and_latency(path, samples):
    runner, logits, seconds = Interpreter(model_path=str(path), num_threads=1).get_signature_runner(), [], []
    for sample in samples:
        start = time.process_time()
        logits.append(runner(**sample)["logits"][0])
        seconds.append(time.process_time() - start)
    return np.array(logits), np.median(seconds)


def compare_converters(model, arguments, directory):
    name, make_samples, calibration_source, test_source = MODELS[model]
    calibration = list(make_samples(name, calibration_source, CALIBRATION_SAMPLES))
    test, source = list(make_samples(name, test_source, arguments.samples)), directory / model
    if not source.exists():
        export_model(name, test[0], source)
    serve = tf.saved_model.load(str(source)).signatures["serving_default"]
    expected = np.array([serve(**sample)["logits"][0] for sample in test])
    for mode, converter in itertools.product(arguments.modes, arguments.converters):
        output, start = directory / f"{model}.{mode}.{converter}.tflite", time.process_time()
        CONVERTERS[converter](source, output, mode, calibration)
        seconds = time.process_time() - start
        logits, latency = measure_logits_and_latency(output, test)
        match_count = (logits.argmax(1) == expected.argmax(1)).sum()
        sqnr_db = 10 * np.log10(np.square(expected).sum() / np.square(logits - expected).sum())
        measurements = f"{sqnr_db:.1f} | {output.stat().st_size / 1e6:.1f} | {seconds:.1f} | {latency * 1e3:.0f}"
        print(f"| {model} | {mode} | {converter} | {match_count}/{len(test)} | {measurements} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--modes", nargs="+", choices=["int8", "dynamic", "float16"], default=["int8", "dynamic"])
    parser.add_argument("--converters", nargs="+", choices=CONVERTERS, default=list(CONVERTERS))
    parser.add_argument("--samples", type=int, default=200, help="the number of test samples")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="keep the exported and converted models here")
    arguments = parser.parse_args()
    print(
        "| Model | Mode | Converter | Same top-1 | Logits, dB | MB | Conversion, CPU s | Latency, CPU ms |\n"
        + "|---" * 8
        + "|"
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        for model in arguments.models:
            compare_converters(model, arguments, arguments.keep or Path(temporary_directory))


if __name__ == "__main__":
    main()
