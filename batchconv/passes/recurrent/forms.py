"""Rewriting a model's recurrent layers in the form that the options or the target select."""

from functools import partial

from batchconv.builder import Context, Pass, ReplacementHistory
from batchconv.ir import Model
from batchconv.ops.control import While
from batchconv.passes.canonicalize.rule_set import CANONICALIZE
from batchconv.passes.fuse import shapes
from batchconv.passes.recurrent.lstm_fusion import fuse_lstm
from batchconv.passes.recurrent.projections import sink_widening_projections
from batchconv.passes.recurrent.source_lstms import replace_source_lstms
from batchconv.passes.recurrent.traversal import ResultRewriter, replace_results
from batchconv.passes.recurrent.unrolling import unroll_loop
from batchconv.passes.rewriter import RuleSet, rewrite_model

# The other fusion rules could fold a different constant into each iteration's copy of the shared weights.
_FORWARD_ROWS = RuleSet(Pass.FUSE, (shapes.forward_slice_of_concat, shapes.forward_split_of_concat))


def rewrite_recurrent_layers(model: Model, context: Context, lineage: ReplacementHistory) -> Model:
    """Return `model` with its loops and fused LSTMs in `context.recurrent_form`, where they can take it."""
    options, source = context.options, model
    expands = options.recurrent in ("unrolled", "loop") or not context.target.supports_variable_tensors
    if expands or options.quantize == "int8":
        model = model.map_signatures(lambda graph: replace_source_lstms(graph, context, lineage, expands))
    if not any(isinstance(node.op, While) for node in model.walk()) and model.signatures == source.signatures:
        return source

    def apply(model: Model, rewrite: ResultRewriter) -> Model:
        return model.map_signatures(lambda graph: replace_results(graph, rewrite, context, lineage))

    unrolls = context.recurrent_form == "unrolled"
    if context.recurrent_form == "fused":
        model = apply(model, partial(fuse_lstm, main_graph=next(iter(model.signatures.values()))))
        unrolls = not context.target.supports_control_flow  # the remaining loops
    model = apply(model, unroll_loop if unrolls else sink_widening_projections)
    return rewrite_model(model, [CANONICALIZE, _FORWARD_ROWS], context, lineage)
