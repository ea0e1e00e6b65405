"""Writing the final model in the requested format, and verifying it."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from batchconv.ir import GetResult, Model, NoValue
from batchconv.ops.opaque import get_display_name
from batchconv.pipeline import PipelineState
from batchconv.result import TargetReport, Verification
from batchconv.writers.tflite import write_tflite


class Output(NamedTuple):
    operators: dict[str, int]
    verification: Verification
    min_runtime: str | None = None
    target: TargetReport | None = None


def write_output(state: PipelineState, path: Path) -> Output:
    return {"tflite": _write_tflite_output, "graphviz": _write_graphviz_output, "graphdef": _write_graphdef_output}[
        state.options.output_format
    ](state, path)


def _write_tflite_output(state: PipelineState, path: Path) -> Output:
    written = write_tflite(state.matched, path, state.context.device, state.context.target)
    verification = Verification("skipped")
    if state.options.verify:
        from batchconv.conversion.verification import verify_tflite

        verification = verify_tflite(state, path, written)
    report = None
    if state.options.target != "cpu":
        from batchconv.conversion.target_report import create_target_report

        report = create_target_report(state, path, written)
    return Output(written.operators, verification, str(written.min_runtime), report)


def _write_graphviz_output(state: PipelineState, path: Path) -> Output:
    from batchconv.writers.graphviz import write_graphviz

    write_graphviz(state.matched, path)
    return Output(_count_operators(state.matched), Verification("skipped", note="a Graphviz file cannot be run"))


def _write_graphdef_output(state: PipelineState, path: Path) -> Output:
    from batchconv.conversion.verification import verify_graphdef
    from batchconv.writers.graphdef import write_graphdef

    write_graphdef(state.matched, path, state.context)
    verification = verify_graphdef(state) if state.options.verify else Verification("skipped")
    return Output(_count_operators(state.matched), verification)


def _count_operators(model: Model) -> dict[str, int]:
    return dict(
        Counter(get_display_name(x.op) for x in model.walk() if x.inputs and not isinstance(x.op, GetResult | NoValue))
    )
