"""Running the accuracy guard, and failing a conversion whose SQNR is below `accuracy_floor` or cannot be measured."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from batchconv.builder import Context
from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem
from batchconv.interpreter import InvalidValues
from batchconv.ir.types import I4
from batchconv.options.quantization import INTEGER_MODES
from batchconv.quantize.accuracy import NoiseEvaluator, compute_sqnr_db, select_search_samples
from batchconv.quantize.calibration import calibrate
from batchconv.quantize.generated_samples import InputGenerator, generate_sample_sets
from batchconv.quantize.holdout import EvaluationSet, hash_sample
from batchconv.quantize.mixed_precision import SearchResult, search_mixed_precision, validate_search_result
from batchconv.quantize.precision import Scheme
from batchconv.quantize.samples import Sample
from batchconv.quantize.settings import create_option_problem

_DISABLE_GUARD = "pass --no-accuracy-guard (accuracy_guard=False)"
_MIN_VALUE_COUNT = 8  # an SQNR from fewer output values often has an error above 6 dB
_GENERATED_INPUT_TIMEOUT = 60  # seconds; a generated input can cause an infinite loop


def check_on_calibration_data(
    scheme: Scheme, samples: Sequence[Sample], evaluation_set: EvaluationSet, context: Context
) -> SearchResult:
    """Search precisions on `evaluation_set`, a split of `samples`. Raise `ConversionError` below `accuracy_floor`."""
    _require_distinct_samples(samples)
    try:
        evaluator = NoiseEvaluator(scheme.graph, select_search_samples(scheme.graph, evaluation_set), context)
        if context.options.quantize in INTEGER_MODES:
            _require_enough_values(evaluator, len(samples))
        result = search_mixed_precision(scheme, evaluator, evaluation_set, context)
    except InvalidValues as error:
        # Calibration raises an error that names the sample.
        calibrate(scheme.graph, samples, context.device, context.opaque_op_runner)
        raise ConversionError(
            [create_option_problem("calibration", f"the model fails on a sample at {error}")]
        ) from error
    except NotImplementedError as error:
        reason = "the model has an operator that batchconv cannot evaluate, so accuracy cannot be measured"
        raise DiagnosticError(reason, f"Omit the calibration data, or {_DISABLE_GUARD}.") from error
    _require_min_sqnr(result, context)
    return result


def check_on_generated_inputs(scheme: Scheme, generate_inputs: InputGenerator, context: Context) -> SearchResult | None:
    """Search precisions on generated inputs. Return None if the float model cannot be evaluated on any."""
    has_int4_weights = any(node.dtype == I4 for node in scheme.build({}).graph.walk())
    # Generated inputs do not show that ties are rare, and int4 weights leave no margin to cover them.
    create_set = partial(EvaluationSet, tie_allowance=1) if has_int4_weights else EvaluationSet
    with suppress(NotImplementedError, MemoryError):
        for samples, extended_samples in generate_sample_sets(scheme.graph, generate_inputs, has_int4_weights):
            with suppress(InvalidValues):
                evaluator = NoiseEvaluator(scheme.graph, create_set(samples), context, _GENERATED_INPUT_TIMEOUT)
                if not evaluator.is_finite or not evaluator.names:
                    continue
                result = search_mixed_precision(scheme, evaluator, create_set(samples), context)
                with suppress(InvalidValues):  # the first samples were valid, so their result still applies
                    if result.precisions:
                        evaluator = NoiseEvaluator(
                            scheme.graph, create_set(extended_samples), context, _GENERATED_INPUT_TIMEOUT, evaluator
                        )
                        result = validate_search_result(result, scheme, evaluator, len(samples), context)
                _require_min_sqnr(result, context)
                return result
    return None


def _require_distinct_samples(samples: Sequence[Sample]) -> None:
    first_digest = hash_sample(samples[0])
    if all(hash_sample(sample) == first_digest for sample in samples):
        description = "one sample" if len(samples) == 1 else f"{len(samples)} constant samples, all identical"
        reason = f"accuracy on unseen inputs cannot be measured from {description}"
        hint = f"Give varied samples, preferably 100 or more, or {_DISABLE_GUARD}."
        raise ConversionError([create_option_problem("calibration", reason, hint)])


def _require_enough_values(evaluator: NoiseEvaluator, sample_count: int) -> None:
    for name, measured_count in evaluator.value_counts.items():
        if 0 < (value_count := measured_count * sample_count // len(evaluator.samples)) < _MIN_VALUE_COUNT:
            reason = (
                f"{sample_count} samples are too few to measure accuracy: "
                f"they give only {value_count} values of the output {name!r}"
            )
            required_count = math.ceil(_MIN_VALUE_COUNT * sample_count / value_count)
            hint = f"Give at least {required_count} samples, preferably 100 or more, or {_DISABLE_GUARD}."
            raise ConversionError([create_option_problem("calibration", reason, hint)])


def _require_min_sqnr(result: SearchResult, context: Context) -> None:
    options = context.options
    ratios = result.final_ratios if context.can_promote_layers else result.initial_ratios
    if not ratios.size or (snr_db := compute_sqnr_db(ratios.max())) >= options.accuracy_floor:
        return
    name = result.names[ratios.argmax()]
    loss = f"has a signal-to-noise ratio of {snr_db} dB, below the floor of {options.accuracy_floor:g} dB"
    lower_floor = math.ceil(snr_db) - 1
    override = f"pass --accuracy-floor {lower_floor} (accuracy_floor={lower_floor}), or " if lower_floor >= 0 else ""
    override = f"To accept the loss, {override}{_DISABLE_GUARD}."
    if not context.can_promote_layers and result.precisions:
        reason = f"with integers_only, this layer adds noise so that the output {name!r} {loss}"
        hint = f"Try --quantize int16x8, or drop --integers-only. {override}"
        raise ConversionError(Problem(layer.origin, reason, hint) for layer in result.precisions)
    integer_types = [
        f"--{option.replace('_', '-')} {dtype}"
        for option in ("input_type", "output_type")
        if (dtype := getattr(options, option)) not in (None, "float32")
    ]
    hint = override
    if integer_types:
        loss += f", because {' with '.join(integer_types)} rounds or clips the values too much"
        hint = f"Keep float32 inputs and outputs, or give them a range that fits their values. {override}"
    elif context.target.requires_integers:
        loss += ", even in the highest precision that the NPU supports"
        hint = f"Name the sensitive layers with --keep-float, which runs them on the CPU. {override}"
    raise ConversionError([Problem(Origin(name, "output"), f"the quantized output {loss}", hint)])
