"""The target report: predicted from the target's tables, and corrected by its runtime where that ran."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from batchconv.diagnostics import ConversionError, Origin, Problem
from batchconv.interpreter import ResourceLimitError
from batchconv.ir import Node
from batchconv.ir.types import get_dtype_name
from batchconv.ops.opaque import Opaque, get_display_name
from batchconv.options.target import DEFAULT_ACCELERATOR
from batchconv.pipeline import PipelineState
from batchconv.readers import create_file_origin
from batchconv.result import CpuOperator, TargetReport
from batchconv.targets import Target, load_target
from batchconv.targets.partitioning import partition_operators
from batchconv.writers.buffers import Buffers
from batchconv.writers.listing import Listing
from batchconv.writers.tflite import WrittenModel

if TYPE_CHECKING:
    from batchconv.verify.target_process import TargetRun


def create_target_report(state: PipelineState, path: Path, written: WrittenModel) -> TargetReport:
    """Report on the file at `path`. Raises `ConversionError` if the target's runtime rejects it or is wrong on it."""
    target, graphs = state.context.target, [*state.matched.signatures.values(), *written.subgraphs]
    plan = written.memory_plan
    listings = [Listing(graph, Buffers(), plan.get_order(graph) if plan else None) for graph in graphs]
    report = TargetReport(
        name=state.options.target,
        accelerator=target.accelerator,
        interface_changes=list(dict.fromkeys(_describe_interface_changes(state))),
        operator_count=sum(len(listing.operators) for listing in listings),
        arena_bytes=plan.arena_size if plan else None,
        activation_bytes=plan.activation_size if plan else None,
        extra_arithmetic=state.extra_arithmetic,
    )
    if target.accelerator:
        report = _predict_partitions(report, target, listings, target.get_fallback_reason)
    if state.options.target != "gpu" and len(keys := list(state.matched.signatures)) > 1:
        state.context.remarks.warn(
            f"TFLite Micro runs only the first signature, {keys[0]!r}. Select one with --signatures."
        )
    return _verify_on_runtime(report, state, path, written, listings) if state.options.verify else report


def _describe_interface_changes(state: PipelineState) -> Iterator[str]:
    for name, declared in state.context.remarks.fixed_batch_inputs.items():
        yield f"input {name!r} has batch size 1 instead of the unknown one in {declared}"
    for key, graph in state.finished.signatures.items():
        source = state.as_read.signatures[key]
        for role, nodes, source_nodes in (
            ("input", graph.inputs, source.inputs),
            ("output", graph.outputs, source.outputs),
        ):
            for name, node in nodes.items():
                if name in source_nodes and node.dtype != (source_dtype := source_nodes[name].dtype):
                    yield f"{role} {name!r} is {get_dtype_name(node.dtype)} instead of {get_dtype_name(source_dtype)}"


def _predict_partitions(
    report: TargetReport, target: Target, listings: Sequence[Listing], get_reason: Callable[[Node], str | None]
) -> TargetReport:
    results = [partition_operators(x.operators, get_reason, target.delegates_one_partition) for x in listings]
    cpu_operators = [
        CpuOperator(get_display_name(node.op), node.origin.name, reason)
        for result in results
        for node, reason in result.cpu_reasons.items()
    ]
    return replace(
        report,
        cpu_operators=cpu_operators,
        cpu_operator_count=len(cpu_operators),
        partition_count=sum(result.partition_count for result in results),
    )


def _verify_on_runtime(
    report: TargetReport, state: PipelineState, path: Path, written: WrittenModel, listings: Sequence[Listing]
) -> TargetReport:
    from batchconv.verify import target_process

    try:
        target_process.get_runtime_name(report.name)
        if report.name == "ethos-u":
            npu = state.options.accelerator or DEFAULT_ACCELERATOR
            run, error = target_process.run_on_target(report.name, path, npu=npu), None
        else:
            run, error = _run_and_compare(report.name, state, path, written)
        report = _apply_run(replace(report, error=error), run, state.context.target, listings)
        # Vela runs nothing, but the operators that it leaves must work in TFLite Micro.
        operators = [node for listing in listings for node in listing.operators]
        if (
            report.name == "ethos-u"
            and report.cpu_operator_count
            and all(map(load_target("micro").is_legal, operators))
        ):
            run, error = _run_and_compare("micro", state, path, written)
            report = replace(report, runtime=f"{report.runtime} and {run.runtime}", error=error)
    except target_process.RuntimeUnavailableError as unavailable:
        return replace(report, note=str(unavailable))
    except (ResourceLimitError, MemoryError) as limit_error:
        return _record_limit(report, limit_error, state)
    except target_process.TargetFailure as failure:
        raise ConversionError([_describe_rejection(str(failure), state, listings[0])]) from failure
    return report if run.limit_error is None else _record_limit(report, run.limit_error, state)


