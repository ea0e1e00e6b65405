"""Weight-only and full integer quantization, with a mixed-precision search to meet the minimum SQNR."""

from collections.abc import Sequence
from dataclasses import replace

from batchconv.builder import Builder, Context, ReplacementHistory
from batchconv.diagnostics import ConversionError, Origin, Problem
from batchconv.ir import Graph, Model, Node
from batchconv.ir.types import F16
from batchconv.ops.linear import WeightedOp
from batchconv.options.quantization import INTEGER_MODES
from batchconv.quantize.accuracy_check import check_on_calibration_data, check_on_generated_inputs
from batchconv.quantize.calibration import Statistics, calibrate
from batchconv.quantize.datasets.sequence import get_labels
from batchconv.quantize.dequantization import split_per_channel_dequantize
from batchconv.quantize.equalization import equalize
from batchconv.quantize.generated_samples import InputGenerator
from batchconv.quantize.holdout import EvaluationSet, split_samples
from batchconv.quantize.input_scale import SCALE_HINT, diagnose_input_scale
from batchconv.quantize.integer import FullIntegerQuantizer
from batchconv.quantize.interface import quantize_graph_inputs
from batchconv.quantize.precision import Precisions, Scheme
from batchconv.quantize.preparation import Preparation
from batchconv.quantize.report import Report
from batchconv.quantize.samples import Sample, load_samples
from batchconv.quantize.settings import (
    GENERATED_INPUT_MODES,
    check_options,
    create_option_problem,
    find_matching_layers,
    is_option_set,
)
from batchconv.quantize.weight_only import StoredWeights, WeightOnly

__all__ = ["quantize"]


def quantize(
    model: Model,
    context: Context,
    source: Model | None = None,
    lineage: ReplacementHistory | None = None,
    generate_inputs: InputGenerator = lambda graph: (),
) -> tuple[Model, dict[str, object]]:
    """Return `model` quantized as `context.options` specify, and plain data for the report.

    With the `source` that the passes began from, `keep_float` also matches the names of nodes fused into a layer.
    `generate_inputs` supplies the accuracy guard of a signature that has no calibration data.
    """
    options, report = context.options, Report(context)
    check_options(options, model)
    signatures = dict(model.signatures)
    if options.quantize:
        float_origins = find_matching_layers(options.keep_float or (), model, source, lineage or [])
        signatures = _Quantizer(model, context, float_origins, report, generate_inputs).quantize_signatures()
        signatures = split_per_channel_dequantize(signatures, context)
    if options.quantize not in INTEGER_MODES:
        signatures = {key: quantize_graph_inputs(graph, context) for key, graph in signatures.items()}
    return replace(model, signatures=signatures), report.as_data()


