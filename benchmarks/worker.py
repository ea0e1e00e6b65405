"""Run one converter in a subprocess of compare.py. Requests and responses are JSON lines on stdin and stdout."""

import json
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np

WARM_SECONDS, WARM_RUNS = 1.5, 5
CALIBRATION_SAMPLES = 100


def get_batchconv_options(request):
    options = {"quantize": request["quantize"]}
    if request["kind"] == "saved_model":
        options["signatures"] = [request["signature"]]
    elif request["kind"] in ("graphdef", "checkpoint"):
        options.update(inputs=request["inputs"], outputs=request["outputs"], input_shapes=request["shapes"])
    return {name: value for name, value in options.items() if value is not None}


def convert_with_batchconv(request, samples):
    import batchconv

    options = get_batchconv_options(request) | {"calibration": samples, "verify": request["verify"]}
    batchconv.convert(request["model"], request["output"], **options)


def convert_with_tensorflow(request, samples):
    if request["kind"] in ("checkpoint", "tflite") or request["quantize"] in ("int4", "uint8"):
        raise ValueError(
            f"TensorFlow's converter does not support kind={request['kind']!r} with quantize={request['quantize']!r}"
        )
    import tensorflow as tf

    if request["kind"] == "saved_model":
        converter = tf.lite.TFLiteConverter.from_saved_model(request["model"], [request["signature"]])
    elif request["kind"] == "keras":
        import keras
        import tf_keras

        try:
            model = tf_keras.models.load_model(request["model"], compile=False)
        except Exception:  # written by Keras 3
            model = keras.models.load_model(request["model"], compile=False)
        converter = tf.lite.TFLiteConverter.from_keras_model(model)
    else:
        inputs, outputs = ([name.removesuffix(":0") for name in request[key]] for key in ("inputs", "outputs"))
        shapes = request["shapes"] and dict(zip(inputs, request["shapes"].values()))
        converter = tf.compat.v1.lite.TFLiteConverter.from_frozen_graph(request["model"], inputs, outputs, shapes)
    if request["quantize"]:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.target_spec.supported_types = [tf.float16] if request["quantize"] == "float16" else []
    if request["quantize"] == "int16x8":
        int16_ops = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        converter.target_spec.supported_ops = [int16_ops, tf.lite.OpsSet.TFLITE_BUILTINS]
    if samples:
        by_name = request["kind"] == "saved_model"
        converter.representative_dataset = lambda: (sample if by_name else list(sample.values()) for sample in samples)
    Path(request["output"]).write_bytes(converter.convert())


def generate_calibration_samples(request):
    if request["quantize"] not in ("int8", "int16x8", "uint8"):
        return None
    with np.load(request["recording"]) as arrays:
        feeds = {name: arrays[f"in{index}"] for index, name in enumerate(request["inputs"])}
    return [{name: np.roll(x, shift) for name, x in feeds.items()} for shift in range(request["sample_count"])]


def handle_request(convert, request):
    """Return the median time of up to `WARM_RUNS` conversions that start within `WARM_SECONDS`, and the peak memory.

    A request with "single" set is converted once.
    """
    samples = generate_calibration_samples(request)
    times = []
    while not times or (not request.get("single") and len(times) < WARM_RUNS and sum(times) < WARM_SECONDS):
        Path(request["output"]).unlink(missing_ok=True)
        start = time.perf_counter()
        try:
            convert(request, samples)
        except Exception as error:
            return {"error": str(error)[-200:]}
        times.append(time.perf_counter() - start)
    return {
        "seconds": float(np.median(times)) if times[1:] else times[0],
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


if __name__ == "__main__":
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the converters print to stdout
    for line in sys.stdin:
        converter = {"batchconv": convert_with_batchconv, "tensorflow": convert_with_tensorflow}[sys.argv[1]]
        print(json.dumps(handle_request(converter, json.loads(line))), file=responses)
