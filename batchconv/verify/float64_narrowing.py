"""Comparing a model whose float64 arithmetic was narrowed to float32 with its recorded outputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem
from batchconv.interpreter import ResourceLimitError
from batchconv.ir import Graph, Model
from batchconv.ir.types import FLOATS
from batchconv.verify.input_generation import extract_recorded_feeds, load_recorded
from batchconv.verify.models_under_test import InterpretedGraph
from gpu_kernels import HostArray

_RECORDED_TOLERANCE = 1e-4  # relative to the largest recorded value of an output
_OPTION_HINT = "If float32 is accurate enough for this model's data, pass --allow-float64-narrowing."

# By signature, the diagnostic of each precision loss and the outputs that it reaches; None if it reaches a variable.
type Losses = Mapping[str, Sequence[tuple[Problem, Collection[str] | None]]]


def check_recorded_outputs(narrowed: Model, losses: Losses, recorded: Any) -> None:
    """Raises `ConversionError` unless every output that a loss reaches is recorded, and `narrowed` reproduces it.

    This runs before quantization, whose noise would hide the loss.
    """
    problems = []
    try:
        arrays = load_recorded(recorded)
        for key, signature_losses in losses.items():
            reasons = _compare_outputs(narrowed.signatures[key], arrays)
            for problem, outputs in signature_losses:
                if outputs is None:
                    reason = "The result is stored in a variable, which recorded outputs do not show."
                else:
                    reason = next((reasons[name] for name in sorted(outputs) if name in reasons), "")
                if reason:
                    problems.append(problem._replace(hint=f"{reason} {_OPTION_HINT}"))
    except DiagnosticError as error:
        problems.append(error.to_problem(Origin("recorded", "option")))
    if problems:
        raise ConversionError(problems)


def _compare_outputs(graph: Graph, arrays: dict[str, HostArray]) -> dict[str, str]:
    """Return a reason for each output that is not shown to match its recording in `arrays`."""
    if missing := graph.inputs.keys() - arrays.keys():
        return dict.fromkeys(graph.outputs, f"The input {min(missing)!r} is not recorded.")
    try:
        (actual,) = InterpretedGraph(graph).run([extract_recorded_feeds(graph, arrays)])
    except (ResourceLimitError, MemoryError, NotImplementedError):
        return dict.fromkeys(graph.outputs, "The model could not be evaluated on the recorded inputs.")
    reasons = {}
    for name in graph.outputs:
        if name not in arrays:
            reasons[name] = f"The output {name!r} is not recorded."
        elif not _is_close(np.asarray(actual[name]), arrays[name]):
            reasons[name] = f"In float32, the output {name!r} differs from the recorded one."
    return reasons


def _is_close(actual: HostArray, expected: HostArray) -> bool:
    if actual.shape != expected.shape or not expected.size:
        return False
    if actual.dtype not in FLOATS and actual.dtype.kind != "c":
        return np.array_equal(actual.astype(expected.dtype) if actual.dtype.hasobject else actual, expected)
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(actual, expected, rtol=0, atol=_RECORDED_TOLERANCE * scale, equal_nan=True)
