"""Detecting calibration images whose scale differs from the scale that the model was trained on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from batchconv.interpreter import Interpreter, InvalidValues
from batchconv.ir import Graph, Node
from batchconv.ir.image_layout import infer_image_layout
from batchconv.ir.types import F32, F64
from batchconv.ops.convolution import Convolution
from batchconv.ops.elementwise import LOGISTIC, RELU6, RELU_N1_TO_1, TANH
from batchconv.ops.linear import FullyConnected, Softmax
from batchconv.quantize.calibration import Statistics
from batchconv.quantize.graphs import skip_views
from batchconv.quantize.samples import Sample, subsample_evenly
from gpu_kernels import HostArray

SCALE_HINT = "Scale the samples as in training; for images and uint8 pixels, set --normalize MEAN,STD."

_SAMPLE_COUNT = 4
_MIN_PIXEL_PEAK, _MAX_PIXEL_PEAK = 32, 255  # of images that are not normalized
_MIN_NORMALIZED_PEAK, _MAX_NORMALIZED_PEAK = 0.5, 4
_SATURATING_OPS = (RELU6, RELU_N1_TO_1, TANH, LOGISTIC)
_MAX_ACTIVATION_RMS = 24  # 4 times the upper bound of RELU6
_MAX_LOGIT = 200  # trained classifiers stay below about 50
# A first layer for normalized images has a gain of about 1, and one for [0, 255] has about 1/60.
_MIN_GAIN = 0.04
_MIN_RELATIVE_VARIATION = 0.05  # of the channel means; small weights alone scale both, and are no evidence


def diagnose_input_scale(graph: Graph, samples: Sequence[Sample], statistics: Statistics) -> str | None:
    """Return the evidence that `samples` are wrongly scaled for the sole image input of `graph`, or None."""
    if not samples or len(graph.inputs) != 1:
        return None
    ((name, image),) = graph.inputs.items()
    if image.dtype != F32 or not infer_image_layout(image.type) or not (layer := _find_first_layer(graph, image)):
        return None
    with suppress(InvalidValues, NotImplementedError):  # calibration and the accuracy guard report these
        subset = subsample_evenly(samples, _SAMPLE_COUNT)
        pixels = np.concatenate([sample[0].ravel() for sample in subset])
        if not (activations := _compute_preactivations(graph, layer, subset)).size:
            return None
        low, high = float(pixels.min()), float(pixels.max())
        prefix = f"the samples of input {name!r} look wrongly scaled: they span [{low:.3g}, {high:.3g}], and"
        if low >= 0 and _MIN_PIXEL_PEAK <= high <= _MAX_PIXEL_PEAK:
            if evidence := _describe_saturation(graph, layer, activations, statistics):
                return f"{prefix} {evidence}, as in a model that expects [-1, 1] or [0, 1]"
        elif _MIN_NORMALIZED_PEAK <= max(high, -low) <= _MAX_NORMALIZED_PEAK and _has_low_gain(subset, activations):
            return f"{prefix} layer {layer.origin.name!r} is almost constant, as in a model that expects [0, 255]"
    return None


def _find_first_layer(graph: Graph, image: Node) -> Node | None:
    """Return the first convolution or dense layer, if only preprocessing lies between `image` and that layer."""
    preprocessed = {image}
    for node in graph:
        if node.op.subgraphs or not preprocessed.intersection(node.inputs):
            continue
        if isinstance(node.op, Convolution | FullyConnected):
            return node if all(x.is_constant and x.dtype == F32 for x in node.inputs[1:]) else None
        preprocessed.add(node)
    return None


def _compute_preactivations(graph: Graph, layer: Node, samples: Sequence[Sample]) -> HostArray:
    """Return the values of `layer` before its fused activation, as [rows, channels]."""
    assert isinstance(layer.op, Convolution | FullyConnected)
    preprocessing, op = Graph(graph.inputs, {"x": layer.inputs[0]}), replace(layer.op, activation=None)
    constants = [x.value for x in layer.inputs[1:]]
    values = [op.evaluate(np, *Interpreter(np).run(preprocessing, sample), *constants) for sample in samples]
    return np.concatenate([x.reshape(-1, x.shape[-1]) for x in values])


def _has_low_gain(samples: Sequence[Sample], activations: HostArray) -> bool:
    if len({sample[0].shape for sample in samples}) > 1:
        return False
    # Similar samples also give constant activations, so the variation between samples is the reference.
    deviation = np.sqrt(np.var([sample[0] for sample in samples], 0).mean())
    offset = np.sqrt(np.square(activations.mean(0, dtype=F64)).mean())
    variation = np.sqrt(activations.var(0, dtype=F64).mean())
    return bool(variation < min(_MIN_GAIN * deviation, _MIN_RELATIVE_VARIATION * offset))


def _describe_saturation(graph: Graph, layer: Node, activations: HostArray, statistics: Statistics) -> str | None:
    """Large activations alone are normal in a model without batch norm, so a bounded op must also saturate."""
    assert isinstance(layer.op, Convolution | FullyConnected)
    if np.median(np.sqrt(np.square(activations).mean(0, dtype=F64))) < _MAX_ACTIVATION_RMS:
        return None
    if any(op in _SATURATING_OPS for op in (layer.op.activation, *(x.op for x in graph if layer in x.inputs))):
        return f"the activation of layer {layer.origin.name!r} saturates"
    for node in map(skip_views, graph.outputs.values()):
        logits = statistics.tensors.get(node.inputs[0]) if isinstance(node.op, Softmax) else None
        if logits and (peak := float(np.abs(logits.min_max).max())) > _MAX_LOGIT:
            return f"the logits of {node.origin.name!r} reach {peak:.0f}"
    return None
