"""Reporting the results of quantization as plain data and as warnings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from batchconv.builder import Context, Pass
from batchconv.diagnostics import format_names
from batchconv.ir import Node
from batchconv.ops.linear import WeightedOp
from batchconv.quantize.accuracy import compute_sqnr_db
from batchconv.quantize.classification import Predictions, map_class_indices
from batchconv.quantize.datasets.sequence import Label
from batchconv.quantize.input_scale import SCALE_HINT
from batchconv.quantize.mixed_precision import SearchResult
from batchconv.quantize.precision import Precision, QuantizedGraph


def list_source_names(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(node.origin.name for node in nodes))


@dataclass
class Report:
    context: Context
    sample_count: int = 0
    outputs: list[dict[str, object]] = field(default_factory=list)
    classifiers: list[dict[str, object]] = field(default_factory=list)
    sensitivity: list[dict[str, object]] = field(default_factory=list)
    float_layers: list[dict[str, object]] = field(default_factory=list)
    guarded_layers: list[dict[str, object]] = field(default_factory=list)
    default_ranges: list[str] = field(default_factory=list)
    scale_warnings: dict[str, str] = field(default_factory=dict)  # by signature

    def add_scale_warning(self, signature: str, reason: str | None) -> None:
        if reason is not None:
            self.scale_warnings[signature] = reason
            self.context.remarks.warn(f"In the calibration data, {reason}. {SCALE_HINT}")

    def add_graph(self, quantized_graph: QuantizedGraph) -> None:
        remark_log = self.context.remarks
        remark_log.record_applied(
            Pass.QUANTIZE, "tensors quantized", sum(bool(node.type.quant) for node in quantized_graph.graph.walk())
        )
        for node, reason in quantized_graph.float_reasons.items():
            remark_log.record_missed(Pass.QUANTIZE, node.origin, reason)
            self.float_layers.append({"name": node.origin.name, "operator": node.op.name, "reason": reason})
        if defaulted := list_source_names(quantized_graph.defaulted):
            self.default_ranges += defaulted
            remark_log.warn(
                "Tensors without a calibrated or trained range were quantized with "
                f"default_range={self.context.options.default_range}, which clips values outside it: "
                f"{format_names(defaulted)}."
            )

    def add_guard_result(self, signature: str, result: SearchResult, measured_on: str) -> None:
        remark_log = self.context.remarks
        for name, initial_db, final_db in zip(
            result.names, map(compute_sqnr_db, result.initial_ratios), map(compute_sqnr_db, result.final_ratios)
        ):
            metrics = {"snr_db": final_db, "unguarded_snr_db": initial_db, "measured_on": measured_on}
            self.outputs.append({"signature": signature, "name": name, **metrics})
        self._add_sensitivities(signature, result)
        for node, precision in result.precisions.items():
            description = "float arithmetic" + (" and weights" if precision is Precision.FLOAT else "")
            if self.context.target.requires_integers:
                has_residual = precision is Precision.FLOAT and isinstance(node.op, WeightedOp)
                description = "int16 activations" + " and residual weights" * has_residual
            remark_log.record_missed(Pass.QUANTIZE, node.origin, f"the accuracy guard assigned {description}")
            self.guarded_layers.append({"name": node.origin.name, "operator": node.op.name, "kept": description})
        if result.precisions:
            initial_db, final_db = (compute_sqnr_db(x.max()) for x in (result.initial_ratios, result.final_ratios))
            gain = f"from {initial_db} to {final_db} dB on {measured_on}"
            names = list_source_names(result.precisions)
            layers = format_names(names)
            if signature in self.scale_warnings:
                layers = f"{len(names)} of the layers, probably because of the scale of the samples"
            remark_log.warn(
                f"The accuracy guard raised the worst output {gain} by keeping in higher precision: {layers}."
            )

    def _add_sensitivities(self, signature: str, result: SearchResult) -> None:
        ranking = sorted(result.sensitivities.items(), key=lambda item: -item[1].noise_ratio)
        self.sensitivity += [
            {
                "signature": signature,
                "name": layer.origin.name,
                "operator": layer.op.name,
                "quantized": "weights" if precision is Precision.WEIGHT_ONLY else "all",
                "snr_db": compute_sqnr_db(noise_ratio),
                "group_size": group_size,
                "promoted": result.precisions.get(layer, Precision.QUANTIZED) > precision,
            }
            for (layer, precision), (noise_ratio, group_size) in ranking
        ]

    def add_predictions(
        self, signature: str, predictions: Mapping[str, Predictions], dataset_labels: Sequence[Label] | None
    ) -> None:
        for name, output in predictions.items():
            float_accuracy = quantized_accuracy = None
            if (
                output.labels
                and dataset_labels
                and (indices := map_class_indices(dataset_labels, output.class_count, self.context.options))
            ):
                true_classes = [indices[label] for label in output.labels]
                float_accuracy = float((output.float_classes == true_classes).mean())
                quantized_accuracy = float((output.quantized_classes == true_classes).mean())
            self.classifiers.append(
                {
                    "signature": signature,
                    "name": name,
                    "prediction_count": len(output.float_classes),
                    "top1_agreement": float((output.quantized_classes == output.float_classes).mean()),
                    "float_accuracy": float_accuracy,
                    "quantized_accuracy": quantized_accuracy,
                }
            )

    def as_data(self) -> dict[str, object]:
        options = self.context.options
        return {
            "mode": options.quantize,
            "samples": self.sample_count,
            "floor_db": options.accuracy_floor if options.accuracy_guard and self.outputs else None,
            "outputs": self.outputs,
            "classifiers": self.classifiers,
            "sensitivity": self.sensitivity,
            "guarded_layers": self.guarded_layers,
            "float_layers": self.float_layers,
            "default_ranges": self.default_ranges,
            "scale_warnings": self.scale_warnings,
        }
