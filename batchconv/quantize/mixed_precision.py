"""Mixed-precision search: rank layers by sensitivity, and promote them until every output meets `accuracy_floor`."""

import heapq
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from batchconv.builder import Context
from batchconv.ir import Node
from batchconv.quantize.accuracy import NoiseEvaluator
from batchconv.quantize.classification import Predictions
from batchconv.quantize.holdout import EvaluationSet
from batchconv.quantize.precision import Precision, Scheme
from gpu_kernels import HostArray

_SEARCH_COST = 1e9
_MIN_TRIALS, _MAX_TRIALS = 20, 120
_MIN_UNCALIBRATED_TRIALS = 8  # without calibration, the search is most of the conversion time
_TARGET_NOISE_FRACTION = 0.7  # the search sees only a subset of the samples, so it needs a margin for the others
# of the maximum noise ratio; below it, a result from a few samples needs no validation
_SKIP_VALIDATION_NOISE_FRACTION = 0.25
_VALIDATION_COST = 2e8
_MIN_VALIDATION_SAMPLES, _MAX_VALIDATION_SAMPLES = 32, 512


class Sensitivity(NamedTuple):
    noise_ratio: float  # that the layer alone adds to the worst output
    group_size: int  # the number of layers that were measured together, and divide their noise equally


Sensitivities = dict[tuple[Node, Precision], Sensitivity]  # by layer and the precision that was measured


@dataclass
class SearchResult:
    precisions: dict[Node, Precision]
    names: list[str]
    initial_ratios: HostArray  # the ratio of noise to signal for each name
    final_ratios: HostArray  # with `precisions`, or the lowest reachable ratio if that violates `accuracy_floor`
    predictions: dict[str, Predictions] = field(default_factory=dict)  # with `precisions`, by classifier output
    sensitivities: Sensitivities = field(default_factory=dict)


def search_mixed_precision(
    scheme: Scheme, evaluator: NoiseEvaluator, samples: EvaluationSet, context: Context
) -> SearchResult:
    """Return precisions under which every output reaches `accuracy_floor`, if any exist.

    The search evaluates the subset of `samples` that `evaluator` holds, and its result is validated on a larger subset.
    """
    max_noise_ratio = _get_max_noise_ratio(context)
    result = _search_precisions(scheme, evaluator, max_noise_ratio, context)
    budgeted_count = int(_VALIDATION_COST / evaluator.cost)
    validation_set = samples.select_subset(min(max(budgeted_count, _MIN_VALIDATION_SAMPLES), _MAX_VALIDATION_SAMPLES))
    has_large_margin = (
        not result.precisions and (result.final_ratios <= max_noise_ratio * _SKIP_VALIDATION_NOISE_FRACTION).all()
    )
    if len(validation_set) <= len(evaluator.samples) or (has_large_margin and budgeted_count < len(validation_set)):
        return result
    validation_evaluator = NoiseEvaluator(scheme.graph, validation_set, context, previous=evaluator)
    return validate_search_result(result, scheme, validation_evaluator, len(evaluator.samples), context)


def validate_search_result(
    initial_result: SearchResult, scheme: Scheme, evaluator: NoiseEvaluator, sample_count: int, context: Context
) -> SearchResult:
    """Validate `initial_result` on the samples of `evaluator`.

    On failure, search at most twice on the `sample_count` noisiest samples.
    """
    max_noise_ratio = _get_max_noise_ratio(context)
    precisions = dict(initial_result.precisions) if context.can_promote_layers else {}
    sensitivities = initial_result.sensitivities
    errors = evaluator.measure_errors(scheme, precisions)
    initial_ratios = final_ratios = evaluator.compute_noise_ratios(errors)
    if precisions:  # the subset already failed without `precisions`, so avoid another evaluation of all samples
        initial_ratios = (
            initial_result.initial_ratios
            if initial_result.names == evaluator.names
            else evaluator.measure_noise_ratios(scheme, {})
        )
    for is_first_attempt in (True, False):
        # after a search on these samples, they underestimate the noise too
        if (final_ratios <= max_noise_ratio * (1 if is_first_attempt else _TARGET_NOISE_FRACTION)).all():
            break
        subset_evaluator = NoiseEvaluator(
            scheme.graph,
            evaluator.select_noisiest_samples(errors, max_noise_ratio, sample_count),
            context,
            previous=evaluator,
        )
        # First require only the improvement that the full set needs. Requiring `max_noise_ratio` could double the file
        # size.
        current_ratio = (
            subset_evaluator.measure_noise_ratios(scheme, precisions).max(initial=0) if is_first_attempt else 0
        )
        subset_result = _search_precisions(
            scheme, subset_evaluator, max_noise_ratio * max(current_ratio / final_ratios.max(), 1), context
        )
        sensitivities = subset_result.sensitivities | sensitivities  # the noisiest samples are less representative
        if promotions := {
            layer: new
            for layer, new in subset_result.precisions.items()
            if new > precisions.get(layer, Precision.QUANTIZED)
        }:
            precisions |= promotions
            errors = evaluator.measure_errors(scheme, precisions)
            final_ratios = evaluator.compute_noise_ratios(errors)
    # the conversion would fail, so a search on all of the samples is worth its cost
    if (final_ratios > max_noise_ratio).any():
        return _search_precisions(scheme, evaluator, max_noise_ratio, context)
    predictions = evaluator.get_predictions(precisions)
    return SearchResult(precisions, evaluator.names, initial_ratios, final_ratios, predictions, sensitivities)


def _get_max_noise_ratio(context: Context) -> float:
    return 10 ** (-context.options.accuracy_floor / 10)


