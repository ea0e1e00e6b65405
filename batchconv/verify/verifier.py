"""Verifying all signatures of one written file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from batchconv.builder import ReplacementHistory
from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, format_names
from batchconv.interpreter import OpaqueOpRunner
from batchconv.ir import Model
from batchconv.options import Options
from batchconv.result import Verification
from batchconv.verify.input_generation import Feeds, extract_recorded_feeds, load_recorded
from batchconv.verify.models_under_test import InterpretedGraph, WrittenFile, select_weakest_result
from batchconv.verify.precision import PrecisionProbe
from batchconv.verify.reference_comparison import ReferenceComparison
from batchconv.verify.replacements import ReplacementIndex
from batchconv.verify.session import VerificationSession


def verify(
    files: Sequence[WrittenFile],
    source: Model,
    replacement_history: ReplacementHistory,
    options: Options,
    before_quantization: Model | None = None,
    opaque_op_runner: OpaqueOpRunner | None = None,
) -> Verification:
    """Compare each signature in `files` with `source`.

    Quantization changes results by design, and has its own accuracy guard. A quantized model is therefore checked in
    two stages: `source` against `before_quantization`, and the file against a simulation of the written graph.

    Raises:
        ConversionError: The outputs of a signature do not match.
    """
    if not all(node.op.runs_in_python for file in files for node in file.graph.walk()):
        return Verification("skipped", note="the model has operators that LiteRT's Python interpreter lacks")
    recordings, verifications = load_recordings(source, options.recorded), []
    replacements = ReplacementIndex(replacement_history)
    allow_narrowing = options.allow_float64_narrowing or options.recorded is not None
    session = VerificationSession(opaque_op_runner)
    for file in (replace(file, session=session) for file in files):
        key, graph, original = file.key, file.graph, source.signatures[file.key]
        if key in recordings:
            check = ReferenceComparison(original, file, replacements)
            verifications.append(check.compare_with_recording(recordings[key], lossy=before_quantization is not None))
            continue
        model = file if before_quantization is None else InterpretedGraph(before_quantization.signatures[key], session)
        probe = PrecisionProbe(original, allow_narrowing)
        verifications.append(ReferenceComparison(original, model, replacements).compare_with_reference(probe))
        if before_quantization is not None:
            verification = ReferenceComparison(graph, file).compare_with_reference()
            verifications.append(
                replace(
                    verification,
                    reference=verification.reference and "source graph and a simulation of its quantization",
                )
            )
    return select_weakest_result(verifications)


def load_recordings(source: Model, recorded: Any) -> dict[str, Feeds]:
    """Return the `recorded` arrays for each signature of which they contain all inputs and at least one output."""
    if recorded is None:
        return {}
    try:
        arrays, graphs = load_recorded(recorded), source.signatures
        recorded_names = arrays.keys()
        matched = {
            key: g
            for key, g in graphs.items()
            if recorded_names >= g.inputs.keys() and recorded_names & g.outputs.keys()
        }
        names = [name for graph in (matched or graphs).values() for name in (*graph.inputs, *graph.outputs)]
        if not matched or recorded_names - names:
            raise DiagnosticError(
                f"the recording contains {format_names(list(recorded_names))}",
                f"Record every input and at least one output of: {format_names(names)}.",
            )
        return {key: arrays | extract_recorded_feeds(graph, arrays) for key, graph in matched.items()}
    except DiagnosticError as error:
        raise ConversionError([error.to_problem(Origin("recorded", "option"))]) from error
