"""Top-1 agreement and labeled accuracy of classifier outputs, from values that the accuracy guard computed."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from batchconv.diagnostics import DiagnosticError
from batchconv.ir import Graph, Node
from batchconv.ops.elementwise import LOGISTIC
from batchconv.ops.linear import LogSoftmax, Softmax
from batchconv.ops.reduce import ArgMax, ArgMin
from batchconv.options import Options
from batchconv.options.label_file import read_labels
from batchconv.quantize.datasets.sequence import Label
from batchconv.quantize.graphs import skip_views
from gpu_kernels import HostArray


@dataclass(frozen=True)
class Predictions:
    """The top-1 class indices of one output on the held-out samples."""

    class_count: int
    float_classes: HostArray
    quantized_classes: HostArray
    labels: Sequence[Label] | None  # None unless each prediction has one


def find_class_scores(graph: Graph, values: Mapping[Node, Sequence[HostArray]], has_classes: bool) -> dict[str, Node]:
    """Return, by output name, the keys of `values` that hold one row of class scores per batch element.

    Logits are indistinguishable from regression values, so they qualify only as the sole output, with `has_classes`.
    """
    scores = {}
    for name, node in graph.outputs.items():
        producer = skip_views(node)
        if isinstance(producer.op, ArgMax) and not isinstance(producer.op, ArgMin):
            node, axis = producer.inputs
            is_classifier = axis.is_constant and axis.require_int("axis") in (-1, node.rank - 1)
        else:
            is_classifier = isinstance(producer.op, Softmax | LogSoftmax) or (has_classes and len(graph.outputs) == 1)
        shapes = [x.shape for x in values.get(node, ())]
        if not shapes or not all(shape and all(shape) and set(shape[1:-1]) <= {1} for shape in shapes):
            continue
        widths = {shape[-1] for shape in shapes}
        if producer.op is LOGISTIC if widths == {1} else is_classifier and len(widths) == 1:
            scores[name] = node
    return scores


def compare_predictions(
    actual: Sequence[HostArray], expected: Sequence[HostArray], labels: Sequence[Label] | None
) -> Predictions:
    float_classes, quantized_classes = _predict_classes(expected), _predict_classes(actual)
    if labels is not None and len(labels) != len(float_classes):
        labels = None
    return Predictions(max(expected[0].shape[-1], 2), float_classes, quantized_classes, labels)


def _predict_classes(scores: Sequence[HostArray]) -> HostArray:
    rows = np.concatenate([x.reshape(-1, x.shape[-1]) for x in scores])
    classes: HostArray = rows.argmax(1) if rows.shape[1] > 1 else (rows[:, 0] > 0.5).astype(int)
    return classes


def map_class_indices(labels: Sequence[Label], class_count: int, options: Options) -> dict[Label, int] | None:
    """Return the class index of each of a dataset's `labels`, or None if they do not fit `class_count` classes."""
    distinct = set(labels)
    if options.labels is not None:
        with suppress(DiagnosticError):  # the metadata writer reports an unreadable file
            names = read_labels(os.fspath(options.labels))
            if len(names) == class_count and distinct <= set(names):
                return {name: index for index, name in enumerate(names)}
    if all(str(label).isdecimal() for label in distinct):
        indices = {label: int(label) for label in distinct}
        return indices if max(indices.values()) < class_count else None
    if len(distinct) == class_count and all(isinstance(label, str) for label in distinct):
        return {label: index for index, label in enumerate(sorted(distinct))}  # as Keras and scikit-learn do
    return None
