"""Seeded convolutional models, and TFLite Micro in the test's own process, with a given arena size."""

import numpy as np
import pytest

from tests.graphs import constant, ints, node, placeholder, write


class Network:
    """Each method appends a layer, and returns its name."""

    def __init__(self, *shape):
        self.shape, self.nodes, self.random = shape, [placeholder("x", *shape)], np.random.default_rng(0)

    def add_node(self, op, *inputs, **attributes):
        self.nodes.append(node(name := f"n{len(self.nodes)}", op, *inputs, **attributes))
        return name

    def add_constant(self, value, dtype="float32"):
        self.nodes.append(constant(name := f"n{len(self.nodes)}", value, dtype))
        return name

    def add_window(self, op, *inputs, stride=1, padding="SAME", **attributes):
        return self.add_node(
            op, *inputs, strides=ints(1, stride, stride, 1), padding={"s": padding.encode()}, **attributes
        )

    def add_convolution(self, x, size, input_channels, channels, op="Conv2D", dilation=1, **window):
        weights = self.random.normal(size=(size, size, input_channels, channels)) / size / input_channels**0.5
        return self.add_window(op, x, self.add_constant(weights), dilations=ints(1, dilation, dilation, 1), **window)

    def add_pool(self, x, op, size, **window):
        return self.add_window(op, x, ksize=ints(1, size, size, 1), **window)

    def write_graph(self, directory):
        return write(directory / "model.pb", *self.nodes)

    def create_int8_options(self):
        samples = {"x": self.random.uniform(-1, 1, (4, *self.shape[1:])).astype(np.float32)}
        return {"quantize": "int8", "calibration": samples, "accuracy_guard": False, "input_type": "int8"}


def run_in_arena(path, arena_size):
    """Return the first output of the file at `path` for a seeded input."""
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime", reason="tflite-micro is not installed")
    interpreter = runtime.Interpreter.from_file(str(path), arena_size=arena_size)
    details = interpreter.get_input_details(0)
    values = np.random.default_rng(1).uniform(-1, 1, details["shape"]) * (127 if details["dtype"] == np.int8 else 1)
    interpreter.set_input(values.astype(details["dtype"]), 0)
    interpreter.invoke()
    return interpreter.get_output(0)
