"""Deciding whether a model's float64 arithmetic may be computed in float32."""

from collections.abc import Mapping
from typing import NamedTuple

from batchconv.builder import Context, Pass, ReplacementHistory
from batchconv.diagnostics import ConversionError
from batchconv.ir import Model
from batchconv.passes.float64.analysis import PrecisionLoss, find_precision_losses
from batchconv.passes.float64.integer_arithmetic import INTEGER_ARITHMETIC
from batchconv.passes.legalize.dtypes import compute_in_float32, restore_float64_limits
from batchconv.passes.rewriter import RuleSet, rewrite_model

_NARROW_ARITHMETIC = RuleSet(Pass.LOWER, (compute_in_float32,))
_RESTORE_LIMITS = RuleSet(Pass.LOWER, (restore_float64_limits,))

type Losses = Mapping[str, list[PrecisionLoss]]  # by signature


class PreparedModel(NamedTuple):
    reference: Model  # the reference of verification
    model: Model  # the input of the next pass
    losses: Losses  # to be validated by `check_recorded_outputs`


def prepare_model(source: Model, context: Context, lineage: ReplacementHistory) -> PreparedModel:
    """Raises `ConversionError` for arithmetic that may lose precision, unless an option can permit that."""
    if context.options.allow_float64_narrowing:
        # The reference is narrowed too, so that verification does not reject what the option allows.
        model = source
        for rules in (INTEGER_ARITHMETIC, _NARROW_ARITHMETIC, _RESTORE_LIMITS):
            model = rewrite_model(model, [rules], context, [])
        return PreparedModel(model, model, {})
    model = rewrite_model(source, [INTEGER_ARITHMETIC], context, lineage)
    losses = {
        key: signature_losses
        for key, graph in model.signatures.items()
        if (signature_losses := find_precision_losses(graph))
    }
    if losses and context.options.recorded is None:
        raise ConversionError(loss.problem for signature_losses in losses.values() for loss in signature_losses)
    return PreparedModel(source, model, losses)
