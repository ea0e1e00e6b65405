"""Publishing a verified .tflite file as C source and a header."""

from collections.abc import Iterable
from pathlib import Path

from batchconv.conversion.file_checks import check_replaceable
from batchconv.conversion.outputs import Output
from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem
from batchconv.file_errors import report_file_errors
from batchconv.options import Options
from batchconv.pipeline import PipelineState
from batchconv.readers import Source
from batchconv.writers.atomic_write import write_atomically
from batchconv.writers.c_source import FIRST_LINE, MicroRequirements, create_identifier, format_header, format_source


def check_c_output(output: Path, source: Source, options: Options) -> None:
    """Raise `ConversionError` if `output` cannot be C source, or its header would replace a user's file."""
    if options.target == "ethos-u":
        reason = "C source does not apply to target='ethos-u', because Vela must compile the .tflite file first"
        raise ConversionError([Problem(Origin("output", "option"), reason, "Use the suffix .tflite.")])
    header = output.with_suffix(".h")
    check_replaceable(header, source, options)
    with report_file_errors(header):
        if header.exists(follow_symlinks=False) and not header.read_bytes().startswith(FIRST_LINE.encode()):
            raise DiagnosticError(
                f"the header of {output.name!r} would replace this file, which batchconv did not write",
                "Choose another name for the output, or move this file.",
            )


def rewrite_as_c_source(state: PipelineState, written: Output, temporary_path: Path, output: Path) -> None:
    """Replace the .tflite content of `temporary_path` with C source, and publish the header of `output`."""
    identifier, requirements = create_identifier(output.stem), None
    if written.target and written.target.arena_bytes is not None:
        requirements = MicroRequirements(written.operators, written.target.arena_bytes)
    else:
        state.context.remarks.warn("The header has no op resolver or arena size. For those, pass --target micro.")
    _write_lines(temporary_path, format_source(identifier, temporary_path.read_bytes()))
    check_c_output(output, state.source, state.options)  # a header may have been created during the conversion
    with report_file_errors(header := output.with_suffix(".h")), write_atomically(header) as temporary_header:
        graph = next(iter(state.matched.signatures.values()))
        _write_lines(temporary_header, format_header(identifier, graph, requirements))


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="ascii", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)