class _Quantizer:
    def __init__(
        self,
        model: Model,
        context: Context,
        float_origins: set[Origin],
        report: Report,
        generate_inputs: InputGenerator,
    ) -> None:
        self._model, self._context, self._options, self._float_origins = model, context, context.options, float_origins
        self._report, self._preparation, self._generate_inputs = report, Preparation(context), generate_inputs
        self._stored_weights = StoredWeights(model, context, self._preparation.qat_parameters)
        self._samples = load_samples(model, context)
        report.sample_count = max(map(len, self._samples.values()))

    def quantize_signatures(self) -> dict[str, Graph]:
        return {key: self._quantize_signature(key, graph) for key, graph in self._model.signatures.items()}

    def _quantize_signature(self, key: str, graph: Graph) -> Graph:
        options, samples = self._options, self._samples[key]
        graph = self._preparation.apply(graph)
        scheme: Scheme
        if options.quantize in INTEGER_MODES:
            evaluation_set = split_samples(graph, samples) if options.accuracy_guard else EvaluationSet([], samples)
            statistics = self._calibrate_graph(graph, evaluation_set.calibrated, samples)
            self._report.add_scale_warning(key, diagnose_input_scale(graph, samples, statistics))
            scheme = self._create_integer_scheme(graph, statistics)
        else:
            evaluation_set = EvaluationSet(samples, labels=get_labels(samples))
            self._report.add_scale_warning(key, diagnose_input_scale(graph, samples, Statistics()))
            scheme = WeightOnly(
                graph, self._context, self._stored_weights, self._float_origins, rounds_inputs=bool(samples)
            )
        quantized_graph = scheme.build({})
        if options.integers_only and quantized_graph.float_reasons:
            reasons = quantized_graph.float_reasons.items()
            raise ConversionError(Problem(x.origin, f"integers_only is set, but {reason}") for x, reason in reasons)
        has_loss = options.input_stats or any(x.type.quant or x.dtype == F16 for x in quantized_graph.graph.walk())
        if (
            options.accuracy_guard
            and has_loss
            and (precisions := self._run_accuracy_guard(key, scheme, evaluation_set))
        ):
            quantized_graph = scheme.build(precisions)
        self._report.add_graph(quantized_graph)
        return quantized_graph.graph

    def _calibrate_graph(self, graph: Graph, subset: Sequence[Sample], samples: Sequence[Sample]) -> Statistics:
        device, opaque_op_runner = self._context.device, self._context.opaque_op_runner
        try:
            return calibrate(graph, subset, device, opaque_op_runner)
        except ConversionError:
            calibrate(graph, samples, device, opaque_op_runner)  # raises with the sample's index in the user's data
            raise

    def _create_integer_scheme(self, graph: Graph, statistics: Statistics) -> FullIntegerQuantizer:
        context, trained = self._context, self._preparation.qat_parameters
        # Weights rounded for each signature's samples would differ, and be stored once per signature.
        if len({(len(g.use_counts), len(self._samples[key])) for key, g in self._model.signatures.items()}) > 1:
            statistics.patches.clear()
        elif statistics.tensors:

            def can_modify(node: Node) -> bool:
                is_trained = (
                    isinstance(node.op, WeightedOp) and node.op.get_input_weights_bias(node.inputs)[1] in trained
                )
                return not is_trained and node.origin not in self._float_origins

            per_channel = self._options.per_channel and self._options.quantize != "uint8"
            graph, statistics = equalize(graph, statistics, Builder(context), can_modify, per_channel)
        return FullIntegerQuantizer(graph, context, statistics, trained, self._float_origins)

    def _run_accuracy_guard(self, key: str, scheme: Scheme, evaluation_set: EvaluationSet) -> Precisions:
        """Return the precisions that the signature `key` needs to reach `accuracy_floor`, and report its accuracy."""
        context, mode = self._context, self._options.quantize
        if samples := self._samples[key]:
            try:
                result = check_on_calibration_data(scheme, samples, evaluation_set, context)
            except ConversionError as error:
                if (reason := self._report.scale_warnings.get(key)) is None:
                    raise
                # A failed conversion shows no warnings.
                raise ConversionError(
                    [create_option_problem("calibration", reason, SCALE_HINT), *error.problems]
                ) from error
            self._report.add_guard_result(key, result, "held-out samples")
            self._report.add_predictions(key, result.predictions, get_labels(samples))
            return result.precisions
        if mode in GENERATED_INPUT_MODES and (
            generated_result := check_on_generated_inputs(scheme, self._generate_inputs, context)
        ):
            self._report.add_guard_result(key, generated_result, "generated inputs")
            return generated_result.precisions
        reason = f"signature {key!r} has no calibration data"
        if mode in GENERATED_INPUT_MODES:
            reason += ", and could not be evaluated on generated inputs"
        if is_option_set(self._options, "accuracy_floor"):
            raise ConversionError([create_option_problem("accuracy_floor", reason, "Give samples with --calibration.")])
        if mode != "float16":
            context.remarks.warn(f"The loss from quantization was not measured: {reason}.")
        return {}
