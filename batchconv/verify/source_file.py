"""Verifying against a .tflite source. LiteRT runs the source file, so the reference is independent of the reader."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batchconv.builder import ReplacementHistory
from batchconv.diagnostics import ConversionError, Origin
from batchconv.interpreter import Deadline, InvalidValues, ResourceLimitError
from batchconv.ir import Graph, Node
from batchconv.ir.quantized_arrays import dequantize_array, quantize_array
from batchconv.ir.types import FLOATS, RESULTS
from batchconv.ops.linear import Softmax
from batchconv.result import Verification
from batchconv.verify import litert_process
from batchconv.verify.comparison import (
    QUANTIZED_NOISE,
    Difference,
    compute_difference,
    compute_relative_noise,
    get_tolerance,
)
from batchconv.verify.dataflow import find_random_nodes
from batchconv.verify.input_generation import Feeds, generate_random_inputs
from batchconv.verify.input_search import InputSearch, require_window_fits
from batchconv.verify.litert_process import InferenceOutputs, RuntimeFailure
from batchconv.verify.litert_worker import Request
from batchconv.verify.models_under_test import (
    WrittenFile,
    check_model_loads,
    create_verification_error,
    has_mutable_state,
    run_comparison,
    select_weakest_result,
)
from batchconv.verify.reference_comparison import ReferenceComparison
from batchconv.verify.replacements import ReplacementIndex
from batchconv.verify.session import VerificationSession
from gpu_kernels import HostArray, get_default_thread_count

_REFERENCE = "source file"
_MAX_BOUNDARY_FRACTION = 0.02  # of the values after an ArgMax or a rounding op, which float rounding may change
_MIGRATION_NOISE = 10**-0.5  # 10 dB, on random inputs, where a model's signal is at its weakest
_MIGRATION_STEPS = 4


class SourceSignature(NamedTuple):
    path: Path
    key: str  # empty for a file without signatures, which is run by position
    inputs: Sequence[str]
    outputs: Sequence[str]
    graph: Graph

    def run(self, calls: list[Feeds], deadline: Deadline, xnnpack: bool = False) -> InferenceOutputs:
        dtypes = {name: self.graph.inputs[name].dtype for name in self.inputs}  # the target may have narrowed int64
        ordered = [{name: feeds[name].astype(dtype, copy=False) for name, dtype in dtypes.items()} for feeds in calls]
        reuse = litert_process.can_reuse_interpreters() and not has_mutable_state(self.graph)
        request = Request(
            str(self.path.absolute()), self.key, ordered, xnnpack, get_default_thread_count(), reuse=reuse
        )
        call_outputs = litert_process.run_request(request, deadline)
        if self.key and any(self.outputs - actual_outputs.keys() for actual_outputs in call_outputs):
            raise RuntimeFailure("LiteRT's output names differ from those in the source file")
        return (
            call_outputs
            if self.key
            else [dict(zip(self.outputs, actual_outputs.values())) for actual_outputs in call_outputs]
        )


def verify_against_source_file(
    sources: Mapping[str, SourceSignature],
    files: Sequence[WrittenFile],
    lossless: Sequence[WrittenFile] | None,
    migration: ReplacementHistory | None,
) -> Verification:
    """Verify `files` against `sources`. A quantized or migrated model is checked in two stages, via `lossless`."""
    verifications, replacements = [], ReplacementIndex(migration or [])
    session = VerificationSession()
    files, lossless = ([replace(file, session=session) for file in group] for group in (files, lossless or ()))
    for file, lossless_file in zip(files, lossless or files):
        verifications.append(
            verification := run_comparison(
                lossless_file, partial(_compare_with_source, sources[file.key], lossless_file)
            )
        )
        if verification.status == "skipped" or file is lossless_file:
            continue
        if migration is not None:
            verifications.append(run_comparison(file, partial(_compare_with_uint8, lossless_file, file, replacements)))
        else:
            verification = ReferenceComparison(file.graph, file).compare_with_reference()
            reference = verification.reference and f"{_REFERENCE} and a simulation of its quantization"
            verifications.append(replace(verification, reference=reference))
    return select_weakest_result(verifications)


def _compare_with_source(source: SourceSignature, file: WrittenFile) -> Verification:
    """Compare `file` with `source`, calling each twice on the built-in kernels, since XNNPACK rounds differently.

    Outputs that depend on random draws are left to the comparison with the source graph.
    """
    graph, skip_reason = file.graph, ""
    tolerance = get_tolerance({node.dtype for node in graph.walk() if node.inputs})
    search, errors = InputSearch(graph), []
    for feeds in search:
        calls = [feeds, feeds]
        try:
            expected = source.run(calls, file.session.deadline)
        except RuntimeFailure as error:
            skip_reason = str(error)
            continue
        try:
            call_outputs = file.run(calls, xnnpack=False)
            _require_xnnpack(source, file, calls[:1])
            errors.append(_compare_outputs(graph, expected, call_outputs, tolerance))
        except ConversionError:
            if not (skip_reason := describe_invalid_feeds(graph, feeds, file.session)):
                raise
        else:
            search.record_outputs(feeds, expected[0])
            search.check_constant_outputs(call_outputs[0], expected[0])
    if (error_without_values := search.get_failure()) is not None:
        raise error_without_values
    if errors:
        return Verification("verified", _REFERENCE, max(errors))
    try:
        source.run([], file.session.deadline)
    except RuntimeFailure as error:
        return Verification("skipped", note=f"LiteRT's Python interpreter cannot load the source file either: {error}")
    return check_model_loads(
        file, f"the source file runs on no input that could be generated ({skip_reason})", xnnpack=False
    )


def describe_invalid_feeds(graph: Graph, feeds: Feeds, session: VerificationSession) -> str:
    """Return why `feeds` are invalid, or "". Some kernels read out of bounds on an invalid permutation or index."""
    try:
        with suppress(NotImplementedError, ResourceLimitError, MemoryError):
            session.create_interpreter(require_window_fits).run(graph, list(feeds.values()))
    except InvalidValues as error:
        return str(error)
    return ""


def _require_xnnpack(source: SourceSignature, file: WrittenFile, calls: list[Feeds]) -> None:
    """Require that XNNPACK runs `file` if it runs `source`."""
    with file.begin(calls) as wait:
        if wait() is not None:
            return
    try:
        source.run(calls, file.session.deadline, xnnpack=True)
    except RuntimeFailure:
        return
    file.run(calls)


def _compare_outputs(
    graph: Graph, expected: InferenceOutputs, call_outputs: InferenceOutputs, tolerance: float
) -> float:
    max_error, discontinuous_nodes, random_nodes = 0.0, _find_nodes_after_discontinuity(graph), find_random_nodes(graph)
    quantized = any(node.type.quant for node in graph.walk())
    for expected_outputs, actual_outputs in zip(expected, call_outputs):
        for name, node in graph.outputs.items():
            if node in random_nodes:
                continue
            actual, expected_array = actual_outputs[name], expected_outputs[name]
            mismatch = compute_difference(actual, expected_array)
            if quantized and (node.type.quant or node.dtype in FLOATS) and mismatch.error > tolerance:
                # Rounding a float differently before a QUANTIZE changes the result by a whole step.
                mismatch = _compute_quantized_noise(actual, node, expected_array, node, QUANTIZED_NOISE, 1)
                if mismatch.error <= QUANTIZED_NOISE:
                    max_error = max(max_error, mismatch.error)
                    continue
            if mismatch.error > tolerance and not (
                node in discontinuous_nodes and _has_few_mismatches(actual, expected_array, tolerance)
            ):
                raise create_verification_error(
                    Origin(name, "output"), f"the output differs from the source file's: {mismatch.description}"
                )
            max_error = max(max_error, min(mismatch.error, tolerance))
    return max_error


def _has_few_mismatches(actual: HostArray, expected: HostArray, tolerance: float) -> bool:
    if actual.shape != expected.shape or expected.dtype.kind not in "biuf":
        return False
    bound = tolerance * float(np.abs(expected).max()) if expected.dtype in FLOATS else 0
    return bool(np.mean(~(np.abs(actual.astype(np.float64) - expected) <= bound)) <= _MAX_BOUNDARY_FRACTION)


def _find_nodes_after_discontinuity(graph: Graph, extra_op_types: type | tuple[()] = ()) -> set[Node]:
    dependents = set[Node]()
    for node in graph:
        if node.op.discontinuous or isinstance(node.op, extra_op_types) or not dependents.isdisjoint(node.inputs):
            dependents.add(node)
    return dependents


def _compare_with_uint8(old: WrittenFile, new: WrittenFile, replacements: ReplacementIndex) -> Verification:
    """Compare the migrated file `new` with `old`, before any op that amplifies rounding errors."""
    discontinuous_nodes = _find_nodes_after_discontinuity(old.graph, Softmax)
    frontier = [x for node in discontinuous_nodes for x in node.inputs] + list(old.graph.outputs.values())
    excluded = discontinuous_nodes | find_random_nodes(old.graph)
    pairs = {
        x: replacements.get_final_node(x) for x in frontier if x.inputs and x not in excluded and x.dtype is not RESULTS
    }
    pairs = {before: after for before, after in pairs.items() if after in new.tensors}
    for feeds in generate_random_inputs(old.graph):
        try:
            (expected,) = old.run([feeds], False, [0, *(old.tensors[node] for node in pairs)])
        except ConversionError:
            continue
        calls = [
            {name: _requantize_input(feeds[name], old.graph.inputs[name], x) for name, x in new.graph.inputs.items()}
        ]
        new.run(calls)
        (actual_outputs,) = new.run(calls, False, [0, *(new.tensors[node] for node in pairs.values())])
        errors = [0.0]
        for before, after in pairs.items():
            actual, expected_array = actual_outputs[new.tensors[after]], expected[old.tensors[before]]
            mismatch = _compute_quantized_noise(
                actual, after, expected_array, before, _MIGRATION_NOISE, _MIGRATION_STEPS
            )
            if mismatch.error > _MIGRATION_NOISE:
                raise create_verification_error(before.origin, f"in int8, {mismatch.description}")
            errors.append(mismatch.error)
        return Verification("verified", _REFERENCE, max(errors), "the error is that of rounding weights to int8")
    return check_model_loads(new, "the source file runs on no input that could be generated")


def _requantize_input(array: HostArray, old: Node, new: Node) -> HostArray:
    return (
        array
        if old.dtype == new.dtype
        else np.asarray(quantize_array(np, dequantize_array(np, array, old.type), new.type))
    )


def _compute_quantized_noise(
    actual: HostArray, new: Node, expected: HostArray, old: Node, limit: float, steps: int
) -> Difference:
    """Return the relative noise in real values, capped at `limit` if no error exceeds `steps` quantization steps."""
    actual, expected = dequantize_array(np, actual, new.type), dequantize_array(np, expected, old.type)
    mismatch = compute_relative_noise(actual, expected)
    step = max(old.type.quant.scales) if old.type.quant else 0
    if actual.shape == expected.shape and np.abs(actual - expected).max(initial=0) <= (steps + 0.5) * step:
        return mismatch._replace(error=min(mismatch.error, limit))
    return mismatch