def _record_limit(report: TargetReport, error: Exception, state: PipelineState) -> TargetReport:
    """Note the limit that ended the run on the target's runtime. With `require_verified`, that is an error."""
    from batchconv.verify.models_under_test import create_unverified_result

    note = create_unverified_result("skipped", error, "the outputs on the target's runtime were not compared: ").note
    if state.options.require_verified:
        raise ConversionError([Problem(Origin("require_verified", "option"), note)]) from error
    return replace(report, note=note)


def _run_and_compare(
    target_name: str, state: PipelineState, path: Path, written: WrittenModel
) -> tuple["TargetRun", float | None]:
    """Run the first signature. Return the run, and the error of its outputs if they could be compared."""
    from batchconv.verify.models_under_test import WrittenFile
    from batchconv.verify.target_comparison import TargetComparison
    from batchconv.verify.target_process import run_on_target

    key, graph = next(iter(state.matched.signatures.items()))
    # The GPU computes quantized layers in floats, so it neither rounds nor saturates as the integer kernels do.
    has_float_source = state.quantizes and state.migration is None and state.match_model is None
    unquantized = state.optimized.signatures[key] if has_float_source and target_name == "gpu" else None
    if unquantized is not None and any(isinstance(node.op, Opaque) for node in unquantized.walk()):
        unquantized = None  # the interpreter cannot evaluate it
    comparison = TargetComparison(WrittenFile(path, key, graph, written.tensors[key]), unquantized)
    output_types = {name: (x.shape, x.dtype) for outputs in comparison.expected[:1] for name, x in outputs.items()}
    run = run_on_target(target_name, path, comparison.calls, {name: output_types.get(name) for name in graph.outputs})
    return run, comparison.compare_outputs(run.outputs, run.runtime) if run.outputs else None


def _describe_rejection(message: str, state: PipelineState, listing: Listing) -> Problem:
    origin = create_file_origin(state.source.path)
    if match := re.search(r"Node (\w+) \(number (\d+)", message):
        # The index is relative to a subgraph that the message does not name.
        for node in listing.operators[int(match[2]) :][:1]:
            origin = node.origin if node.op.encode().code == match[1] else origin
    reason = f"the runtime of target={state.options.target!r} rejects the converted model: {message.rstrip('.')}"
    return Problem(origin, reason, "Exclude the operator with --inputs or --outputs, or use --target cpu.")


def _apply_run(report: TargetReport, run: "TargetRun", target: Target, listings: Sequence[Listing]) -> TargetReport:
    """Replace the predictions in `report` with what the runtime reported."""
    report = replace(report, runtime=run.runtime, measured_arena_bytes=run.arena_bytes)
    if run.cpu_operators is not None:
        report = replace(report, cpu_operators=_identify_cpu_operators(run, target, listings))
    elif run.cpu_operator_count not in (None, report.cpu_operator_count):
        report = _correct_partitions(report, run, target, listings)
    if run.cpu_operator_count is not None:
        report = replace(report, cpu_operator_count=run.cpu_operator_count, partition_count=run.partition_count)
    return report


def _identify_cpu_operators(run: "TargetRun", target: Target, listings: Sequence[Listing]) -> list[CpuOperator]:
    """Map the operators that Vela left on the CPU to nodes, by the names of their output tensors."""
    producers = {
        (get_display_name(node.op), listing.names[index]): node
        for listing in listings
        for node, outputs in zip(listing.operators, listing.outputs)
        for index in outputs
    }
    operators = []
    for code, tensor_name in run.cpu_operators or ():
        node = producers.get((code, tensor_name))
        reason = (node and target.get_fallback_reason(node)) or run.fallback_reasons.get(code)
        name = node.origin.name if node else tensor_name
        operators.append(CpuOperator(code, name, reason or "Vela does not compile this operator"))
    return operators


def _correct_partitions(
    report: TargetReport, run: "TargetRun", target: Target, listings: Sequence[Listing]
) -> TargetReport:
    """Partition again, with the GPU accelerator's reasons. It logs operator codes, but not which nodes have them."""
    operators = [node for listing in listings for node in listing.operators]
    predicted_codes = {get_display_name(x.op) for x in operators if target.get_fallback_reason(x)}

    def get_reason(node: Node) -> str | None:
        if (logged_reason := run.fallback_reasons.get(code := get_display_name(node.op))) is None:
            return None
        return target.get_fallback_reason(node) if code in predicted_codes else logged_reason

    report = _predict_partitions(report, target, listings, get_reason)
    if report.cpu_operator_count == run.cpu_operator_count:
        return report
    return replace(report, note="the runtime names only operator codes, so the list of CPU operators is approximate")
