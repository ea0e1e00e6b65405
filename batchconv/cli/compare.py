"""`batchconv compare`. The exit status is 3 unless the new file is a safe replacement for the old one."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path

from batchconv._utils.printing import sanitize_text
from batchconv.cli import DONE, WORSE_THAN_BASELINE
from batchconv.cli.flags import add_option_flags, get_explicit_options
from batchconv.comparison import ChangeKind, Comparison, Thresholds, compare_files
from batchconv.comparison.comparator import OPTION_NAMES
from batchconv.options import Options
from batchconv.options.field import split_names

_THRESHOLD_FLAGS = {
    "min_snr": ("DB", "the lowest SNR of a new output against the old one, if either file is quantized"),
    "max_accuracy_drop": ("DB", "the largest decrease in SNR against --recorded outputs"),
    "max_size_growth": ("FRACTION", "the largest growth of the file, or of TFLite Micro's arena"),
}
_OUTCOMES = {
    "safe": "Safe replacement.",
    "interface_break": "No safe replacement: the interface or metadata changed.",
    "regression": "No safe replacement: the interface is compatible, but the new file is worse.",
    "retrained": "No safe replacement: the interface is compatible, but the outputs differ, as after retraining.",
    "unverified": "Not shown to be a safe replacement: the comparison is incomplete.",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD.tflite", help="the deployed file")
    parser.add_argument("new", type=Path, metavar="NEW.tflite", help="the file that would replace it")
    parser.add_argument(
        "--accept",
        action="extend",
        type=split_names,
        default=[],
        metavar="KIND",
        help=f"accept changes of these kinds: {', '.join(ChangeKind)}",
    )
    parser.add_argument("--json", action="store_true", help="print the same as JSON")
    for name, default in Thresholds()._asdict().items():
        metavar, help_text = _THRESHOLD_FLAGS[name]
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(
            flag, type=float, default=default, metavar=metavar, help=f"{help_text} (default: {default})"
        )
    add_option_flags(parser, excluded={field.name for field in fields(Options)} - set(OPTION_NAMES))


def run(arguments: argparse.Namespace) -> int:
    thresholds = Thresholds(*(getattr(arguments, name) for name in Thresholds._fields))
    comparison = compare_files(
        arguments.old, arguments.new, accept=arguments.accept, thresholds=thresholds, **get_explicit_options(arguments)
    )
    if arguments.json:
        print(json.dumps({"outcome": comparison.outcome} | asdict(comparison), indent=2))
    else:
        print(*map(sanitize_text, _format_lines(comparison)), sep="\n")
    return DONE if comparison.outcome == "safe" else WORSE_THAN_BASELINE


def _format_lines(comparison: Comparison) -> Iterator[str]:
    for role, file in (("old", comparison.old), ("new", comparison.new)):
        yield f"{role}: {file.path}, {file.bytes:,} bytes, runtime {file.min_runtime} or later"
    for x in comparison.outputs:
        line = f"  {x.signature} output {x.name!r}: SNR {x.snr_db} dB on {x.sample_count} {x.input_source} samples"
        if x.old_accuracy_db is not None:
            line += f"; against the recorded output, old {x.old_accuracy_db} dB and new {x.new_accuracy_db} dB"
        yield line
    for change in comparison.changes:
        yield f"  {change.kind}{' (accepted)' if change.accepted else ''}: {change.detail}"
    yield _OUTCOMES[comparison.outcome]
    if comparison.outputs and (kinds := dict.fromkeys(x.kind for x in comparison.changes if not x.accepted)):
        yield f"If these changes are intended, pass --accept {','.join(kinds)}."
