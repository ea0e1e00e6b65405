"""Comparing a file's outputs on its target's runtime with those of LiteRT's built-in kernels on the same file."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from batchconv.diagnostics import ConversionError, Origin
from batchconv.ir import Graph, Node
from batchconv.ir.dims import is_static
from batchconv.ir.quantized_arrays import dequantize_array, quantize_array
from batchconv.ir.types import FLOATS, INDEX_TYPES
from batchconv.ops.opaque import VariableTensor
from batchconv.verify.comparison import Difference, compute_difference, compute_relative_noise, get_tolerance
from batchconv.verify.dataflow import Dataflow, find_random_nodes
from batchconv.verify.input_generation import Feeds, fill_quantized_ranges, find_quantized_types, shuffle_elements
from batchconv.verify.input_search import InputSearch
from batchconv.verify.litert_process import InferenceOutputs
from batchconv.verify.models_under_test import InterpretedGraph, WrittenFile, create_verification_error
from batchconv.verify.source_file import describe_invalid_feeds
from gpu_kernels import HostArray

type _Metric = Callable[[HostArray, HostArray], Difference]

_NOISY_CALL_COUNT = 4  # one label, or one saturated softmax, is too small a sample
_SINGLE_CALL_ELEMENTS = 1 << 21  # of all activations: reference kernels and software GPUs take seconds for each call
_QUANTIZED_NOISE = 0.15  # of the norm. The GPU computes quantized layers in floats, and differs the most.
_MAX_MISMATCH_FRACTION = 0.02  # of the elements after a discontinuous op
_MAX_QUANTIZED_MISMATCH_FRACTION = 0.5
_SENSITIVITY_FACTOR = 3.0  # the permitted error, over the change that rounding causes in LiteRT itself


class TargetComparison:
    """`calls` holds valid inputs for the target's runtime, and is empty if none could be generated."""

    def __init__(self, file: WrittenFile, unquantized: Graph | None = None) -> None:
        """With `unquantized`, the graph before quantization, a difference within the quantization error is allowed."""
        self._unquantized = unquantized
        self._file, self._graph = file, file.graph
        self._nodes = list(file.graph.walk())
        self._is_quantized = any(node.type.quant or node.op.name == "FAKE_QUANT" for node in self._nodes)
        self._tolerance = get_tolerance({node.dtype for node in self._nodes if node.inputs})
        self._discontinuous_nodes = Dataflow(file.graph).find_dependents(x for x in self._nodes if x.op.discontinuous)
        self._quantized_types = find_quantized_types(file.graph)
        self.calls: list[Feeds] = []
        self.expected: InferenceOutputs = []
        if not all(node.op.runs_in_python for node in self._nodes):
            return
        # Some kernels read out of bounds on an invalid index, which only the interpreter detects.
        has_indices = any(x.dtype in INDEX_TYPES and not x.is_constant for node in self._nodes for x in node.inputs)
        for feeds in (search := InputSearch(file.graph)):
            if not (has_indices and describe_invalid_feeds(file.graph, feeds, file.session)):
                with suppress(ConversionError):
                    expected = file.run(calls := self._create_calls(feeds), xnnpack=False)
                    if search.record_outputs(feeds, expected[0]):
                        self.calls, self.expected = calls, expected

    def _create_calls(self, feeds: Feeds) -> list[Feeds]:
        generator = np.random.default_rng(0)
        feeds = fill_quantized_ranges(self._graph, feeds, generator)
        element_count = sum(math.prod(x.shape) for x in self._nodes if x.inputs and is_static(x.shape))
        # The runtimes reset variable tensors at different times.
        if element_count > _SINGLE_CALL_ELEMENTS or any(isinstance(node.op, VariableTensor) for node in self._nodes):
            return [feeds]
        count = _NOISY_CALL_COUNT if self._is_quantized or self._discontinuous_nodes else 2
        return [feeds, *(shuffle_elements(feeds, generator) for _ in range(count - 1))]

    def compare_outputs(self, call_outputs: Sequence[Feeds], runtime: str) -> float:
        """Return the largest error in `call_outputs`. Raises `ConversionError` if rounding does not explain it."""
        errors, random_nodes = [0.0], find_random_nodes(self._graph)
        for name, node in self._graph.outputs.items():
            if node in random_nodes:
                continue
            actual, expected = (
                _concatenate_calls(call_outputs, name, node),
                _concatenate_calls(self.expected, name, node),
            )
            criteria = [(metric, metric(actual, expected), limit) for metric, limit in self._list_metrics(node)]
            if not any(mismatch.error <= limit for _, mismatch, limit in criteria) and not any(
                mismatch.error <= factor * metric(_concatenate_calls(outputs, name, node), expected).error < np.inf
                for metric, mismatch, _ in criteria
                for factor, outputs in self._baselines
            ):
                raise create_verification_error(
                    Origin(name, "output"),
                    f"the output on {runtime} differs from that on LiteRT's CPU kernels: {criteria[0][1].description}",
                    "Find the layer by converting parts of the model with --outputs, or use --target cpu.",
                )
            errors.append(min(mismatch.error for _, mismatch, _ in criteria))
        return max(errors)

    def _list_metrics(self, node: Node) -> list[tuple[_Metric, float]]:
        """Return the metrics for the output `node` with their limits. One that is within its limit suffices."""
        metrics: list[tuple[_Metric, float]] = [(compute_difference, self._tolerance)]
        if self._is_quantized and (node.type.quant or node.dtype in FLOATS):
            metrics = [(compute_relative_noise, _QUANTIZED_NOISE)]
        if node.type.quant:
            metrics.append((partial(_compute_mismatch_fraction, step=1.5 * max(node.type.quant.scales)), 0))
        if node in self._discontinuous_nodes:
            limit = _MAX_QUANTIZED_MISMATCH_FRACTION if self._is_quantized else _MAX_MISMATCH_FRACTION
            metrics.append((partial(_compute_mismatch_fraction, tolerance=self._tolerance), limit))
        return metrics

    @cached_property
    def _baselines(self) -> list[tuple[float, InferenceOutputs]]:
        """Other valid outputs, each with the multiple of its difference from `expected` that is allowed."""
        baselines = [(_SENSITIVITY_FACTOR, outputs) for outputs in self._compute_perturbed_outputs()]
        if self._unquantized is None:
            return baselines
        inputs, outputs = self._graph.inputs, self._graph.outputs
        calls = [
            {name: dequantize_array(np, feeds[name], inputs[name].type) for name in self._unquantized.inputs}
            for feeds in self.calls
        ]
        unquantized_outputs: InferenceOutputs = [
            {name: quantize_array(np, results[name], node.type) for name, node in outputs.items()}
            for results in InterpretedGraph(self._unquantized, self._file.session).run(calls)
        ]
        return [*baselines, (1, unquantized_outputs)]

    def _compute_perturbed_outputs(self) -> list[InferenceOutputs]:
        """Return LiteRT's outputs with other rounding errors: from XNNPACK, and on slightly different inputs."""
        generator, relative_step = np.random.default_rng(0), 2**-9 if self._is_quantized else 2**-20

        def flip_low_bits(x: HostArray) -> HostArray:
            return np.asarray(x ^ (generator.random(x.shape) < 0.25), x.dtype)

        def perturb_array(x: HostArray, node: Node) -> HostArray:
            if x.dtype in FLOATS and (quantized_type := self._quantized_types.get(node)):
                stored = np.asarray(quantize_array(np, x, quantized_type))
                return np.asarray(dequantize_array(np, flip_low_bits(stored), quantized_type), x.dtype)
            if x.dtype in FLOATS:
                return np.asarray(x * (1 + generator.uniform(-relative_step, relative_step, x.shape)), x.dtype)
            return flip_low_bits(x) if node.type.quant else x

        calls = [
            {name: perturb_array(x, self._graph.inputs[name]) for name, x in feeds.items()} for feeds in self.calls
        ]
        outputs = []
        for variant, xnnpack in ((self.calls, True), (calls, False)):
            with suppress(ConversionError):
                outputs.append(self._file.run(variant, xnnpack))
        return outputs


def _concatenate_calls(call_outputs: Sequence[Feeds] | InferenceOutputs, name: str, node: Node) -> HostArray:
    return np.concatenate([np.ravel(dequantize_array(np, outputs[name], node.type)) for outputs in call_outputs])


def _compute_mismatch_fraction(
    actual: HostArray, expected: HostArray, tolerance: float = 0, step: float = 0
) -> Difference:
    """Return the fraction of elements that differ by more than `step`, and floats by more than `tolerance` too."""
    if actual.shape != expected.shape or not expected.size or expected.dtype.kind not in "biuf":
        return compute_difference(actual, expected)
    finite = np.isfinite(expected)
    bound = step + (tolerance * float(np.abs(expected[finite]).max(initial=0)) if expected.dtype in FLOATS else 0)
    count = int(np.count_nonzero(finite & ~(np.abs(actual.astype(np.float64) - expected) <= bound)))
    return Difference(count / expected.size, f"{count} of {expected.size} values differ")
