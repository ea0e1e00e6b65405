"""Checks on the source and output files of a conversion."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from batchconv.diagnostics import ConversionError, DiagnosticError, Origin, Problem
from batchconv.file_errors import create_file_error, report_file_errors
from batchconv.options import Options
from batchconv.readers import Source, create_file_origin

C_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")
# Suffixes by output format. The first is the usual one.
_OUTPUT_SUFFIXES = {
    "tflite": (".tflite", ".lite", *C_SOURCE_SUFFIXES),
    "graphviz": (".dot", ".gv"),
    "graphdef": (".pb",),
}
_C_HEADER = "a C header"
# Formats that batchconv does not write. A suffix that names no format, such as `.bin`, is accepted.
_UNSUPPORTED_SUFFIXES = {
    _C_HEADER: ".h .hh .hpp .inc",
    "another kind of model": ".h5 .hdf5 .keras .meta .mlir .mlmodel .onnx .pbtxt .pt .pth .safetensors",
    "a text format": ".csv .html .js .json .py .txt .xml .yaml .yml",
    "a rendered image": ".jpeg .jpg .pdf .png .svg",
    "an archive or array file": ".bz2 .gz .npy .npz .tar .tgz .xz .zip .zst",
}


def reject_uri(path: Path) -> None:
    """Reject a URI, which as a path would denote a local directory such as `s3:`."""
    if path.parts and re.fullmatch(r"[A-Za-z][A-Za-z0-9+]+:", path.parts[0]) and not Path(path.parts[0]).exists():
        error = DiagnosticError(
            "expected a local path; got a URI", "`batchconv run` accepts URIs, also for a single model."
        )
        raise ConversionError([error.to_problem(create_file_origin(path))])


def check_output(output: Path, source: Source, options: Options) -> None:
    """Raise `ConversionError` if writing `output` would destroy an input, or its suffix names another format."""
    check_replaceable(output, source, options)
    _check_suffix(output, options.output_format)


def _check_suffix(output: Path, output_format: str) -> None:
    suffix, expected = output.suffix.lower(), _OUTPUT_SUFFIXES[output_format]
    if suffix in expected:
        return
    hint = f"Use the suffix {expected[0]}"
    if named_format := next((name for name, suffixes in _OUTPUT_SUFFIXES.items() if suffix in suffixes), None):
        hint += f", or pass --output-format {named_format}"
    else:
        named_format = next((name for name, text in _UNSUPPORTED_SUFFIXES.items() if suffix in text.split()), None)
    if named_format == _C_HEADER and output_format == "tflite":
        hint += ", or .cc for C source and its header"
    if named_format:
        reason = f"the suffix of {output.name!r} denotes {named_format}, but output_format is {output_format!r}"
        raise ConversionError([Problem(Origin("output", "option"), reason, f"{hint}.")])


def check_replaceable(output: Path, source: Source, options: Options) -> None:
    with report_file_errors(output):
        if not output.exists():
            return
        if not output.is_file():
            raise DiagnosticError("the output must be a regular file")
        if not output.stat().st_mode & 0o222:  # a rename ignores the file's permissions
            raise DiagnosticError("the output file is read-only")
        if any(map(output.samefile, source.list_files())):
            raise DiagnosticError("the output would overwrite the source")
        for name in ("calibration", "recorded", "labels"):
            if _is_same_file(output, getattr(options, name)):
                raise DiagnosticError(f"the output would overwrite the {name} file")
        if _is_same_file(output, options.match) and not options.overwrite:
            raise DiagnosticError(
                "the output would overwrite the match file", "Choose another output, or pass --overwrite."
            )


def _is_same_file(output: Path, value: object) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.exists(value) and output.samefile(value)


def create_modification_check(source: Source) -> Callable[[], None]:
    """Return a check that `source` is unmodified. Weights are memory-mapped, so a re-export would mix two models."""

    def read_fingerprints() -> list[tuple[int, ...]]:
        with report_file_errors(source.path):
            stats = [path.stat() for path in source.list_files()]
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]

    def check() -> None:
        if read_fingerprints() != initial_fingerprints:
            raise create_file_error(source.path, "the source changed while it was being converted")

    initial_fingerprints = read_fingerprints()
    return check
