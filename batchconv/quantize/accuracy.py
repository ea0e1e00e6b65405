"""Measuring the quantization noise of a graph's outputs relative to the float graph's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from batchconv.builder import Builder, Context
from batchconv.interpreter import Deadline, Interpreter, InvalidValues
from batchconv.interpreter.batching import can_batch
from batchconv.interpreter.cost_model import estimate_evaluation_cost, get_known_size
from batchconv.interpreter.parallel import map_in_threads, should_use_threads
from batchconv.interpreter.placement import can_run_on_cupy, run_on_best_backend
from batchconv.ir import Graph, Node, Op
from batchconv.ir.quantized_arrays import dequantize_array, quantize_array
from batchconv.ir.types import F32, F64
from batchconv.ops.linear import Softmax, WeightedOp
from batchconv.ops.quantization import Dequantize, FakeQuant
from batchconv.ops.shape import Range
from batchconv.quantize.classification import Predictions, compare_predictions, find_class_scores
from batchconv.quantize.graphs import rebuild, skip_views
from batchconv.quantize.holdout import EvaluationSet
from batchconv.quantize.precision import Precision, Precisions, Scheme
from batchconv.quantize.samples import Sample
from gpu_kernels import ArrayModule, HostArray, to_host

_MEASUREMENT_COST_BUDGET = 1e8
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 4, 64
_SCALE_GAP = 8
_MAX_NOISE_RATIO = 1e3  # the noise-to-signal ratio assigned to an invalid result
_NEGLIGIBLE_LOGIT_GAP = 7  # a logit this far below the maximum has negligible probability
_TIMEOUT_SECONDS = 1200
_MAX_CACHED_WEIGHTS = 1 << 27


@dataclass(frozen=True, eq=False)
class _TensorMetric:
    """A metric that must meet `accuracy_floor`: the noise power of `node` divided by its signal power."""

    name: str
    node: Node

    def compute_signal_power(self, expected: HostArray) -> float:
        return _compute_power(expected)

    def compute_noise_power(self, actual: HostArray, expected: HostArray) -> float:
        return _compute_power(np.where(np.isfinite(actual), actual - expected, expected * _MAX_NOISE_RATIO))


@dataclass(frozen=True, eq=False)
class _SliceMetric(_TensorMetric):
    """Measures `indices` along `axis` separately: small values, such as scores beside boxes, add negligible power."""

    axis: int
    indices: HostArray

    def compute_signal_power(self, expected: HostArray) -> float:
        return super().compute_signal_power(expected.take(self.indices, self.axis))

    def compute_noise_power(self, actual: HostArray, expected: HostArray) -> float:
        return super().compute_noise_power(actual.take(self.indices, self.axis), expected.take(self.indices, self.axis))


@dataclass(frozen=True, eq=False)
class _Top2MarginMetric(_TensorMetric):
    """The noise that a softmax would have if its top two logits were equal. A saturated softmax masks that noise."""

    beta: float
    min_logit: float  # logits below this have negligible probability, and may have been clipped
    allowance: float

    def compute_signal_power(self, expected: HostArray) -> float:
        return self.allowance * expected[..., 0].size

    def compute_noise_power(self, actual: HostArray, expected: HostArray) -> float:
        errors = np.maximum(actual, self.min_logit) - np.maximum(expected, self.min_logit)
        pair = np.take_along_axis(errors, np.argpartition(expected, -2)[..., -2:], -1)
        return _compute_power((pair[..., 0] - pair[..., 1]) * self.beta / 2)


def _compute_power(values: HostArray) -> float:
    return float(np.square(values[np.isfinite(values)], dtype=F64).sum())


def compute_sqnr_db(noise: float) -> float:
    return round(-10 * math.log10(max(noise, 1e-15)), 1)


def select_search_samples(graph: Graph, samples: EvaluationSet) -> EvaluationSet:
    """Return a subset that is cheap enough to evaluate in every trial of a search."""
    count = int(_MEASUREMENT_COST_BUDGET / estimate_evaluation_cost(graph, samples.held_out[0]))
    return samples.select_subset(min(max(count, _MIN_SAMPLE_COUNT), _MAX_SAMPLE_COUNT))


class NoiseEvaluator:
    def __init__(
        self,
        graph: Graph,
        evaluation_set: EvaluationSet,
        context: Context,
        timeout: float = _TIMEOUT_SECONDS,
        previous: "NoiseEvaluator | None" = None,
    ) -> None:
        """`previous` is an evaluator of the same `graph`, whose float results are reused for common samples."""
        samples, self._held_out_count = evaluation_set.get_samples(), len(evaluation_set.held_out)
        self._timeout, self._tie_allowance = timeout, evaluation_set.tie_allowance
        self._opaque_op_runner = context.opaque_op_runner
        self._caches_weights = sum(get_known_size(x) for x in set(graph.walk()) if x.is_constant) <= _MAX_CACHED_WEIGHTS
        self._b, self._dequantized_constants = Builder(context), dict[Node, Node]()
        self.cost, self.samples = estimate_evaluation_cost(graph, samples[0]), list(samples)
        self._device, self._outputs = context.device, {node: name for name, node in graph.outputs.items()}
        probes = _find_measured_tensors(graph)
        softmaxes = {name: softmax for name, node in probes.items() if (softmax := _find_producing_softmax(node))}
        nodes = list(dict.fromkeys([*probes.values(), *(softmax.inputs[0] for softmax in softmaxes.values())]))
        self._expected = dict(zip(nodes, self._compute_references(graph, nodes, previous)))
        metrics = [m for name, node in probes.items() for m in _create_metrics(name, node, self._expected[node])]
        for name, softmax in softmaxes.items():
            metrics += _create_top2_metrics(name, softmax, self._expected[softmax.inputs[0]], self._tie_allowance)
        signals = {metric: list(map(metric.compute_signal_power, self._expected[metric.node])) for metric in metrics}
        self._metrics = [metric for metric in metrics if any(signals[metric])]
        self.names = [metric.name for metric in self._metrics]
        # By output name: the number of values that its metric is based on.
        self.value_counts = {name: sum(x.size for x in self._expected[node]) for name, node in probes.items()}
        self.is_finite = all(np.isfinite(x).any() for values in self._expected.values() for x in values if x.size)
        self._signals = np.reshape([signals[metric] for metric in self._metrics], (-1, len(samples)))
        self._labels = evaluation_set.labels
        has_classes = bool(self._labels) or context.options.labels is not None
        self._class_scores = find_class_scores(graph, self._expected, has_classes)
        self._predictions: dict[frozenset[tuple[Node, Precision]], dict[str, Predictions]] = {}

    def get_predictions(self, precisions: Precisions) -> dict[str, Predictions]:
        """Return the predictions of each classifier output, if `precisions` were measured on all samples."""
        return self._predictions.get(frozenset(precisions.items()), {})

    def measure_noise_ratios(self, scheme: Scheme, precisions: Precisions, count: int | None = None) -> HostArray:
        """Return the noise-to-signal ratio for each of `names`, on the first `count` samples."""
        return self.compute_noise_ratios(self.measure_errors(scheme, precisions, count))

    def compute_noise_ratios(self, errors: HostArray) -> HostArray:
        """Return the noise-to-signal ratios for `errors`. Calibration samples can raise a ratio, but never lower it."""
        noise = np.maximum(errors[:, : self._held_out_count].mean(1), errors.mean(1))
        ratios: HostArray = noise / self._signals.mean(1)
        return ratios.clip(max=_MAX_NOISE_RATIO)

    def select_noisiest_samples(self, errors: HostArray, max_noise_ratio: float, count: int) -> EvaluationSet:
        """Return the `count` samples whose `errors` most exceed the ratio `max_noise_ratio`, in their original
        order.
        """
        excess = (errors - max_noise_ratio * self._signals) / self._signals.sum(1, keepdims=True)
        indices = sorted(np.argsort(excess.max(0), kind="stable")[-count:])
        return EvaluationSet([self.samples[index] for index in indices], tie_allowance=self._tie_allowance)

    def measure_errors(self, scheme: Scheme, precisions: Precisions, count: int | None = None) -> HostArray:
        """Return the noise power, with a row for each of `names` and a column for each of the first `count` samples."""
        quantized_graph = scheme.build(precisions, simulated=True)
        count, outputs = count or len(self.samples), quantized_graph.graph.outputs
        nodes = [
            outputs[self._outputs[x]] if x in self._outputs else quantized_graph.counterparts[x] for x in self._expected
        ]
        rebuilt: dict[Node, Node] = {}
        try:
            graph = rebuild(quantized_graph.graph, self._b, self._dequantize_weights, rebuilt)
            values = self._evaluate_nodes(graph, [rebuilt[node] for node in nodes], self.samples[:count])
            results = dict(zip(self._expected, values))
        except InvalidValues:
            return np.full((len(self.names), count), np.inf)
        if count == len(self.samples):
            held_out = slice(self._held_out_count)
            self._predictions[frozenset(precisions.items())] = {
                name: compare_predictions(results[node][held_out], self._expected[node][held_out], self._labels)
                for name, node in self._class_scores.items()
                if [x.shape for x in results[node]] == [x.shape for x in self._expected[node]]
            }
        errors = [
            metric.compute_noise_power(x, y) if x.shape == y.shape else metric.compute_signal_power(y)
            for metric in self._metrics
            for x, y in zip(results[metric.node], self._expected[metric.node])
        ]
        return np.reshape(errors, (-1, count))

    def _dequantize_weights(self, node: Node, op: Op, inputs: tuple[Node, ...]) -> Node | None:
        """Replace quantized weights with cached float constants: dequantizing them per sample would dominate the
        cost.
        """
        if not self._caches_weights:
            return None
        if isinstance(op, Dequantize) and inputs[0].is_constant:
            return self._dequantize_constant(inputs[0])
        if (
            isinstance(op, WeightedOp)
            and (parts := op.get_input_weights_bias(inputs))[1].is_constant
            and parts[1].type.quant
        ):
            return self._b.create_node(
                op,
                op.replace_input_weights_bias(inputs, parts[0], self._dequantize_constant(parts[1]), parts[2]),
                node.type,
            )
        return None

    def _dequantize_constant(self, constant: Node) -> Node:
        if constant not in self._dequantized_constants:
            self._dequantized_constants[constant] = self._b.const(
                dequantize_array(np, constant.value, constant.type), F32
            )
        return self._dequantized_constants[constant]

    def _compute_references(
        self, graph: Graph, nodes: list[Node], previous: "NoiseEvaluator | None"
    ) -> list[tuple[HostArray, ...]]:
        if previous is None or not can_batch(graph):  # with state, a result depends on the preceding samples
            return self._evaluate_nodes(graph, nodes, self.samples)
        references = dict(zip(map(id, previous.samples), zip(*(previous._expected[node] for node in nodes))))
        if new_samples := [sample for sample in self.samples if id(sample) not in references]:
            references.update(zip(map(id, new_samples), zip(*self._evaluate_nodes(graph, nodes, new_samples))))
        return list(zip(*(references.get(id(sample), ()) for sample in self.samples)))

    def _evaluate_nodes(
        self, graph: Graph, nodes: list[Node], samples: Sequence[Sample]
    ) -> list[tuple[HostArray, ...]]:
        """Return the real values of each of `nodes` on `samples`."""
        probed = replace(graph, outputs={str(index): node for index, node in enumerate(nodes)})

        def run(xp: ArrayModule) -> list[tuple[HostArray, ...]]:
            interpreter = Interpreter(xp, deadline=Deadline(self._timeout), opaque_op_runner=self._opaque_op_runner)

            def evaluate_sample(sample: Sample) -> list[HostArray]:
                feeds = [quantize_array(xp, xp.asarray(x), node.type) for x, node in zip(sample, graph.inputs.values())]
                values = interpreter.run(probed, feeds)
                return [to_host(dequantize_array(xp, x, node.type)) for x, node in zip(values, nodes)]

            if xp is np and len(samples) > 1 and should_use_threads(probed, self.cost):
                return list(zip(*map_in_threads(evaluate_sample, samples)))
            return list(zip(*map(evaluate_sample, samples)))

        return run_on_best_backend(
            self._device, "accuracy", self.cost * len(self.samples), run, can_run_on_cupy(probed)
        )


def _find_measured_tensors(graph: Graph) -> dict[str, Node]:
    """Return the float outputs. Labels and rankings are sensitive to any noise, so their float inputs replace them."""
    ranked = set[Node]()
    for node in graph:
        ranks = node.op.discontinuous and not node.op.elementwise and node.op.name not in (FakeQuant.name, Range.name)
        if (ranks and any(x.dtype == F32 for x in node.inputs)) or ranked.intersection(node.inputs):
            ranked.add(node)
    probes = {name: node for name, node in graph.outputs.items() if node.dtype == F32 and node not in ranked}
    visited = set(probes.values())
    for name, output in graph.outputs.items():
        pending = [output]
        while pending:
            if (node := pending.pop()) in visited or not node.inputs or node.op.reads_shape_only:
                continue
            visited.add(node)
            if node.dtype == F32 and node not in ranked:
                probes[f"{name} (ahead of it, {node.origin.name})"] = node
            else:
                pending += node.inputs
    return probes


def _find_producing_softmax(node: Node) -> Node | None:
    node = skip_views(node)
    return node if isinstance(node.op, Softmax) and node.op.beta > 0 else None


def _create_top2_metrics(
    name: str, softmax: Node, logits: tuple[HostArray, ...], allowance: float
) -> Iterator[_TensorMetric]:
    assert isinstance(softmax.op, Softmax)
    if all(x.size and x.shape[-1] > 1 for x in logits):
        min_logit = min(float(x.max(-1).min()) for x in logits) - _NEGLIGIBLE_LOGIT_GAP / softmax.op.beta
        yield _Top2MarginMetric(f"{name} (in a close call)", softmax.inputs[0], softmax.op.beta, min_logit, allowance)


def _create_metrics(name: str, node: Node, values: tuple[HostArray, ...]) -> Iterator[_TensorMetric]:
    yield _TensorMetric(name, node)
    arrays = [np.abs(np.nan_to_num(x, posinf=0, neginf=0)) for x in values]
    if not all(x.size and x.ndim == arrays[0].ndim for x in arrays) or max(x.max() for x in arrays) <= 1:
        return  # all probabilities share one scale
    for axis, length in enumerate(arrays[0].shape):
        if length > 1 and all(x.shape[axis] == length for x in arrays):
            peaks = np.max([np.moveaxis(x, axis, 0).reshape(length, -1).max(1) for x in arrays], 0)
            sorted_peaks = np.sort(peaks[peaks > peaks.max() * 1e-6])
            for gap in np.flatnonzero(sorted_peaks[1:] > sorted_peaks[:-1] * _SCALE_GAP)[-2:]:
                small_indices = np.flatnonzero(peaks <= sorted_peaks[gap])
                yield _SliceMetric(
                    f"{name} (its {len(small_indices)} smallest along axis {axis})", node, axis, small_indices
                )
