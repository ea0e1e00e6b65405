"""Inferring the inputs and outputs of a graph that declares none."""

import re
from collections.abc import Collection, Iterable, Sequence

from batchconv.diagnostics import DiagnosticError, format_names
from batchconv.options import Options
from batchconv.readers.interface import normalize_tensor_name
from batchconv.readers.tensorflow.body import CALLS, Body, SourceNode, format_ref, parse_ref
from batchconv.readers.tensorflow.frames import ENTERS, EXITS, MERGES, SWITCHES
from batchconv.readers.tensorflow.inputs import PLACEHOLDERS
from batchconv.readers.tensorflow.schedule import is_state_write

_SOURCES = (*PLACEHOLDERS, "IteratorGetNext", "QueueDequeue")
_REGION_ENTRY_OPS, _REGION_EXIT_OPS = SWITCHES | ENTERS, MERGES | EXITS
_NEVER_OUTPUTS = {"Const", "NoOp", "VarHandleOp", "VariableV2", "Variable", "ReadVariableOp", *PLACEHOLDERS}
_AUXILIARY_OP_PREFIXES = (
    "Assert",
    "Save",
    "Restore",
    "MergeV2Checkpoints",
    "ShardedFilename",
    "Print",
    "TensorArraySize",
)
_OPTIMIZERS = ("Apply", "ResourceApply", "SparseApply", "ResourceSparseApply")
_TRAINING = (*_OPTIMIZERS, "VarIsInitialized", "IsVariableInitialized")
_GRADIENT_SCOPES = "gradients|gradient_tape"
_TRAINING_SCOPES = f"{_GRADIENT_SCOPES}|save|report_uninitialized_variables|report_uninitialized_resources"
_RESULT_COUNTS = {
    "TopKV2": 2,
    "TopK": 2,
    "Unique": 2,
    "TFLite_Detection_PostProcess": 4,
    "CombinedNonMaxSuppression": 4,
}


def _filter_by_scope(names: Iterable[str], scopes: str) -> set[str]:
    """Return the `names` inside a name scope that matches `scopes`. A reopened scope has a numeric suffix."""
    return set(filter(re.compile(rf"(?:^|/)(?:{scopes})_?[0-9]*/").search, names))


def infer_outputs(body: Body) -> list[str]:
    """Return the sinks of `body`, except savers, gradients and other training nodes. A training graph is rejected."""
    training = _filter_by_scope(body.nodes, _TRAINING_SCOPES)
    training_ops = {op for op in body.ops if op.startswith(_TRAINING) or op.endswith("Summary")}
    serving = [body.get_statement(name) for name in body.nodes if name not in training]
    serving = [statement for statement in serving if statement.origin.op not in training_ops]
    used = {ref[0] for statement in serving for ref in statement.operands}
    used.update(name for statement in serving if statement.origin.op != "NoOp" for name in statement.controls)
    sinks = [s for s in serving if s.origin.name not in used and _can_be_output(s.origin.op)]
    computed, nested = set[str](), set[str]()  # nodes that depend on an input, and those inside a branch or loop
    for (name, op), _, operands, controls, _ in body.sort_topologically(
        (sink.origin.name for sink in sinks), (), controls=True
    ):
        sources = [ref[0] for ref in operands]
        if not computed.isdisjoint(sources) or op.startswith(_SOURCES):
            computed.add(name)
        if op in _REGION_ENTRY_OPS or (
            nested and op not in _REGION_EXIT_OPS and not nested.isdisjoint(sources + controls)
        ):
            nested.add(name)
    sinks = [s for s in sinks if s.origin.name not in nested and (s.origin.name in computed or not computed)]
    sinks = [s for s in sinks if s.origin.op not in EXITS] or sinks  # a loop has an Exit for its counter, too
    names = [format_ref((s.origin.name, "", index)) for s in sinks for index in range(_count_results(s))]
    if any(op.startswith(_OPTIMIZERS) for op in body.ops) or _filter_by_scope(training, _GRADIENT_SCOPES):
        losses = [s for s in serving if s.origin.op.endswith("CrossEntropyWithLogits") and s.operands]
        candidates = format_names([*(format_ref(loss.operands[0]) for loss in losses), *names])
        hint = "Name them with --outputs." + f" Candidates: {candidates}." * bool(candidates)
        raise DiagnosticError("the outputs of a training graph are ambiguous", hint)
    if not names:
        raise DiagnosticError("no node is a candidate output", "Name them with --outputs.")
    return names


def _can_be_output(op: str) -> bool:
    return op not in _NEVER_OUTPUTS and not op.startswith(_AUXILIARY_OP_PREFIXES) and not is_state_write(op)


def _count_results(sink: SourceNode) -> int:
    op, attributes = sink.origin.op, sink.definition.attr
    if op in ("Split", "SplitV", "Unpack"):
        return min(attributes["num" if op == "Unpack" else "num_split"].i, 1 << 16)
    if op in CALLS or op in ("If", "StatelessIf", "Case", "StatelessCase"):
        return len(attributes["Tout"].list.type)
    return len(sink.operands) if op == "IdentityN" else _RESULT_COUNTS.get(op, 1)


def infer_inputs(body: Body, outputs: Sequence[str], fixed: Collection[str], options: Options) -> list[str]:
    """Return the placeholders that `outputs` depend on, in graph order, except those in `fixed`.

    A placeholder with a default is included if `options` specifies its shape. If the whole graph is converted, unused
    placeholders are included too.
    """
    shaped, stops = {normalize_tensor_name(name) for name in options.input_shapes or ()}, set(map(parse_ref, fixed))
    placeholders = [n for n, node in body.nodes.items() if node.op in PLACEHOLDERS and (n, "", 0) not in stops]
    if options.outputs is None and not any(op.startswith(("Save", "Restore")) for op in body.ops):
        needed = set(placeholders)
    else:
        needed = {
            statement.origin.name
            for statement in body.sort_topologically((parse_ref(name)[0] for name in outputs), stops)
        }
    return [n for n in placeholders if n in shaped or (n in needed and body.nodes[n].op != "PlaceholderWithDefault")]