def _search_precisions(
    scheme: Scheme, evaluator: NoiseEvaluator, max_noise_ratio: float, context: Context
) -> SearchResult:
    initial_ratios = evaluator.measure_noise_ratios(scheme, {})
    if (initial_ratios <= max_noise_ratio).all():
        return SearchResult({}, evaluator.names, initial_ratios, initial_ratios, evaluator.get_predictions({}))
    search = _SensitivitySearch(
        scheme, evaluator, _MIN_UNCALIBRATED_TRIALS if context.options.calibration is None else _MIN_TRIALS
    )
    if (search.min_noise > max_noise_ratio).any():
        return SearchResult({}, evaluator.names, initial_ratios, search.min_noise)
    target = np.maximum(max_noise_ratio * _TARGET_NOISE_FRACTION, (max_noise_ratio + search.min_noise) / 2)
    # Weight rounding may use half of the noise budget. Weights are promoted, and the file grows, only beyond that.
    precisions = dict.fromkeys(search.all_float, Precision.WEIGHT_ONLY)
    weight_target = (target + search.min_noise) / 2
    if (search.measure_noise(precisions) > weight_target).any():
        precisions, _ = search.promote_sensitive_layers(
            precisions, scheme.weighted, Precision.WEIGHT_ONLY, weight_target
        )
    precisions = {node: precision for node, precision in precisions.items() if precision is Precision.FLOAT}
    if ((final_ratios := search.measure_noise(precisions) if precisions else initial_ratios) > target).any():
        remaining_layers = [node for node in scheme.layers if node not in precisions]
        precisions, final_ratios = search.promote_sensitive_layers(
            precisions, remaining_layers, Precision.QUANTIZED, target
        )
    predictions = evaluator.get_predictions(precisions)
    return SearchResult(precisions, evaluator.names, initial_ratios, final_ratios, predictions, search.sensitivities)


class _SensitivitySearch:
    def __init__(self, scheme: Scheme, evaluator: NoiseEvaluator, min_trials: int) -> None:
        self._scheme, self._evaluator = scheme, evaluator
        self.sensitivities: Sensitivities = {}
        self.all_float = dict.fromkeys((*scheme.layers, *scheme.weighted), Precision.FLOAT)
        self.min_noise = self.measure_noise(self.all_float)  # from integer inputs and outputs
        evaluation_count = _SEARCH_COST / evaluator.cost
        self._sample_count = int(min(max(evaluation_count / _MAX_TRIALS, 1), len(evaluator.samples)))
        self._trial_count = int(min(max(evaluation_count / self._sample_count, min_trials), _MAX_TRIALS))

    def measure_noise(self, precisions: dict[Node, Precision], sample_count: int | None = None) -> HostArray:
        return self._evaluator.measure_noise_ratios(self._scheme, precisions, sample_count)

    def promote_sensitive_layers(
        self, precisions: dict[Node, Precision], layers: list[Node], current_precision: Precision, target: HostArray
    ) -> tuple[dict[Node, Precision], HostArray]:
        """Promote from `current_precision` by one step the fewest of `layers` that reduce the noise ratio to
        `target`.
        """
        ranking = self._rank_layers(layers, current_precision, target)
        # Noise is approximately additive, which gives the initial count for a binary search.
        cumulative_noise = np.cumsum([sensitivity for _, sensitivity in reversed(ranking)])
        failing_count, count, best = 0, min(max(int((cumulative_noise > 1).sum()), 1), len(ranking)), None
        while best is None or best[0] - failing_count > max(1, best[0] // 4):
            trial = precisions | {layer: Precision(current_precision + 1) for layer, _ in ranking[:count]}
            noise = self.measure_noise(trial)
            if (noise <= target).all() or count == len(ranking):
                best = (count, trial, noise)
            else:
                failing_count = count
            count = min(count * 2, len(ranking)) if best is None else (failing_count + best[0]) // 2
        return best[1], best[2]

    def _rank_layers(self, layers: list[Node], precision: Precision, target: HostArray) -> list[tuple[Node, float]]:
        """Return `layers` by descending sensitivity, each with its noise as a fraction of `target`.

        A contiguous range of layers is evaluated at `precision` with all others in float. The noisiest range is
        bisected next.
        """

        def evaluate_range(start: int, stop: int) -> tuple[float, int, int]:
            noise = self.measure_noise(
                self.all_float | dict.fromkeys(layers[start:stop], precision), self._sample_count
            )
            added_ratio = max(float((noise - self.min_noise).max()), 0)
            for layer in layers[start:stop]:
                self.sensitivities[layer, precision] = Sensitivity(added_ratio / (stop - start), stop - start)
            return -float(((noise - self.min_noise) / target).max()), start, stop

        layer_ranges, single_layer_ranges = [(-np.inf, 0, len(layers))], []
        for _ in range(self._trial_count // 2):
            while layer_ranges and layer_ranges[0][2] - layer_ranges[0][1] == 1:
                single_layer_ranges.append(heapq.heappop(layer_ranges))
            if not layer_ranges or -layer_ranges[0][0] < 0.05:
                break
            _, start, stop = heapq.heappop(layer_ranges)
            for half in ((start, (start + stop) // 2), ((start + stop) // 2, stop)):
                heapq.heappush(layer_ranges, evaluate_range(*half))
        by_density = sorted(layer_ranges + single_layer_ranges, key=lambda run: (run[0] / (run[2] - run[1]), run[1]))
        return [(layer, -noise / (stop - start)) for noise, start, stop in by_density for layer in layers[start:stop]]
