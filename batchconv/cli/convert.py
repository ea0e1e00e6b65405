"""`batchconv convert`."""

import argparse
import sys
from pathlib import Path

from batchconv._utils.printing import sanitize_text
from batchconv.api import convert_with_options
from batchconv.cli import DONE
from batchconv.cli.flags import add_option_flags, add_verbose_flag, get_explicit_options
from batchconv.options import Options
from batchconv.result import Result


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a GraphDef, SavedModel, checkpoint, Keras file or .tflite")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.tflite", help="the file to write")
    parser.add_argument("--explain", action="store_true", help="show what each pass did, and declined to do")
    add_verbose_flag(parser)
    add_option_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    result = convert_with_options(arguments.model, arguments.output, Options(**get_explicit_options(arguments)))
    if arguments.explain:
        print(format_explanation(result))
    print_summary(result)
    return DONE


def print_summary(result: Result) -> None:
    for warning in result.warnings:
        print(sanitize_text(f"batchconv: warning: {warning}"), file=sys.stderr)
    check = result.verification
    verification_text = {
        "verified": f"verified against the {check.reference}",
        "loaded": f"loaded but not verified: {check.note}",
        "skipped": "not verified" + (check.note and f": {check.note}"),
    }[check.status]
    operators = sum(result.operators.values())
    facts = f"{operators} operators, {result.bytes:,} bytes, {result.seconds:.2f} s, {verification_text}"
    print(sanitize_text(f"{result.output}: {facts}"))
    if result.quantization.get("mode"):
        from batchconv.cli.quantization_summary import format_accuracy

        print(*map(sanitize_text, format_accuracy(result.quantization)), sep="\n")
    if result.target is not None:
        from batchconv.cli.target_summary import format_target_report

        print(*map(sanitize_text, format_target_report(result.target)), sep="\n")


def format_explanation(result: Result) -> str:
    lines = []
    for step in result.passes:
        lines.append(step.name + ("" if step.did or step.declined else ": unchanged"))
        lines += [f"  {count:6}  {what}" for what, count in step.did.items()]
        lines += [f"  declined  {why}" for why in step.declined]
    if result.quantization.get("mode"):
        from batchconv.cli.quantization_summary import format_sensitivity

        lines += format_sensitivity(result.quantization)
    for job, counts in result.work.items():
        lines.append(f"Array work, {job}: " + ", ".join(f"{count} on {backend}" for backend, count in counts.items()))
    return "\n".join(map(sanitize_text, lines))
