"""Small substitutes for the models in TensorFlow's converter documentation."""

import numpy as np
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter

from tests.oracle import floats

IMAGE = floats(1, 8, 8, 3, low=-1, high=1)
SAMPLES = [[floats(1, 8, 8, 3, low=-1, high=1, seed=seed)] for seed in range(12)]
PREDICTIONS = "MobilenetV1/Predictions/Reshape_1"
DETECTIONS = "TFLite_Detection_PostProcess"
ANCHORS = floats(16, 4, low=0.2, high=0.8)


def apply_fake_quant(x, low, high):
    return tf.quantization.fake_quant_with_min_max_args(x, low, high)


def build_convolution(x, channels, name, fake_quant, bounds=None):
    kernel = tf.constant(floats(3, 3, x.shape[-1], channels, low=-0.25, high=0.25))
    kernel = apply_fake_quant(kernel, -0.25, 0.25) if fake_quant else kernel
    y = tf.nn.bias_add(tf.nn.conv2d(x, kernel, 2, "SAME"), floats(channels, low=0, high=0.5))
    y = tf.identity(y if bounds else tf.nn.relu6(y), name)
    return apply_fake_quant(y, *(bounds or (0, 3))) if fake_quant else y


def build_classifier(fake_quant=False):
    x = tf.compat.v1.placeholder(tf.float32, [None, 8, 8, 3], "input")
    left, right = (
        build_convolution(x, 4, "Branch_0/Relu", fake_quant),
        build_convolution(x, 2, "Branch_1/Relu", fake_quant),
    )
    logits = build_convolution(tf.concat([left, right], 3), 256, "Logits", fake_quant, (-3, 3))
    tf.reshape(tf.nn.softmax(tf.reshape(logits, [-1, 8])), [-1, 128, 8], PREDICTIONS)


def build_detector(side=8):
    x = tf.compat.v1.placeholder(tf.float32, [1, side, side, 3], "normalized_input_image_tensor")
    x = x[:, :8, :8] if side > 8 else x
    tf.reshape(build_convolution(x, 4, "box", True, (-3, 3)), [1, 16, 4], "boxes")
    tf.sigmoid(tf.reshape(build_convolution(x, 3, "class", True, (-3, 3)), [1, 16, 3]), "scores")
    tf.constant(ANCHORS, name="anchors")


def add_post_process(graph):
    definition = graph.as_graph_def()
    node = definition.node.add(name=DETECTIONS, op=DETECTIONS, input=["boxes", "scores", "anchors"])
    for key, count in {"max_detections": 4, "max_classes_per_detection": 1, "num_classes": 2}.items():
        node.attr[key].i = count
    scales = {"y_scale": 10, "x_scale": 10, "h_scale": 5, "w_scale": 5}
    for key, value in {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.6, **scales}.items():
        node.attr[key].f = value
    node.attr["_output_quantized"].b = node.attr["_support_output_type_float_in_quantized_op"].b = True
    return definition


def build_accumulator():
    x, state = (tf.compat.v1.placeholder(tf.float32, [None, 2], name) for name in ("x", "state"))
    tf.multiply(tf.add(x, state, "new_state"), 2.0, "twice")


def trace_graph(build, *arguments):
    with tf.Graph().as_default() as graph:
        build(*arguments)
    return graph


def run_graph(graph, outputs, **feeds):
    with tf.compat.v1.Session(graph=graph) as session:
        return session.run([f"{name}:0" for name in outputs], {f"{name}:0": x for name, x in feeds.items()})


def run_in_order(path, *arrays):
    """Run the model on float `arrays`. Return its dequantized outputs, its input details and its output details."""
    interpreter = Interpreter(model_content=path) if isinstance(path, bytes) else Interpreter(model_path=str(path))
    interpreter.allocate_tensors()
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    for details, x in zip(inputs, arrays, strict=True):
        scale, zero = details["quantization"]
        if scale:
            x = np.clip(np.round(x / scale) + zero, np.iinfo(details["dtype"]).min, np.iinfo(details["dtype"]).max)
        interpreter.set_tensor(details["index"], x.astype(details["dtype"]))
    interpreter.invoke()
    raw_outputs = [(interpreter.get_tensor(details["index"]), *details["quantization"]) for details in outputs]
    return (
        [(y.astype(np.float32) - zero) * np.float32(scale) if scale else y for y, scale, zero in raw_outputs],
        inputs,
        outputs,
    )


class Models:
    def __init__(self, directory):
        self.directory = directory
        self.graphs = {
            "float": trace_graph(build_classifier),
            "trained": trace_graph(build_classifier, True),
            "ssd": trace_graph(build_detector),
            "rnn": trace_graph(build_accumulator),
        }
        for name, graph in self.graphs.items():
            definition = add_post_process(graph) if name == "ssd" else graph.as_graph_def()
            (directory / f"{name}.pb").write_bytes(definition.SerializeToString())
        tf_keras.utils.set_random_seed(0)
        layers = tf_keras.layers
        self.keras = tf_keras.Sequential(
            [layers.Input((8, 8, 3), name="image"), layers.Conv2D(8, 3), layers.Flatten(), layers.Dense(16)]
        )
        self.keras.save(directory / "keras_model.h5")
        self.keras.save(directory / "saved_model")

    def compute_predictions(self, name="float"):
        return run_graph(self.graphs[name], [PREDICTIONS], input=IMAGE)[0]
